"""Snapshots as checkpoints. None is left to be paid for, and none of anyone else's is touched."""

import asyncio
from contextlib import closing

import pytest
from prime_sandboxes import APIClient, CreateSandboxRequest, SandboxClient

import anyruntime as ar
from anyruntime._core.watchdog import watchdog

from ..support.specs import BARE_PRIME
from ..support.waiting import allowing_for_load, until


@pytest.fixture
def sdk(cloud):
    client = SandboxClient(APIClient())
    with closing(client.client.client):
        yield client


@pytest.fixture(autouse=True)
def nothing_stays_watched():
    before = set(watchdog._orders)
    yield
    assert set(watchdog._orders) <= before


def stored(cloud):
    return [checkpoint["id"] for checkpoint in cloud.checkpoints()]


async def listed(**options):
    return [snapshot.id for snapshot in await ar.list_snapshots("prime", **options)]


async def test_a_copy_has_the_files_and_the_image_but_nothing_of_calls_in_flight(prime):
    search = "find /var /tmp -type f | xargs grep -ls 'hush-[0-9]'"
    settings = 'echo "$PATH $PWD $(id -u) $TOKEN"'
    async with ar.create(BARE_PRIME) as source:
        expected = (await source.shell(settings)).stdout
        await source.write_text("/var/lib/anyruntime-mine/note", "mine")
        await source.start_job(["sh", "-c", "echo $TOKEN; sleep 600"], env={"TOKEN": "hush-1"})
        assert (await source.shell(search)).stdout == ""
        for name in ("helper", "killed/x", "0/call"):  # The first release left such a folder.
            await source.write_text(f"/var/lib/anyruntime-0123456789ab/{name}", "hush-2")
        snapshot = await source.snapshot()
        async with ar.create(source.config, snapshot=snapshot.id) as copy:
            assert (await copy.shell(search)).stdout == ""
            assert await copy.read_text("/var/lib/anyruntime-mine/note") == "mine"
            assert (await copy.shell(settings)).stdout == expected
            assert (await copy.run(["id", "-un"], user="nobody")).stdout == "nobody\n"
            await snapshot.delete()
        assert (await source.shell(search)).ok


async def test_a_file_may_shrink_while_it_is_taken(prime):
    shrink = "n=20000000; while truncate -s $((n -= 1)) /a; do :; done"
    async with ar.create(BARE_PRIME) as source:
        await source.start_job(["sh", "-c", shrink])
        await source.shell("until [ -e /a ]; do sleep 0.05; done; echo kept > /z", timeout=30)
        snapshot = await source.snapshot()
        async with ar.create(source.config, snapshot=snapshot.id) as copy:
            assert await copy.read_text("/z") == "kept\n"
        await snapshot.delete()


async def test_a_restore_leaves_the_disk_to_the_snapshot(cloud):
    async with ar.create("prime", image="mine", arch="arm64", disk_gb=8, cpus=2) as rt:
        snapshot = await rt.snapshot()
    async with ar.create(rt.config, snapshot=snapshot.id):
        request = cloud.sandboxes()[0]["request"]
        assert (request["checkpoint_id"], request["cpu_cores"]) == (snapshot.id, 2)
    with pytest.raises(ar.StartFailed, match="smaller than disk_gb=20"):
        await ar.create(rt.config, snapshot=snapshot.id, disk_gb=20).start()
    await snapshot.delete()


@pytest.mark.parametrize("missing", ["abc123", "python:3.12", "../x", "x" * 65])
async def test_a_missing_snapshot_fails_the_start(cloud, missing):
    with pytest.raises(ar.StartFailed, match="has no snapshot"):
        await ar.create("prime", snapshot=missing).start()


def test_a_compose_project_has_no_snapshots(tmp_path):
    (tmp_path / "compose.yaml").write_text("services: {main: {image: x}}")
    assert "snapshots" not in ar.create("prime", compose=tmp_path / "compose.yaml").capabilities


