import asyncio
import json
import subprocess
import sys

import pytest

import anyruntime as ar

from ..support.specs import BARE_DOCKER, BUSYBOX, DEBIAN, source_of
from ..support.waiting import allowing_for_load, until

pytestmark = pytest.mark.docker

QUICK = ar.create(BARE_DOCKER, image=DEBIAN).config
CONFIG = [
    *("ENV A=b", "WORKDIR /tmp", "USER nobody", "LABEL own=kept", "EXPOSE 80", "VOLUME /data"),
    *('ENTRYPOINT ["echo"]', 'CMD ["own"]', "HEALTHCHECK CMD true"),
]
KEYS = ("Env", "WorkingDir", "User", "ExposedPorts", "Volumes", "Entrypoint", "Cmd", "Healthcheck")


def images_of(engine, rt):
    return engine.api.images(all=True, filters={"label": f"anyruntime.snapshot.source={rt.name}"})


@pytest.mark.parametrize("changes", [CONFIG, []], ids=["full", "none"])
async def test_it_keeps_the_images_config_and_nothing_of_the_sandboxs(engine, derive, changes):
    image = derive(*changes) if changes else BUSYBOX
    argv = ["sh", "-c", "id; env | grep -v HOSTNAME | sort"]
    async with ar.create(QUICK, image=image, labels={"run": "1"}, env={"KEY": "s3cret"}) as rt:
        snapshot, before = await rt.snapshot(), (await rt.run(argv)).stdout
    try:
        own, taken = (engine.api.inspect_image(name) for name in (image, snapshot.id))
        assert "s3cret" not in json.dumps(taken)
        for key in KEYS:
            assert (taken["Config"].get(key) or None) == (own["Config"].get(key) or None), key
        assert taken["Config"]["StopSignal"] == "SIGTERM"
        labels = {key for key, value in taken["Config"]["Labels"].items() if value}
        ours = {"anyruntime.snapshot", "anyruntime.snapshot.source"}
        assert labels - ours == {*(own["Config"]["Labels"] or ())}
        async with ar.create(rt.config, snapshot=snapshot.id) as copy:
            assert ((await copy.run(argv)).stdout, copy.workdir) == (before, rt.workdir)
            with pytest.raises(ar.SandboxError, match="in use"):
                await snapshot.delete()
            if changes:
                await copy.write_text("/data/file", "", user="root")
                with pytest.raises(ar.Unsupported, match="/data"):
                    await copy.snapshot()
    finally:
        await snapshot.delete()


async def test_copies_run_side_by_side_and_generations_go_without_a_trace(engine):
    async with ar.create(QUICK) as rt:
        await rt.shell("echo first > log; rm /etc/issue")
        first = await rt.snapshot()
    async with ar.create(QUICK, snapshot=first.id) as a, ar.create(QUICK, snapshot=first.id) as b:
        await a.shell("echo second >> log")
        assert (await b.shell("cat log /etc/issue")).stdout == "first\n"
        second = await a.snapshot()
    await first.delete()
    async with ar.create(QUICK, snapshot=second.id) as last:
        assert await last.read_text("log") == "first\nsecond\n"
    assert images_of(engine, rt)
    await second.delete()
    assert images_of(engine, rt) + images_of(engine, a) == []


async def test_a_cancelled_one_is_removed_and_a_slow_one_is_not_idleness(engine, proxy):
    release = asyncio.Event()

    async def slowly(request):
        await release.wait()
        await request.forward()

    proxy.on("POST /commit", slowly)
    async with ar.create(QUICK, docker_host=proxy.host, idle_timeout=allowing_for_load(1)) as rt:
        taking = asyncio.create_task(rt.snapshot())
        await until(lambda: proxy.seen("POST /commit"))
        await asyncio.sleep(1.3 * rt.config.idle_timeout)
        assert await rt.alive()
        taking.cancel()
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await taking
    assert images_of(engine, rt) == []


