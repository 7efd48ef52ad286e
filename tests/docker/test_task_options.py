"""The options that shape a container do so, in a plain sandbox and in Compose's main service."""

import json
import resource

import pytest

import anyruntime as ar
from anyruntime._install import target
from anyruntime.testing import CHECKS

from ..support.specs import BARE_DOCKER, BUSYBOX, DEBIAN, DOCKER, on_channel_backends

pytestmark = pytest.mark.docker

# This is an ELF header for a kind of machine that does not exist.
FOREIGN_PROGRAM = b"\x7fELF\2\1\1".ljust(16, b"\0") + b"\2\0\xfe\xfe".ljust(200, b"\0")

SIZE = "import os, sys; s = os.statvfs(sys.argv[1]); print(s.f_blocks * s.f_frsize >> 20)"
SHAPED = {
    "shm_gb": 0.25,
    "tmpfs": ["/app", "/var:size=8m", "/locked:noexec,mode=700"],
    "ulimits": {"nofile": (100, 200), "core": 0, "fsize": 2**20, "stack": "1048576:unlimited"},
    "read_only": True,
    "extra_hosts": {"Shop.invalid": "127.0.0.1", "six.invalid": "::1"},
    "workdir": "/app",
}


async def words(rt, script, **options):
    return (await rt.shell(script, shell="bash", check=True, **options)).stdout.split()


async def check_shaped(rt):
    for path, megabytes in (("/dev/shm", "256\n"), ("/var", "8\n")):
        assert (await rt.run(["python3", "-c", SIZE, path])).stdout == megabytes
    run_here = "cp /bin/true . && ./true && stat -c %a . /locked"
    assert await words(rt, run_here, user="nobody") == ["1777", "700"]
    assert (await rt.shell("cp /bin/true . && ./true", cwd="/locked")).exit_code == 126
    limits = "ulimit -Sn; ulimit -Hn; ulimit -Hc; ulimit -f; ulimit -Ss"
    for user in ("root", "nobody"):
        assert await words(rt, limits, user=user) == ["100", "200", "0", "1024", "1024"]
    await rt.write_bytes("large", bytes(2**21))  # The guest is not bound by them.
    with pytest.raises(OSError, match="Read-only"):
        await rt.write_text("/etc/new", "")
    hosts = "getent hosts shop.invalid six.invalid"
    assert await words(rt, hosts) == ["127.0.0.1", "shop.invalid", "::1", "six.invalid"]


@pytest.mark.parametrize("network", ["open", "none"])
async def test_they_shape_a_sandbox(network):
    async with ar.create(DOCKER, network=network, **SHAPED) as rt:
        await check_shaped(rt)


@pytest.mark.compose
async def test_they_shape_the_main_service_alone(tmp_path):
    plain = {"image": DEBIAN, "command": "sleep 600"}
    main = {**plain, "tmpfs": ["/var:size=1m", "/own"], "extra_hosts": ["shop.invalid:127.0.0.2"]}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"main": main, "other": plain}}))
    async with ar.create(DOCKER, image=None, compose=tmp_path, **SHAPED) as rt:
        await check_shaped(rt)
        await rt.write_text("/own/f", "")
        assert await words(rt.service("other"), "touch /etc/new; ulimit -f") == ["unlimited"]


async def test_a_read_only_sandbox_has_its_workdir_and_a_lent_python():
    async with ar.create(BARE_DOCKER, read_only=True, workdir="/new/folder") as rt:
        assert (await rt.shell("pwd; touch f")).stdout == "/new/folder\n"
    options = {"tmpfs": "/new", "workdir": "/new/folder", "user": "1234"}
    async with ar.create(BARE_DOCKER, read_only=True, **options) as rt:
        assert (await rt.shell("touch f")).ok


@on_channel_backends()
async def test_ulimits_bind_commands_and_sessions_and_not_the_guest(spec):
    async with ar.create(spec, ulimits=["nofile=64:70", "CPU = 1"]) as rt:
        async with await rt.session() as session:
            assert (await session.run("ulimit -Sn; ulimit -Hn")).stdout.split() == ["64", "70"]
        assert (await rt.shell("while :; do :; done")).exit_code > 128
        processes = [await rt.spawn(["cat"]) for _ in range(30)]
        assert [process.returncode for process in processes] == [None] * 30


