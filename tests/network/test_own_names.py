"""What a restricted sandbox can look up and reach, however a program was started."""

import ssl

import pytest
import trustme

import anyruntime as ar
from anyruntime._channel import lookups

from ..support.servers import serving_files
from ..support.specs import BUSYBOX, DOCKER, on_containers
from ..support.waiting import until

pytestmark = [pytest.mark.network_policy, pytest.mark.usefixtures("internet")]

ALLOW = ar.Network(allow=["good.test"])
# A lookup that waits for a silent resolver then outlasts its command's timeout.
# It has no search domain, as the machine's would add lookups.
PATIENT = "LOCALDOMAIN= RES_OPTIONS='timeout:30 attempts:5'"
NOT_FOUND = 2
SETTINGS = "cat /etc/resolv.conf /etc/environment; ls /etc/profile.d /etc/apt/apt.conf.d"
BIND = "import socket; socket.create_server(('', 80))"


async def out(rt, script, **options):
    return (await rt.shell(script, timeout=100, check=True, **options)).stdout


async def look_up(rt, name):
    return (await rt.shell(f"{PATIENT} getent hosts {name}", timeout=100)).exit_code


async def address_of_its_name(rt):
    """On an open network. Only Docker gives the name to the interface."""
    return (await out(rt, "hostname -I")).strip() if rt.config.type == "docker" else "127.0.1.1"


@pytest.fixture
def site(tmp_path):
    (tmp_path / "f").write_text("content")
    (tmp_path / "Packages").write_text("")
    return tmp_path


@pytest.fixture
def http(site, internet):
    with serving_files(site) as port:
        internet.ports[80] = port
        yield port


@on_containers()
@pytest.mark.parametrize("first", ["open", "none"])
async def test_its_name_resolves_others_fail_and_opening_undoes_it(spec, first, internet):
    async with ar.create(spec, network=first) as rt:
        if first == "none":
            assert (await look_up(rt, "$(hostname)"), await look_up(rt, "a.test")) == (0, NOT_FOUND)
            await rt.set_network("open")
        before = await out(rt, SETTINGS)
        for policy in ("none", ALLOW, "none", ar.Network(block=["bad.test"])):
            await rt.set_network(policy)
            assert await look_up(rt, "$(hostname)") == 0
            assert await look_up(rt, "bad.test") == NOT_FOUND
        await rt.shell("echo 127.0.0.1 mine.test >> /etc/hosts")
        await rt.set_network("open")
        assert await out(rt, SETTINGS) == before
        hosts = await rt.read_text("/etc/hosts")
        assert "mine.test" in hosts
        assert "anyruntime" not in hosts
        assert (await out(rt, "hostname -i")).strip() == await address_of_its_name(rt)
    assert internet.looked_up == []


@pytest.mark.docker
@pytest.mark.parametrize(
    "options",
    [{"read_only": True, "workdir": "/"}, {"user": "nobody", "cap_drop": ["ALL"], "workdir": "/"}],
    ids=["read_only", "no_root"],
)
async def test_a_guest_that_cannot_write_etc(options):
    async with ar.create(DOCKER, network=ALLOW, **options) as rt:
        assert (await rt.shell("getent hosts $(hostname)")).ok
        await rt.set_network("open")
        await rt.set_network("none")
        assert await out(rt, "echo $RES_OPTIONS; getent hosts a.test; echo $?") == "attempts:0\n2\n"


@on_containers()
async def test_its_own_server_is_reached_at_each_of_its_names(spec, internet):
    async with ar.create(spec) as rt:
        await out(rt, "echo own > f")
        former = await address_of_its_name(rt)
        async with await rt.spawn(["python3", "-um", "http.server", "8000"]) as server:
            await anext(server.stdout)
            await rt.set_network(ALLOW)
            await rt.shell("echo 127.0.0.9 mine.test >> /etc/hosts")
            names = f"$(hostname) $(hostname -i) 0.0.0.0 127.0.0.7 a.localhost mine.test {former}"
            for client in ("curl -sf", "curl -sf --noproxy ''"):
                script = f"for host in {names}; do {client} $host:8000/f; done"
                assert await out(rt, script) == "own\n" * 7
        assert (await rt.shell("curl -s $(hostname):8001")).exit_code == 7
    assert (internet.looked_up, internet.dialled) == ([], [])