def test_one_that_nobody_learns_of_as_the_loop_ends_is_removed(engine):
    rt, is_committed = ar.create(QUICK), asyncio.Event()

    async def adapt():  # A snapshot's last step puts the sandbox's files back.
        if images_of(engine, rt):
            is_committed.set()
            await asyncio.Event().wait()

    async def episode():
        async with rt:
            rt._networking.adapt = adapt
            await rt.snapshot()

    async def main():
        playing = asyncio.create_task(episode())
        await is_committed.wait()
        return playing

    asyncio.run(main())
    assert images_of(engine, rt) == []


@pytest.mark.parametrize("status", [None, 502], ids=["cut", "bad_gateway"])
async def test_one_whose_reply_is_lost_is_removed(engine, proxy, status):
    async def lose_reply(request):
        await request.forward(lose_reply=True)
        assert images_of(engine, rt)
        if status:
            request.reply(status, {"message": "bad gateway"})

    proxy.on("POST /commit", lose_reply)
    async with ar.create(QUICK, docker_host=proxy.host) as rt:
        with pytest.raises(ar.SandboxError, match=r"broke off|bad gateway"):
            await rt.snapshot()
        assert images_of(engine, rt) == []


async def test_those_made_after_their_requests_have_failed_go_with_the_sandbox(engine, proxy):
    proxy.fail("POST /commit", 504)
    async with ar.create(QUICK, docker_host=proxy.host) as rt:
        for _ in range(2):
            with pytest.raises(ar.SandboxError, match="staged failure"):
                await rt.snapshot()
        for request in proxy.seen("POST /commit"):
            repository, tag = request.query["repo"], request.query["tag"]
            engine.api.commit(rt.id, repository, tag, conf=json.loads(request.body))
        assert len(images_of(engine, rt)) == 2
    assert images_of(engine, rt) == []


async def test_a_pause_longer_than_the_response_timeout_harms_no_call(engine, proxy):
    async def slowly(request):
        assert request.query["pause"] == "1"
        engine.api.pause(rt.id)
        await asyncio.sleep(2.5 * rt.config.response_timeout)  # Its silence is what is tested.
        engine.api.unpause(rt.id)
        await request.forward()

    proxy.fail("POST /commit", 500, times=1)
    proxy.on("POST /commit", slowly)
    async with ar.create(
        QUICK, docker_host=proxy.host, response_timeout=allowing_for_load(2)
    ) as rt:
        late = asyncio.create_task(rt.run(["sleep", "60"], timeout=1))
        async with await rt.spawn(["cat"]) as running:
            await (await rt.snapshot()).delete()
            await running.write("alive")
            assert await anext(running.stdout) == b"alive"
        with pytest.raises(ar.CommandTimeout):
            await late


async def test_the_containerd_store_takes_one_while_a_log_grows(start_engine):
    own = start_engine(store="containerd")
    platform = own.docker("version", "--format", "{{.Server.Arch}}").strip()
    spec = ar.create(QUICK, docker_host=own.host, platform=platform).config
    async with ar.create(spec) as rt:
        await rt.shell("echo first > state; head -c 20000000 /dev/zero > log", check=True)
        async with await rt.spawn(["sh", "-c", "echo; while :; do echo line >> log; done"]) as job:
            await anext(job.stdout)
            first = await rt.snapshot()
            assert job.returncode is None
    async with ar.create(spec, snapshot=first.id) as copy:
        assert (await copy.shell("cat state; tail -c 5 log")).stdout == "first\nline\n"
        await copy.shell("rm log; echo second >> state", check=True)
        second = await copy.snapshot()
    assert {found.id for found in await ar.list_snapshots(spec)} == {first.id, second.id}
    with pytest.raises(ar.StartFailed, match=f"is for linux/{platform}, not linux/s390x"):
        await ar.create(spec, snapshot=first.id, platform="s390x").start()
    await first.delete()
    async with ar.create(spec, snapshot=second.id) as last:
        assert (await last.shell("cat state; ls")).stdout == "first\nsecond\nstate\n"
    await second.delete()
    assert own.docker("images", "--all", "--format", "{{.Repository}}:{{.Tag}}").split() == [DEBIAN]


