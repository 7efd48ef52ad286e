"""A policy covers every service."""

from ipaddress import ip_address, ip_network

import pytest

import anyruntime as ar

from ..support.servers import serving_files
from ..support.specs import BUSYBOX, DEBIAN
from ..support.waiting import exists, until

pytestmark = [pytest.mark.docker, pytest.mark.compose, pytest.mark.network_policy]

ALLOW = ar.Network(allow=["good.test"])


def services(outside):
    return f"""
    services:
      main: {{dns: [{outside.address}], dns_opt: ["timeout:1", "attempts:1"]}}
      web:
        command: python3 -m http.server 80
        networks: {{default: {{aliases: [site]}}, back: }}
        healthcheck: {{test: "curl -sf localhost", interval: 0.5s, retries: 60}}
      sharing: {{network_mode: "service:web"}}
      bridged: {{network_mode: bridge}}
      inner: {{networks: [back]}}
    networks: {{back: {{internal: true}}}}
    """


async def ways_out(rt, outside):
    reached = await outside.reached_from_each(rt.services.values())
    found = {name for name, protocols in zip(rt.services, reached, strict=True) if protocols}
    heard = outside.lines()
    if (await rt.run(["getent", "ahostsv4", "leak.test"])).ok:
        return found | {"dns"}
    assert outside.lines() == heard
    return found


async def services_reach_one_another(rt):
    asks = ((rt, "web"), (rt, "site"), (rt.service("inner"), "web"))
    return all([(await asker.run(["curl", "-sf", host])).ok for asker, host in asks])


@pytest.mark.parametrize(
    "policy", [pytest.param("none", marks=pytest.mark.slow), ALLOW], ids=["none", "allow"]
)
async def test_closed_at_start_then_open_then_closed(project, outside, policy):
    async with project(services(outside), network=policy) as rt:
        assert (await ways_out(rt, outside), await services_reach_one_another(rt)) == (set(), True)
        await rt.set_network("open")
        assert await ways_out(rt, outside) == {"main", "web", "sharing", "bridged", "dns"}
        assert await services_reach_one_another(rt)
        await rt.service("web").set_network(policy)
        assert (await ways_out(rt, outside), await services_reach_one_another(rt)) == (set(), True)


async def test_an_entrypoint_is_covered_from_its_first_instruction(project, outside):
    dial = (
        f"import socket; socket.create_connection(('{outside.address}', {outside.lines()[0]}), 1)"
    )
    text = (
        f"""services: {{main: , early: {{command: [sh, -c, "python3 -c \\"{dial}\\"; true"]}}}}"""
    )
    for policy, heard in (("none", []), ("open", ["tcp"])):
        async with project(text, network=policy):
            assert outside.lines()[1:] == heard


async def test_allowed_hosts_are_reached_by_commands_and_entrypoints(project, internet, tmp_path):
    (tmp_path / "f").write_text("content")
    with serving_files(tmp_path) as port:
        fetch = f"curl -sf --retry 20 --retry-connrefused good.test:{port}/f -o /fetched"
        text = f"""services: {{main: , side: {{command: "sh -c '{fetch}; sleep 600'"}}}}"""
        async with project(text, network=ALLOW) as rt:
            side = rt.service("side")
            await until(lambda: exists(side, "/fetched"))
            for service in (rt, side):
                assert (await service.shell(f"curl -s good.test:{port}/f")).stdout == "content"
                assert "denies bad.test" in (await service.shell(f"curl -s bad.test:{port}")).stdout
            await rt.set_network("open")
            assert (await side.shell("env | grep -i _proxy")).stdout == ""


async def test_the_host_has_no_address_on_a_projects_network(project, engine):
    async with project("services: {main: }", network="none") as rt:
        (network,) = engine.api.networks(filters={"label": f"anyruntime.project={rt.name}"})
        subnet = ip_network(network["IPAM"]["Config"][0]["Subnet"])
        assert ip_address((await rt.shell("hostname -I")).stdout.strip()) in subnet
        on_host = engine.containers.run(DEBIAN, "hostname -I", network_mode="host", remove=True)
        assert not [at for at in on_host.decode().split() if ip_address(at) in subnet]