@on_containers()
async def test_logins_and_apt_find_the_proxy_and_a_snapshot_does_not(spec, http):
    """The port is in no rule, so only the proxy leads to it."""
    url = f"http://good.test:{http}"
    async with ar.create(spec, network=ALLOW) as rt:
        await rt.write_text("/etc/apt/sources.list", f"deb [trusted=yes] {url} ./\n")
        await rt.shell("rm -f /etc/apt/sources.list.d/*")
        await out(rt, "env -i /usr/bin/apt-get update --error-on=any")
        for launcher in ("su - -c", "su -s /bin/sh nobody -c", "sh -lc"):
            assert await out(rt, f"env -i {launcher} 'curl -s {url}/f'") == "content"
        assert await out(rt, "sh -lc 'echo $http_proxy'", env={"http_proxy": "own"}) == "own\n"
    async with ar.create(spec, image=BUSYBOX) as rt:
        await out(rt, "mkdir /etc/sudoers.d /etc/profile.d; echo A=1 > /etc/environment")
        await rt.set_network(ALLOW)
        changed = "cd /etc; grep -rl anyruntime *.d environment hosts resolv.conf | wc -l"
        count = "5\n" if spec.type == "docker" else "4\n"  # Elsewhere, hosts needs no change.
        assert await out(rt, changed) == count
        snapshot = await rt.snapshot()
        try:
            assert await out(rt, changed) == count
            async with ar.create(spec, image=None, snapshot=snapshot.id) as copy:
                assert await out(copy, f"{changed}; cat /etc/environment") == "0\nA=1\n"
        finally:
            await snapshot.delete()


@pytest.mark.docker
async def test_files_that_are_mounted_from_the_host_are_left_alone(tmp_path):
    (folder := tmp_path / "profile.d").mkdir()
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost\n")
    mount = ar.Mount(source=folder, target="/etc/profile.d", read_only=False)
    overlay = {"HostConfig": {"Binds": [f"{hosts}:/etc/hosts"]}}
    async with ar.create(DOCKER, network=ALLOW, mounts=[mount], container_overlay=overlay) as rt:
        assert "anyruntime" in await rt.read_text("/etc/resolv.conf")
        assert (hosts.read_text(), [*folder.iterdir()]) == ("127.0.0.1 localhost\n", [])


@on_containers()
async def test_a_program_with_no_variables_reaches_just_what_is_allowed(spec, site, http, internet):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("good.test").configure_cert(tls)
    internet.names["private.test"] = ["10.0.0.1"]
    policy = ar.Network(allow=["good.test", "private.test", f"odd.test:{http}"])
    with serving_files(site, tls) as internet.ports[443]:
        async with ar.create(spec, network=policy) as rt:

            async def fetch(arguments):
                result = await rt.shell(f"env -i curl -s --cacert /ca {arguments}", user="nobody")
                return result.stdout or result.exit_code

            await rt.write_bytes("/ca", authority.cert_pem.bytes())
            for url in ("http://good.test", "https://good.test", f"odd.test:{http}"):
                assert await fetch(f"{url}/f") == "content"
            unresolved, refused = 6, 7
            assert await fetch("bad.test/f") == await fetch("private.test/f") == unresolved
            assert await fetch("odd.test/f") == refused
            address = (await out(rt, "getent hosts good.test")).split()[0]
            internet.dialled.clear()
            await rt.set_network(ar.Network(allow=["other.test"]))
            assert await fetch("good.test/f") == unresolved
            assert isinstance(await fetch(f"{address}/f"), int)
            assert internet.dialled == []
    assert "bad.test" not in internet.looked_up


@on_containers()
async def test_an_allowed_name_that_a_command_copies_into_hosts_still_works(
    spec, http, monkeypatch
):
    monkeypatch.setattr(lookups, "_HELD_FOR", 600)
    async with ar.create(spec, network=ALLOW) as rt:
        await out(rt, "getent hosts good.test >> /etc/hosts")
        assert await out(rt, "curl -s good.test/f; env -i curl -s good.test/f") == "content" * 2


@on_containers()
async def test_ports_are_held_only_for_recent_names(spec, http, monkeypatch, caplog):
    async def is_free():
        return (await rt.run(["python3", "-c", BIND])).ok

    monkeypatch.setattr(lookups, "MAX_NAMES", 2)
    monkeypatch.setattr(lookups, "_HELD_FOR", 600)
    async with ar.create(spec, network=ar.Network(allow=["*.test"])) as rt:
        assert await is_free()
        script = "for name in a b c a; do env -i curl -s $name.test/f; done"
        assert await out(rt, script) == "content" * 4
        assert not await is_free()
        listening = "grep -c ':0050 00000000:0000 0A' /proc/net/tcp"
        await until(lambda: is_printed(rt, listening, "2\n"))
        await rt.set_network("none")
        await until(is_free)
        monkeypatch.setattr(lookups, "_HELD_FOR", 0)
        await rt.set_network(ALLOW)
        assert await look_up(rt, "good.test") == 0
        await until(is_free)
        async with await rt.spawn(["python3", "-c", f"{BIND}.detach(); input()"]):
            await until(lambda: is_printed(rt, listening, "1\n"))
            assert await look_up(rt, "good.test") == NOT_FOUND
    assert "as port 80 could not be opened" in caplog.text


async def is_printed(rt, script, expected):
    return (await rt.shell(script)).stdout == expected


@pytest.mark.docker
async def test_a_refused_opening_leaves_the_names_working():
    async with ar.create(DOCKER, oci_runtime="io.containerd.runc.v2", network=ALLOW) as rt:
        with pytest.raises(ar.Unsupported):
            await rt.set_network("open")
        assert (await look_up(rt, "$(hostname)"), await look_up(rt, "good.test")) == (0, 0)