async def test_gvisors_own_overlay_is_refused_and_a_pool_sets_each_sandbox_up(main_engine, engine):
    async def setup(rt):
        await rt.write_text("state", rt.name)

    spec = ar.create(QUICK, oci_runtime="runsc").config
    async with ar.Pool(spec, size=1, setup=setup) as pool, pool.acquire() as rt:
        assert await rt.read_text("state") == rt.name
        with pytest.raises(ar.Unsupported, match="--overlay2=none"):
            await rt.snapshot()
        assert images_of(engine, rt) == []


async def test_gvisor_without_its_overlay_keeps_all_but_its_own_tmp(main_engine):
    user = {"user": "nobody", "cap_drop": "ALL", "workdir": "/var/tmp/work"}
    async with ar.create(QUICK, oci_runtime="runsc-no-overlay", **user) as rt:
        await rt.write_text("state", "kept")
        snapshot = await rt.snapshot()
        try:
            async with ar.create(rt.config, snapshot=snapshot.id) as copy:
                assert (await copy.shell("ls -A; cat state")).stdout == "state\nkept"
        finally:
            await snapshot.delete()
        await rt.write_text("/tmp/file", "")
        with pytest.raises(ar.Unsupported, match="changed /tmp, which is a tmpfs"):
            await rt.snapshot()


@pytest.mark.parametrize(
    "options",
    [
        {"tmpfs": "/a b"},
        {"container_overlay": {"HostConfig": {"Mounts": [{"Type": "tmpfs", "Target": "/a b"}]}}},
        {"container_overlay": {"Volumes": {"/a b": {}}}},
    ],
    ids=["tmpfs", "overlaid_tmpfs", "overlaid_volume"],
)
async def test_files_in_a_tmpfs_or_a_volume_are_not_lost_in_silence(options, tmp_path):
    async with ar.create(QUICK, mounts=f"{tmp_path}:/host:rw", **options) as rt:
        await rt.shell("echo > /host/file; echo > /dev/shm/file", check=True)
        await (await rt.snapshot()).delete()
        await rt.run(["mkdir", "/a b/folder"], check=True)
        with pytest.raises(ar.Unsupported, match="changed /a b, which is a tmpfs or a volume"):
            await rt.snapshot()


@pytest.mark.parametrize("folder", ["/private", "/dev/x"])
async def test_nor_are_those_that_root_cannot_read_or_that_are_below_dev(folder):
    tmpfs = [f"{folder}:mode=700,uid=1000", "/dev/shm"]
    async with ar.create(QUICK, tmpfs=tmpfs, user="1000", cap_drop="DAC_OVERRIDE") as rt:
        await rt.write_text("/dev/shm/file", "")
        await (await rt.snapshot()).delete()
        await rt.write_text(f"{folder}/a/file", "")
        with pytest.raises(ar.Unsupported, match=f"changed {folder}, which is a tmpfs"):
            await rt.snapshot()


async def test_a_folder_that_no_command_can_enter_is_no_obstacle():
    async with ar.create(QUICK, tmpfs="/private:mode=700,uid=1000", cap_drop="ALL") as rt:
        assert "Permission denied" in (await rt.shell("ls /private")).stderr
        await (await rt.snapshot()).delete()


async def test_files_in_a_folder_that_a_command_then_locked_are_not_lost():
    dropped = ["SETUID", "SETGID", "DAC_OVERRIDE"]
    async with ar.create(QUICK, tmpfs="/data", cap_drop=dropped) as rt:
        await rt.shell("echo x > /data/f; chmod 700 /data; chown 1000 /data", check=True)
        with pytest.raises(ar.Unsupported, match="changed /data"):
            await rt.snapshot()


