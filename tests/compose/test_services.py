"""Working in a project that is up."""

import asyncio

import pytest

import anyruntime as ar
from anyruntime.testing import CHECKS

from ..support.killing_python import check_only_own_pythons_die
from ..support.servers import connected, echo, serving
from ..support.specs import BUSYBOX, DOCKER
from ..support.waiting import allowing_for_load, exists, impatient, started, until

pytestmark = [pytest.mark.docker, pytest.mark.compose]

LIMITS = "mem_limit: 256m, pids_limit: 200"
SHOP = """
services:
  main: {depends_on: {shop: {condition: service_healthy}}}
  shop:
    command: sh -c "exec python3 -um http.server 80 2>/requests.log"
    healthcheck: {test: "curl -sf localhost/etc/hostname", interval: 0.5s, retries: 60}
"""


@pytest.mark.parametrize("name", ["main", "bare"])
async def test_a_service_keeps_the_contract(project, name):
    """The checks that start no sandbox of their own."""
    checks = [
        check for check in CHECKS if not {"fresh", "fresh_plain"} & {*check._body.__code__.co_names}
    ]
    async with project(f"services: {{main: , bare: {{image: '{BUSYBOX}'}}}}") as rt:
        service = rt if name == "main" else rt.service(name)
        checks = [check for check in checks if not check.skip_reason(service.capabilities)]
        for check in checks:
            await check._run_in(service)
    assert len(checks) > 30


async def test_grading_against_the_live_services(project):
    async with project(SHOP) as rt:
        await rt.shell("curl -s shop/order/42", check=True)
        assert "GET /order/42" in await rt.service("shop").read_text("/requests.log")
        async with connected(await rt.service("shop").expose(80)) as (reader, writer):
            writer.write(b"GET /requests.log HTTP/1.0\r\n\r\n")
            assert b"GET /order/42" in await reader.read()


async def test_grading_in_a_fresh_sandbox(project, tmp_path, engine):
    async with project(SHOP) as rt:
        await rt.shell("curl -s shop/order/42; sleep 600 &")
        await rt.service("main").stop()
        assert not engine.api.inspect_container(rt.id)["State"]["Running"]
        with pytest.raises(ar.SandboxGone, match="was stopped"):
            await rt.run(["true"])
        await rt.service("shop").download("/requests.log", tmp_path / "log")
    with pytest.raises(ar.SandboxGone):
        await rt.service("shop").run(["true"])
    async with ar.create(DOCKER, network="none") as grader:
        await grader.upload(tmp_path / "log", "log")
        assert (await grader.shell("grep -o 'order/[0-9a-z]*' log")).stdout == "order/42\n"


@pytest.mark.parametrize("attack", ["kill -9 $PPID", "kill -9 -1", "kill -STOP $PPID"])
async def test_a_killed_guest_is_an_error_and_the_next_call_reconnects(project, attack):
    text = f"services: {{main: {{{LIMITS}}}}}"
    async with project(text) as rt, serving(echo) as port:
        endpoint = await rt.expose((await rt.reach_host(port)).port)
        await rt.write_text("kept", "state")
        in_flight = await started(rt, "sleep 60")
        assert (await rt.shell("pgrep -fx 'sleep 60'")).ok
        async with impatient(rt, allowing_for_load(2)):
            for call in (rt.shell(f"echo x >> log; {attack}; sleep 60"), in_flight):
                with pytest.raises(ar.SandboxUnreachable, match="outcome of the call is unknown"):
                    await call
        assert await asyncio.gather(rt.read_text("kept"), rt.read_text("log")) == ["state", "x\n"]
        assert not (await rt.shell("pgrep -fx 'sleep 60'")).ok
        async with connected(endpoint) as (reader, writer):
            writer.write(b"x")
            assert await reader.read(1) == b"x"


async def test_a_service_in_which_no_new_guest_can_start_is_gone(project):
    damage = {
        "main": ("rm /usr/bin/python3*", "python3"),
        "library": ("rm /usr/lib/python3*/encodings/__init__.py", "no other could start"),
        "workdir": ("cd /; rmdir /work; touch /work", "workdir /work"),
        "account": (": > /etc/passwd", "nobody"),
    }
    keys = "command: sleep infinity, network_mode: none, working_dir: /work, user: nobody"
    service = f"{{{LIMITS}, {keys}}}"
    async with project(f"services: {{{', '.join(f'{n}: {service}' for n in damage)}}}") as rt:

        async def check(name, script, cause):
            service = rt if name == "main" else rt.service(name)
            with pytest.raises(ar.SandboxUnreachable):
                await service.shell(f"{script}; kill -9 $PPID", user="root")
            assert not await service.alive()
            with pytest.raises(ar.SandboxGone, match=cause) as caught:
                await service.run(["true"])
            assert caught.value.reason == "lost"

        await asyncio.gather(*(check(name, *case) for name, case in damage.items()))