@on_channel_backends()
async def test_a_limit_that_cannot_be_had_is_refused(spec):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2**40
    with pytest.raises(ar.Unsupported, match="ulimits"):
        await ar.create(spec, ulimits={"nofile": 2**40}).start()


async def test_extra_hosts_hold_through_the_proxy():
    fetch = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).status)"
    options = {"extra_hosts": "shop.invalid=127.0.0.2", "network": ar.Network(allow=[])}
    async with (
        ar.create(DOCKER, **options) as rt,
        await rt.spawn(["python3", "-um", "http.server", "-b", "127.0.0.2"]) as server,
    ):
        await anext(server.stdout)
        assert (
            await rt.run(["python3", "-c", fetch, "http://shop.invalid:8000"])
        ).stdout == "200\n"


async def test_an_overlay_adds_to_the_request(engine, tmp_path):
    bind = {"Type": "bind", "Source": str(tmp_path), "Target": "/extra"}
    overlay = {
        "hostname": "renamed",
        "Env": ["WORD=given"],
        "Labels": {"team": "a"},
        "hostconfig": {"mounts": [bind], "CapDrop": ["MKNOD"], "OomScoreAdj": 7},
    }
    (tmp_path / "f").write_text("bound")
    async with ar.create(BARE_DOCKER, container_overlay=overlay) as rt:
        seen = await rt.shell("hostname; echo $WORD; cat /extra/f")
        inspected = engine.api.inspect_container(rt.id)
    assert seen.stdout.split() == ["renamed", "given", "bound"]
    assert inspected["Config"]["Labels"]["team"] == "a"
    assert inspected["HostConfig"]["OomScoreAdj"] == 7
    dropped = {name.removeprefix("CAP_") for name in inspected["HostConfig"]["CapDrop"]}
    assert dropped == {"NET_RAW", "MKNOD"}


async def check_a_misspelt_setting_is_refused(spec):
    overlay = {"HostConfig": {"SecurityOpts": ["no-new-privileges"]}}
    with pytest.raises(ar.Unsupported, match=r"'SecurityOpts'.*Did you mean 'SecurityOpt'"):
        await ar.create(spec, container_overlay=overlay).start()
    with pytest.raises(ar.Unsupported, match="'MemorySwapiness'"):
        await ar.create(spec, container_overlay={"HostConfig": {"MemorySwapiness": 0}}).start()
    empty = {"Privileged": False, "Annotations": {}, "KernelMemoryTCP": 0}
    overlay = {"HostConfig": {"securityopt": ["no-new-privileges"], **empty}}
    async with ar.create(spec, container_overlay=overlay) as rt:
        assert "NoNewPrivs:\t1" in (await rt.run(["cat", "/proc/self/status"])).stdout


async def test_a_setting_that_the_engine_would_ignore_is_refused():
    await check_a_misspelt_setting_is_refused(DOCKER)


async def test_a_setting_of_newer_engines_is_refused_on_older_ones(engine):
    rt = ar.create(DOCKER, container_overlay={"HostConfig": {"Annotations": {"a": "b"}}})
    if int(engine.version()["Version"].partition(".")[0]) < 24:
        with pytest.raises(ar.Unsupported, match="no setting 'Annotations'"):
            await rt.start()
    else:
        async with rt:
            assert engine.api.inspect_container(rt.id)["HostConfig"]["Annotations"] == {"a": "b"}


@pytest.mark.parametrize("spec", [DOCKER, BARE_DOCKER], ids=["bash", "busybox"])
async def test_a_session_with_too_few_descriptors_is_refused_at_once(spec):
    async with ar.create(spec, ulimits={"nofile": 63}) as rt:
        with pytest.raises(ar.Unsupported, match=r"exit code 1: nofile is below 64"):
            await rt.session()