async def test_a_tmpfs_that_holds_only_the_empty_workdir_is_no_obstacle():
    async with ar.create(QUICK, tmpfs="/tmp", workdir="/tmp/deep/work") as rt:
        await rt.shell("echo > /tmp/passing; echo > passing; rm /tmp/passing passing", check=True)
        await (await rt.snapshot()).delete()


async def test_it_gains_no_workdir_variable_or_label_from_the_create_request(engine):
    overlay = {"Env": ["KEY=s3cret"], "Labels": {"label": "s3cret"}}
    async with ar.create(QUICK, container_overlay=overlay, read_only=True, workdir="/made") as rt:
        snapshot = await rt.snapshot()
    try:
        config = engine.api.inspect_image(snapshot.id)["Config"]
        assert ("s3cret" in json.dumps(config), config["WorkingDir"]) == (False, "/")
        async with ar.create(QUICK, snapshot=snapshot.id) as copy:
            assert (await copy.shell("pwd; echo ${KEY-unset}")).stdout == "/app\nunset\n"
    finally:
        await snapshot.delete()


async def test_a_copy_keeps_a_tightened_policy_in_the_documented_form():
    async with ar.create(QUICK, network="open") as rt:
        await rt.set_network("none")
        snapshot = await rt.snapshot()
    try:
        async with ar.create(rt.config, snapshot=snapshot.id, network=rt.network_policy) as copy:
            assert copy.network_policy == "none"
            assert "eth0" not in await copy.read_text("/proc/net/dev")
    finally:
        await snapshot.delete()


def runtime(*args):
    command = [sys.executable, "-m", "anyruntime", *args]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.alone  # gc
async def test_a_kept_one_outlives_its_harness_and_gc_until_it_is_removed(harness):
    program = harness(f"""
        with ar.sync.create({source_of(QUICK)}) as rt:
            print(rt.snapshot().id, rt.snapshot(keep=False).id)
            input()
    """)
    kept, passing = (await program.line()).split()

    def listed():
        return {found.id for found in ar.sync.list_snapshots(QUICK)} & {kept, passing}

    assert listed() == {kept, passing}
    await program.kill()
    await until(lambda: listed() == {kept})
    await ar.gc(QUICK)
    shown = json.loads(runtime("snapshots", "ls", "--json").stdout)["snapshots"]
    assert ("docker", kept) in [(found["type"], found["id"]) for found in shown]
    removal = runtime("snapshots", "rm", "docker", DEBIAN, kept)
    assert (removal.returncode, removal.stdout) == (1, f"Removed {kept}.\n")
    assert f"no snapshot '{DEBIAN}'" in removal.stderr
    assert listed() == set()


async def test_what_is_no_snapshot_is_refused_and_never_pulled():
    with pytest.raises(ar.StartFailed, match="has no snapshot"):
        await ar.create("docker", snapshot=DEBIAN).start()
    with pytest.raises(ar.Unsupported, match="`compose` takes it away"):
        ar.create("docker", snapshot="some-id", compose="compose.yaml")
    assert "snapshots" not in ar.create("docker", compose="compose.yaml").capabilities


async def test_a_volume_or_a_tmpfs_below_a_mount_is_not_lost_either(derive, tmp_path):
    for name in ("volume", "tmpfs"):
        (tmp_path / name).mkdir()
    options = {"mounts": f"{tmp_path}:/project:rw", "tmpfs": "/project/tmpfs", "network": "none"}
    async with ar.create(QUICK, image=derive("VOLUME /project/volume"), **options) as rt:
        for name in ("volume", "tmpfs"):
            await rt.write_text(f"/project/{name}/f", "")
            with pytest.raises(ar.Unsupported, match=f"has changed /project/{name}"):
                await rt.snapshot()
