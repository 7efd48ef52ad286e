import asyncio
import json
import subprocess
import sys

import pytest

import anyruntime as ar

from ..support.specs import BARE_DOCKER, BUSYBOX, DEBIAN, source_of
from ..support.waiting import until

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
    async with ar.create(QUICK, docker_host=proxy.host, idle_timeout=1) as rt:
        taking = asyncio.create_task(rt.snapshot())
        await until(lambda: proxy.seen("POST /commit"))
        await asyncio.sleep(1.3)
        assert await rt.alive()
        taking.cancel()
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await taking
    assert images_of(engine, rt) == []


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