async def test_the_proxies_of_dockers_settings_apply_while_the_network_is_open(settings, engine):
    settings.update(proxies={"default": {"allProxy": "socks5://me:s3cret@company.invalid"}})
    async with ar.create(DOCKER, env={"ALL_PROXY": "mine"}) as rt:
        seen = await words(rt, "echo $all_proxy $ALL_PROXY")
        assert seen == ["socks5://me:s3cret@company.invalid", "mine"]
        assert "s3cret" not in json.dumps(engine.api.inspect_container(rt.id))
        for policy in (ar.Network(allow=[]), "none"):
            await rt.set_network(policy)
            assert await words(rt, "echo $all_proxy") == []


async def test_a_local_image_of_another_platform_is_not_used(monkeypatch, engine):
    async with ar.create(BARE_DOCKER, platform=engine.version()["Arch"]) as rt:
        assert (await rt.shell("true")).ok
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/s390x")
    with pytest.raises(ar.StartFailed, match=f"pull --platform linux/s390x {BUSYBOX}"):
        await ar.create(BARE_DOCKER).start()
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "windows/amd64")
    with pytest.raises(ar.ConfigError, match="DOCKER_DEFAULT_PLATFORM"):
        await ar.create(BARE_DOCKER).start()


async def test_an_image_is_built_for_its_platform_and_refused_if_it_cannot_run(tmp_path, mark):
    (tmp_path / "sh").write_bytes(FOREIGN_PROGRAM)
    (tmp_path / "sh").chmod(0o755)
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nCOPY sh /bin/sh\nLABEL {mark}\n")
    options = {"image": None, "dockerfile": tmp_path, "platform": "linux/s390x"}
    with pytest.raises(ar.Unsupported, match=r"is for linux/s390x\. Install QEMU"):
        await ar.create(BARE_DOCKER, **options).start()


@pytest.mark.compose
async def test_a_service_whose_programs_cannot_run_is_refused(tmp_path, mark):
    (tmp_path / "sh").write_bytes(FOREIGN_PROGRAM)
    (tmp_path / "sh").chmod(0o755)
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nCOPY sh /bin/sh\nLABEL {mark}\n")
    (tmp_path / "compose.yaml").write_text("services: {main: {build: ., command: sh}}")
    with pytest.raises(ar.Unsupported, match="Install QEMU"):
        await ar.create(DOCKER, image=None, compose=tmp_path / "compose.yaml").start()


async def test_an_install_goes_only_where_programs_can_run():
    async with ar.create(DOCKER, read_only=True, tmpfs=["/var/lib:noexec", "/tmp"]) as rt:
        assert (
            await target.in_folder(rt, target.FIND_FOLDER + "echo $folder") == "/tmp/anyruntime-0\n"
        )
    async with ar.create(DOCKER, read_only=True) as rt:
        with pytest.raises(ar.InstallFailed, match="tmpfs"):
            await target.in_folder(rt, target.FIND_FOLDER)


@pytest.mark.compose
async def test_a_closed_project_is_not_given_the_proxies(settings, engine, tmp_path):
    settings.update(proxies={"default": {"allProxy": "s3cret", "ftpProxy": "theirs"}})
    main = {"image": DEBIAN, "command": "sleep 600", "environment": {"ftp_proxy": "own"}}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"main": main}}))
    show = "echo $all_proxy $ftp_proxy"
    for first, second in (("none", "open"), ("open", "none")):
        async with ar.create(DOCKER, image=None, compose=tmp_path, network=first) as rt:
            is_in_entrypoint = "s3cret" in json.dumps(engine.api.inspect_container(rt.id))
            seen = {first: await words(rt, show)}
            await rt.set_network(second)
            seen[second] = await words(rt, show)
        assert seen == {"open": ["s3cret", "own"], "none": ["own"]}
        assert is_in_entrypoint == (first == "open")


@pytest.mark.compose
async def test_the_probes_checks_cope_with_them():
    config = ar.create(DOCKER, read_only=True, workdir="/tmp", container_overlay={"Hostname": "a"})
    wanted = ("services_are_apart_and_reach_one_another", "files_are_accessed_as_the_user")
    for check in (checks := [check for check in CHECKS if check.name in wanted]):
        await check.run(config.config)
    assert len(checks) == len(wanted)