async def test_the_newest_counts_as_deleted_at_once_and_goes_when_prime_lets_it(cloud):
    cloud.configure(release_seconds=0.1)
    async with ar.create("prime") as rt:
        first = await rt.snapshot()
        await first.delete()
        await first.delete()
        assert (stored(cloud), await listed()) == ([first.id], [])
        with pytest.raises(ar.StartFailed, match="has no snapshot"):
            await ar.create("prime", snapshot=first.id).start()
        second = await rt.snapshot()
        await second.delete()
        assert stored(cloud) == [second.id]
    assert stored(cloud) == []


async def test_one_that_a_copy_holds_is_refused_and_can_be_deleted_later(cloud):
    cloud.configure(copies_hold_checkpoint=True)
    async with ar.create("prime") as rt:
        await rt.snapshot()
    (snapshot,) = await ar.list_snapshots("prime", response_timeout=allowing_for_load(1))
    async with ar.create("prime", snapshot=snapshot.id):
        with pytest.raises(ar.SandboxError, match=r"in use.*Stop its sandboxes"):
            await snapshot.delete()
    await snapshot.delete()


async def test_one_is_deleted_with_the_key_that_took_it(cloud, monkeypatch):
    async with ar.create("prime") as rt:
        snapshot = await rt.snapshot()
    with monkeypatch.context() as patch:
        patch.setenv("PRIME_API_KEY", "another")
        await snapshot.delete()
    assert stored(cloud) == []


async def test_only_ours_are_listed_and_deleted_however_old(cloud, sdk):
    cloud.configure(max_per_page=1)
    foreign = sdk.create(CreateSandboxRequest(name="theirs", docker_image="x"))
    theirs = sdk.checkpoint(foreign.id).id
    sdk.delete(foreign.id)
    async with ar.create("prime") as rt:
        ours = await asyncio.gather(rt.snapshot(), rt.snapshot())
        for bad in ("", ".", "x/..", "?"):
            with pytest.raises(ar.ConfigError, match="not the id of a snapshot"):
                await rt._remove_snapshot(bad)
    for source in (rt.name, rt.id):
        found = await ar.list_snapshots("prime")
        assert [(s.id, s.source, s.created) for s in found] == [
            (s.id, source, s.created) for s in ours
        ]
        with pytest.raises(ar.ConfigError, match="not the id of a snapshot"):
            await rt._remove_snapshot(theirs)
        cloud.advance(8 * 86400)  # Prime archives the records of the sandboxes.
    assert await listed(team_id="another") == []
    for _ in range(2):
        await asyncio.gather(*(snapshot.delete() for snapshot in found))
    assert stored(cloud) == [theirs]
    sdk.delete_checkpoint(theirs)


async def test_only_an_unkept_snapshot_expires(cloud):
    async with ar.create("prime") as rt:
        kept, unkept = await rt.snapshot(), await rt.snapshot(keep=False)
    cloud.advance(29 * 86400)
    assert await listed() == [kept.id, unkept.id]
    cloud.advance(2 * 86400)
    assert await listed() == [kept.id]
    await asyncio.gather(kept.delete(), unkept.delete())


async def test_the_twin_that_a_cut_reply_makes_is_removed(cloud, sdk):
    async with ar.create("prime") as rt:
        by_hand = sdk.checkpoint(rt.id).id
        cloud.inject("checkpoint", "cut")
        snapshot = await rt.snapshot()
        assert len(cloud.requests("checkpoint")) == 3
        assert stored(cloud) == [by_hand, snapshot.id]
        await snapshot.delete()
    sdk.delete_checkpoint(by_hand)


async def test_a_refusal_gives_its_reason_and_spares_what_is_taken_by_hand_later(cloud, sdk):
    async with ar.create("prime") as rt:
        cloud.inject("checkpoint", 409)
        with pytest.raises(ar.SandboxError, match="Injected fault"):
            await rt.snapshot()
        by_hand = sdk.checkpoint(rt.id).id
    assert stored(cloud) == [by_hand]
    sdk.delete_checkpoint(by_hand)