async def test_projects_cannot_reach_one_another(project):
    text = "services: {main: {command: python3 -m http.server 80}}"
    async with project(text) as one, project(text) as other:
        for address in (await one.shell("hostname -I")).stdout.split():
            assert (
                await one.run(["curl", "-sf", "--retry", "5", "--retry-connrefused", address])
            ).ok
            assert not (await other.run(["curl", "-sfm1", address])).ok


async def test_a_policy_that_cannot_cover_a_service_is_refused(project):
    text = "services: {main: , loose: {network_mode: host}}"
    with pytest.raises(ar.Unsupported, match="cannot be enforced on loose"):
        await project(text, trust=True, network="none").start()
    async with project(text, trust=True) as rt:
        with pytest.raises(ar.Unsupported, match="cannot be enforced on loose"):
            await rt.set_network("none")


async def test_a_hostname_is_the_projects_own(project):
    web = "{hostname: db.invalid, command: python3 -m http.server 80}"
    # Its resolver is on its own loopback, so that no name is asked of anyone else.
    async with (
        project(f"services: {{main: , web: {web}}}") as rt,
        project(
            "services: {main: {dns: [127.0.0.1], dns_opt: ['timeout:1', 'attempts:1']}}"
        ) as other,
    ):
        assert not (await other.run(["getent", "ahostsv4", "db.invalid"])).ok
        for policy in ("open", "none"):
            await rt.set_network(policy)
            assert (await rt.run(["curl", "-sfm20", "db.invalid"])).ok


async def test_a_client_that_ignores_no_proxy_still_reaches_its_neighbours(project):
    text = f"""
    services:
      main: {{image: "{BUSYBOX}"}}
      web:
        image: "{BUSYBOX}"
        command: httpd -f -h /etc
        healthcheck: {{test: "wget -qO- 127.0.0.1/passwd", interval: 0.5s, retries: 60}}
    """
    async with project(text, network=ALLOW) as rt:
        assert "root" in (await rt.shell("wget -qO- web/passwd")).stdout
        assert "web:81 refused" in (await rt.shell("wget -qO- web:81")).stderr


async def test_lookups_know_the_neighbours_and_the_allowed_hosts(project, internet, tmp_path):
    async def resolves(service, *names):
        # A lookup that waits for a silent resolver outlasts the timeout.
        env = {"RES_OPTIONS": "timeout:30 attempts:5"}
        results = [await service.shell(f"getent hosts {n}", env=env, timeout=100) for n in names]
        return [result.ok for result in results]

    (tmp_path / "f").write_text("content")
    text = "services: {main: , side: {hostname: db.test}, sharing: {network_mode: 'service:side'}}"
    with serving_files(tmp_path) as internet.ports[80]:
        async with project(text) as rt:
            settings = await rt.read_text("/etc/resolv.conf")
            names = ("$(hostname)", "side", "db.test", f"{rt.name}-main", "bad.test", "nobody")
            for policy, services in (("none", [rt]), (ALLOW, [rt, rt.service("sharing")])):
                await rt.set_network(policy)
                for service in services:
                    assert await resolves(service, *names) == [True] * 4 + [False] * 2
            assert await resolves(rt, "$(getent hosts side | cut -d ' ' -f 1)") == [True]
            for service in rt.services.values():
                assert (await service.shell("env -i curl -s good.test/f")).stdout == "content"
            await rt.set_network("open")
            assert await rt.read_text("/etc/resolv.conf") == settings
            assert "anyruntime" not in await rt.service("side").read_text("/etc/resolv.conf")


async def test_a_service_that_was_renamed_still_loses_its_route(project, outside, engine):
    async with project("services: {main: }") as rt:
        main = rt.service("main")
        engine.api.rename(main.id, f"{main.name}-renamed")
        try:
            assert all(await outside.reached_from_each([main]))
            await rt.set_network("none")
            assert not any(await outside.reached_from_each([main]))
        finally:
            engine.api.rename(main.id, main.name)