async def test_a_new_guest_that_is_killed_as_it_starts_is_tried_again(project):
    text = f"services: {{main: {{{LIMITS}, command: sleep infinity, network_mode: none}}}}"
    async with project(text) as rt:
        await rt.write_text("/usr/local/bin/python3", "#!/bin/sh\nrm $0; kill -9 $$", mode=0o755)
        for script in ("kill -9 $PPID", "true"):
            with pytest.raises(ar.SandboxUnreachable, match="next call reconnects"):
                await rt.shell(script)
        assert await rt.alive()


async def test_a_service_that_never_had_a_guest_is_not_alive(project):
    side = "{command: /bin/sleep 600, environment: {PATH: /nowhere}, network_mode: none}"
    async with project(f"services: {{main: {{network_mode: none}}, side: {side}}}") as rt:
        assert not await rt.service("side").alive()
        with pytest.raises(ar.StartFailed, match="python3"):
            await rt.service("side").run(["/bin/true"])


async def test_killing_python_by_name_spares_the_guest(project):
    limited = f"{LIMITS}, network_mode: none"
    text = f"services: {{main: {{{limited}}}, bare: {{image: '{BUSYBOX}', {limited}}}}}"
    async with project(text) as rt:
        await check_only_own_pythons_die(rt)
        await check_only_own_pythons_die(rt.service("bare"))


async def test_a_service_that_exits_is_gone_and_the_rest_go_on(project):
    command = "sh -c 'until [ -e /quit ]; do sleep 0.05; done; exit 3'"
    async with project(f"""services: {{main: , side: {{command: "{command}"}}}}""") as rt:
        with pytest.raises(ar.SandboxGone, match="exited with code 3"):
            await rt.service("side").shell(": > /quit; sleep 60")
        assert (await rt.service("side").alive(), await rt.alive()) == (False, True)


@pytest.mark.parametrize("action", ["restart", "remove_container"])
async def test_a_loss_between_calls_is_reported(project, engine, action):
    async with project("services: {main: }") as rt:
        getattr(engine.api, action)(
            rt.id, **{"timeout": 0} if action == "restart" else {"force": 1}
        )
        with pytest.raises(ar.SandboxGone, match=r"restarted|removed"):
            await rt.run(["true"])


async def test_a_locked_down_service(project):
    text = "services: {main: {user: nobody, cap_drop: [ALL], read_only: true, network_mode: none}}"
    async with project(text) as rt:
        assert (await rt.run(["id", "-un"], user="nobody")).stdout == "nobody\n"
        assert "user_switching" not in rt.capabilities
        with pytest.raises(ar.Unsupported):
            await rt.run(["id"], user="root")


async def test_an_unknown_service_is_named(project):
    rt = project("services: {main: , database: }")
    with pytest.raises(ar.SandboxError, match="has not started"):
        rt.service("main")
    async with rt:
        with pytest.raises(ar.ConfigError, match="Did you mean 'database'"):
            rt.service("databse")
    with pytest.raises(ar.ConfigError, match="Pass `compose=`"):
        ar.create(DOCKER).service("main")


async def test_work_in_any_service_keeps_the_project_awake(project):
    async with project("services: {main: , side: }", idle_timeout=2) as rt:
        assert (await rt.service("side").run(["sleep", "4"])).ok
        assert not await exists(rt, "nothing")

        async def has_ended():
            return not await rt.alive()

        await until(has_ended)
        with pytest.raises(ar.SandboxGone, match="idle"):
            await rt.service("side").run(["true"])


async def test_the_lifetime_ends_every_service(project):
    async with project("services: {main: , side: }", lifetime=2) as rt:
        with pytest.raises(ar.SandboxGone, match="lifetime"):
            await rt.service("side").run(["sleep", "60"])


def test_the_blocking_facade(write):
    with ar.sync.create(DOCKER, image=None, compose=write("services: {main: , side: }")) as rt:
        assert rt.services["side"].shell("echo hi").stdout == "hi\n"
        with rt.service("side").expose(80) as endpoint:
            assert endpoint.url.endswith(str(endpoint.port))


async def test_a_subclass_of_docker_runs_a_project_through_its_own_hooks(project):
    class Mine(ar.DockerRuntime):
        async def _run(self, request):
            seen.append(request.argv)
            return await super()._run(request)

    seen = []
    async with Mine(project("services: {main: {hostname: first}, db: }").config) as rt:
        assert (await rt.run(["cat", "/etc/hostname"])).stdout == "first\n"
        assert (type(rt), sorted(rt.services)) == (Mine, ["db", "main"])
    assert seen == [("cat", "/etc/hostname")]
