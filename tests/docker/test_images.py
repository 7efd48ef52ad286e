"""What an image says is honoured, however little it holds."""

import asyncio
from unittest.mock import AsyncMock

import pytest

import anyruntime as ar
from anyruntime._engine import sandbox

from ..support import leaks
from ..support.specs import BARE_DOCKER, BUSYBOX, DEBIAN, DOCKER
from ..support.waiting import allowing_for_load, until

pytestmark = pytest.mark.docker


async def output(script, spec=DOCKER, **options):
    async with ar.create(spec, **options) as rt:
        return (await rt.shell(script, check=True)).stdout.split()


async def test_entrypoint_cmd_and_healthcheck_do_not_run(derive):
    image = derive(
        'ENTRYPOINT ["/bin/sh", "-c"]', 'CMD ["touch /ran"]', "HEALTHCHECK --interval=1s CMD >/ran"
    )
    assert await output("sleep 1.5; ls /ran || echo absent", image=image) == ["absent"]


async def test_env_workdir_and_user_apply_unless_overridden(derive):
    image = derive("ENV A=image B=image", "WORKDIR /srv/task", "USER nobody")
    script = ": > f; echo $A $B; pwd; id -un"
    own = await output(script, image=image, fallback_workdir="/unused")
    assert own == ["image", "image", "/srv/task", "nobody"]
    overridden = await output(script, image=image, env={"B": "mine"}, workdir="/w", user="daemon")
    assert overridden == ["image", "mine", "/w", "daemon"]


async def test_the_workdir_defaults_to_app():
    assert await output("pwd") == ["/app"]
    assert await output("pwd", fallback_workdir="/", network="none") == ["/"]


async def test_the_environment_is_the_one_docker_gives(engine):
    expected = engine.containers.run(DEBIAN, ["env"], remove=True, network_mode="none").decode()
    names = {line.partition("=")[0] for line in expected.split()}
    seen = {line.partition("=")[0] for line in await output("env -u PWD")}
    assert seen == names


async def test_shell_start_up_files_are_the_callers_choice(derive):
    files = {"/root/.bash_profile": ". ~/.bashrc", "/root/.bashrc": "PATH=/from/bashrc:$PATH"}
    image = derive("ENV PATH=/from/env:/usr/bin:/bin", files=files)
    async with ar.create(DOCKER, image=image) as rt:
        assert (await rt.shell("echo $PATH", shell="bash")).stdout.startswith("/from/env:")
        assert (await rt.shell("echo $PATH", shell="bash -l")).stdout.startswith("/from/bashrc:")


async def test_the_images_python_settings_do_not_reach_the_guest(derive):
    image = derive("ENV PYTHONHOME=/nowhere PYTHONPATH=/x", files={"/x/struct.py": "raise OSError"})
    assert await output("echo $PYTHONHOME", image=image, guest_image="missing") == ["/nowhere"]


async def test_a_lent_python_is_read_only_and_off_the_path():
    script = "command -v python3 || echo none; touch /.anyruntime/x || echo read-only"
    assert await output(script, BARE_DOCKER) == ["none", "read-only"]


@pytest.mark.parametrize("program", ["#!/bin/sh\nexit 1", "#!/bin/sh\necho hi; exec cat", "junk"])
async def test_a_broken_python_is_passed_over(derive, program):
    image = derive(base=BUSYBOX, files={"/bin/python3": program})
    assert await output("echo works", image=image) == ["works"]


async def test_with_no_python_to_be_had_the_error_names_both_remedies():
    with pytest.raises(ar.StartFailed, match=r"install Python 3\.7 .* or set `guest_image`"):
        await ar.create(BARE_DOCKER, guest_image="anyruntime-test:missing").start()


@pytest.mark.alone
async def test_a_guest_image_without_python_leaves_no_volume(engine):
    before = {volume.name for volume in engine.volumes.list()}
    with pytest.raises(ar.StartFailed, match="none could be lent"):
        await ar.create(BARE_DOCKER, guest_image=BUSYBOX).start()
    assert {volume.name for volume in engine.volumes.list()} == before