async def test_a_request_that_fails_is_not_repeated_and_a_late_one_is_removed(cloud):
    async with ar.create("prime", response_timeout=allowing_for_load(1)) as rt:
        for fault in (500, "late"):
            cloud.inject("checkpoint", fault)
            with pytest.raises(ar.BackendUnavailable, match="could not take a snapshot"):
                await rt.snapshot()
        cloud.release()
        assert (len(cloud.requests("checkpoint")), len(stored(cloud))) == (2, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"checkpoint_error": "over quota"}, "over quota"), ({"checkpoint_seconds": 99}, "build_ti")],
)
async def test_one_that_is_not_stored_is_an_error_and_the_sandbox_runs_on(cloud, settings, message):
    async with ar.create("prime", build_timeout=0.3) as rt:
        cloud.configure(**settings)
        with pytest.raises(ar.SandboxError, match=message):
            await rt.snapshot()
        assert (await rt.run(["true"])).ok
        assert await listed() == []


@pytest.mark.parametrize("ending", ["cancel", "stop", "lose"])
async def test_an_interrupted_snapshot_is_removed(cloud, ending):
    cloud.configure(checkpoint_seconds=99)
    async with ar.create("prime") as rt:
        taking = asyncio.create_task(rt.snapshot())
        await until(cloud.checkpoints)
        if ending == "cancel":
            taking.cancel()
            cloud.advance(100)
        elif ending == "stop":
            await rt.stop()
        else:
            cloud.lose_node(rt.id)
        with pytest.raises(asyncio.CancelledError if ending == "cancel" else ar.SandboxGone):
            await taking
    assert stored(cloud) == []


async def test_taking_one_is_not_idle_time_here_or_on_the_platform(cloud):
    cloud.configure(checkpoint_seconds=170)
    async with ar.create("prime", idle_timeout=0.9) as rt:
        taking = asyncio.create_task(rt.snapshot())
        await until(cloud.checkpoints)
        for _ in range(4):  # The platform's idle timeout is a minute.
            calls = len(cloud.requests("start"))
            await until(lambda calls=calls: len(cloud.requests("start")) > calls)
            cloud.advance(45)
        snapshot = await taking
        assert await rt.alive()
        await snapshot.delete()


async def test_a_dead_harness_leaves_only_what_it_kept(cloud, harness):
    cloud.inject("checkpoint", "stall_after", skip=3)
    program = harness("""
        async def main():
            async with ar.create("prime") as rt, ar.create("prime") as other:
                await rt.snapshot(keep=False)
                print((await rt.snapshot()).id)
                print((await other.snapshot()).id)
                await rt.snapshot()
        asyncio.run(main())
    """)
    kept = [await program.line(), await program.line()]
    await until(lambda: len(stored(cloud)) == 4)
    held = (await ar.list_snapshots("prime"))[2]
    with pytest.raises(ar.SandboxError, match=f"in use.*Stop sandbox {held.source}"):
        await held.delete()
    await program.kill()
    await until(lambda: stored(cloud) == kept and not cloud.sandboxes())
    await ar.gc("prime")
    snapshots = await ar.list_snapshots("prime")
    assert [snapshot.id for snapshot in snapshots] == kept
    await asyncio.gather(*(snapshot.delete() for snapshot in snapshots))


async def test_an_unclaimed_one_goes_at_the_stop_with_no_look_at_its_sandbox(cloud):
    async with ar.create("prime") as rt:
        cloud.inject("checkpoint", "stall_after")
        taking = asyncio.create_task(rt.snapshot())
        await until(cloud.checkpoints)
        cloud.inject("get", 500, times=None)
        await rt.stop()
        await asyncio.gather(taking, return_exceptions=True)
    assert stored(cloud) == []


async def test_one_that_prime_holds_on_to_is_not_asked_for_in_a_burst(cloud):
    cloud.configure(release_seconds=1)
    async with ar.create("prime") as rt:
        await (await rt.snapshot()).delete()
        before = len(cloud.requests("delete_checkpoint"))
    assert stored(cloud) == []
    assert 0 < len(cloud.requests("delete_checkpoint")) - before <= 6