async def test_python_is_copied_once_for_many_sandboxes(derive, engine, proxy):
    lender = derive("LABEL fresh=1")
    options = {"guest_image": lender, "docker_host": proxy.host}
    try:
        outputs = await asyncio.gather(*(output("echo hi", BARE_DOCKER, **options) for _ in "abcd"))
    finally:
        volumes = engine.volumes.list(filters={"label": f"anyruntime.guest-python={lender}"})
        for volume in volumes:
            volume.remove()
    assert (outputs, len(volumes)) == ([["hi"]] * 4, 1)
    created = proxy.seen("POST /containers/create")
    assert sum("copy-python" in request.query["name"] for request in created) == 1


async def test_a_command_may_delete_the_images_python(rt, tmp_path):
    await rt.shell("rm -rf /usr/bin/python3* /usr/lib/python3*", check=True)
    await rt.write_text("d/f", "é", user="root")
    await rt.download("d", tmp_path / "d")
    with pytest.raises(ar.CommandTimeout):
        await rt.shell("sleep 9", timeout=0.1, user="nobody")
    assert (tmp_path / "d" / "f").read_text() == "é"


async def test_an_images_anonymous_volumes_go_with_it(derive, engine):
    async with ar.create(DOCKER, image=derive("VOLUME /data")) as rt:
        mounts = engine.api.inspect_container(rt.id)["Mounts"]
    (mount,) = (mount for mount in mounts if mount["Type"] == "volume")
    await leaks.removals()
    assert mount["Name"] not in {volume.name for volume in engine.volumes.list()}


async def test_bytecode_is_shared_only_by_sandboxes_of_one_image_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "boot_guest", boot := AsyncMock(wraps=sandbox.boot_guest))

    async def key(spec=DOCKER, **options):
        await output("true", spec, network="none", **options)
        return boot.call_args.kwargs["cache_key"]

    assert None is not await key() == await key(env={"A": "b"}) != await key(BARE_DOCKER)
    assert await key(mounts=f"{tmp_path}:/mnt") is None
    assert await key(container_overlay={"Env": ["LD_PRELOAD="]}) is None


async def test_a_wrapper_for_python_changes_no_commands_variables(derive):
    shim = '#!/bin/sh\nPATH=/real:$PATH SHIM=1 exec /usr/bin/python3 "$@"'
    image = derive("ENV PATH=/shims:/usr/bin", files={"/shims/python3": shim})
    assert await output("echo $PATH $SHIM", image=image) == ["/shims:/usr/bin"]


async def test_command_runs_the_entrypoint_as_docker_would(derive, caplog):
    entry = '#!/bin/sh\necho "$(id -un) $PWD $KEY $*" > /tmp/a; mv /tmp/a /tmp/ran; exec "$@"\n'
    changes = ('ENTRYPOINT ["/entry"]', 'CMD ["sleep", "60"]', "USER nobody", "WORKDIR /var")
    options = {"image": derive(*changes, files={"/entry": entry}), "network": "none"}
    options |= {"env": {"KEY": "v"}, "user": "root", "workdir": "/tmp"}
    read = "until [ -e ran ]; do sleep 0.01; done; cat ran"

    async with ar.create(DOCKER, command=[], idle_timeout=allowing_for_load(1), **options) as rt:
        assert (await rt.shell(read)).stdout == "nobody /var v sleep 60\n"
        while await rt.alive():
            await asyncio.sleep(0.1)
        with pytest.raises(ar.SandboxGone, match="idle"):
            await rt.run(["true"])
    flood = ["sh", "-c", "seq 500000; exit 3"]
    options["network"] = ar.Network(allow=[])  # Its proxy opens while the sandbox is starting.
    async with ar.create(DOCKER, command=flood, **options) as rt:
        await until(lambda: "exited with code 3" in caplog.text)
        assert (await rt.shell(read)).stdout == f"nobody /var v {' '.join(flood)}\n"
    with pytest.raises(ar.StartFailed, match="nope cannot be found"):
        await ar.create(DOCKER, command=["nope"], network="none").start()
    with pytest.raises(ar.ConfigError, match="belongs in the Compose file"):
        ar.create(DOCKER, image=None, command=[], compose="compose.yaml")
