"""`rt.fork(n)` starts all copies or none, and its snapshot goes however they end."""

import asyncio
import gc
import os
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

import anyruntime as ar
from anyruntime._core import shared_snapshots
from anyruntime.testing import CheckFailed
from anyruntime.testing._checks.flags import copies_from_a_fork_are_apart_and_leave_no_snapshot

from ..support import leaks
from ..support.backends import PlainConfig, PlainRuntime, register
from ..support.specs import DOCKER, on_every_backend, source_of
from ..support.waiting import cancel_after, growing_delays, until


class Saving(PlainRuntime):
    """A third party's backend on the released hooks. It keeps a snapshot that is in use."""

    capabilities = frozenset({ar.Capability.SNAPSHOTS})
    site = None

    async def _start(self):
        self.site.existing.add(self)
        self.site.started.append(self.name)
        saved = self.config.snapshot and self.site.folder / self.config.snapshot
        if saved and self.site.before_starts:
            await self.site.before_starts.pop(0)()
        if saved and not saved.exists():
            raise ar.StartFailed("There is no such snapshot.")
        await super()._start()
        if saved:
            self.restore(saved)

    def restore(self, saved):
        shutil.copytree(saved, self.workdir, dirs_exist_ok=True)

    async def _stop(self):
        await super()._stop()
        self.site.existing.discard(self)
        if self.site.stop_errors:
            raise self.site.stop_errors.pop()

    async def _snapshot(self, request):
        await asyncio.sleep(0.002)
        self.site.taken.append(name := os.urandom(4).hex())
        shutil.copytree(self.workdir, self.site.folder / name)
        return ar.Snapshot(self, id=name, created=0, source=self.name)

    async def _list_snapshots(self):
        return [ar.Snapshot(self, id=name, created=0, source="") for name in stored(self.site)]

    async def _remove_snapshot(self, snapshot_id):
        await asyncio.sleep(0.002)
        if self.site.delete_errors:
            raise self.site.delete_errors.pop()
        if any(rt.config.snapshot == snapshot_id for rt in self.site.existing):
            raise ar.SandboxError("It is in use.")
        shutil.rmtree(self.site.folder / snapshot_id, ignore_errors=True)


def stored(site):
    return os.listdir(site.folder)


@pytest.fixture
def site(monkeypatch, tmp_path):
    lists = ("started", "taken", "before_starts", "stop_errors", "delete_errors")
    site = SimpleNamespace(folder=tmp_path, existing=set(), **{name: [] for name in lists})
    monkeypatch.setattr(Saving, "site", site)
    monkeypatch.setattr(shared_snapshots, "_FIRST_PAUSE", 0.001)
    register(monkeypatch, Saving)
    yield site
    assert (site.existing, stored(site)) == (set(), [])


@pytest.fixture
async def rt(site):
    async with ar.create("plain", env={"A": "1"}) as rt:
        await rt.write_text("sub/f", "saved")
        yield rt


@asynccontextmanager
async def forked(rt, n, **options):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(copy) for copy in await rt.fork(n, **options)]


async def listed(spec):
    return {snapshot.id for snapshot in await ar.list_snapshots(spec)}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


# On the built-in backends.


@on_every_backend(needs={"snapshots"})
async def test_two_generations_have_the_files_config_and_policy(spec, caplog):
    async with ar.create(spec, env={"A": "1"}) as rt:
        await rt.write_text("f", "first")
        await rt.set_network("none")
        (child,) = await rt.fork(1, labels={"generation": "2"})
    async with child:
        await child.shell("echo ' second' >> f")
        (grandchild,) = await child.fork(1)
    async with grandchild:
        assert child.config.snapshot not in await listed(spec)
        assert (await grandchild.shell("cat f; echo $A")).stdout == "first second\n1\n"
        assert grandchild.network_policy == "none"
        assert grandchild.config.labels == {"generation": "2"}
        assert grandchild.config.snapshot in await listed(spec)
    assert grandchild.config.snapshot not in await listed(spec)
    assert not warnings_in(caplog)


@pytest.mark.docker
async def test_a_views_user_is_kept_and_no_untagged_image_stays(engine):
    async with ar.create(DOCKER) as rt, forked(rt.bind(user="nobody"), 1) as (child,):
        assert (await child.run(["id", "-un"])).stdout == "nobody\n"
        async with forked(child, 1, user="root") as (grandchild,):
            assert (await grandchild.run(["id", "-un"])).stdout == "root\n"
            images = {engine.images.get(each.config.snapshot).id for each in (child, grandchild)}
            await child.stop()
    assert not images & set(engine.api.images(all=True, quiet=True))


@on_every_backend(needs={"snapshots"})
@pytest.mark.slow("prime")
async def test_a_killed_harness_leaves_no_snapshot(spec, harness, request):
    program = harness(f"""
        rt = ar.sync.create({source_of(spec)}).start()
        copies = rt.fork(2)
        print(copies[0].config.snapshot)
        input()
    """)
    assert (snapshot := await program.line()) in await listed(spec)
    await program.kill()
    await until(lambda: not leaks.still_running(program.helpers))
    assert snapshot not in await listed(spec)
    if spec.type == "bubblewrap":
        assert not leaks.stored_sandboxes(program.pid)
    else:
        assert not leaks.containers_of(request.getfixturevalue("engine"), program.pid)


@on_every_backend(needs={"snapshots"})
@pytest.mark.slow("prime")
async def test_the_end_of_the_loop_deletes_it_while_the_harness_lives(spec, harness, capfd):
    program = harness(f"""
        async def main():
            async with ar.create({source_of(spec)}) as rt:
                return await rt.fork(2)
        copies = asyncio.run(main())
        print(copies[0].config.snapshot)
        input()
    """)
    assert await program.line() not in await listed(spec)
    assert capfd.readouterr().err == ""


@pytest.mark.docker
@pytest.mark.lengthy
async def test_a_child_process_that_exits_leaves_the_copies_alone(harness, capfd):
    program = harness(f"""
        import warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        async def main():
            async with ar.create({source_of(DOCKER)}) as rt, (await rt.fork(1))[0] as copy:
                if (child := os.fork()) == 0:
                    sys.exit(0)
                os.waitpid(child, 0)
                found = [snapshot.id for snapshot in await ar.list_snapshots(rt.config)]
                print(await copy.alive(), copy.config.snapshot in found)
        asyncio.run(main())
    """)
    assert (await program.line(), await program.wait()) == ("True True", 0)
    assert capfd.readouterr().err == ""


async def test_prime_keeps_the_checkpoint_only_until_the_source_stops(simulated_prime, caplog):
    simulated_prime.configure(copies_hold_checkpoint=True, release_seconds=0.1)
    async with ar.create("prime") as rt:
        async with forked(rt, 2) as copies:
            assert await listed("prime") == {copies[0].config.snapshot}
        assert (await listed("prime"), len(simulated_prime.checkpoints())) == (set(), 1)
    assert (simulated_prime.checkpoints(), warnings_in(caplog)) == ([], [])


# Refusals.


@pytest.mark.parametrize("n", [0, -1, 1025, True, 2.0, "2", None])
async def test_a_bad_count_is_refused_first(rt, site, n):
    with pytest.raises(ar.ConfigError, match="from 1 to 1024"):
        await rt.fork(n)
    assert not site.taken


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"snapshot": "other"}, ar.ConfigError, "cannot take `snapshot`"),
        ({"compose": "compose.yaml"}, ar.ConfigError, "cannot take `compose`"),
        ({"image": "other"}, ar.ConfigError, "cannot take `image`"),
        ({"type": "docker"}, ar.ConfigError, "cannot take `type`"),
        ({"lifetme": 1}, ar.ConfigError, "lifetime"),
        ({"lifetime": "soon"}, ar.ConfigError, "lifetime"),
        ({"cpus": 1}, ar.Unsupported, "resource_limits"),
        ({"user": "someone"}, ar.Unsupported, "user_switching"),
        ({"require": ["pty"]}, ar.Unsupported, "pty"),
        ({"require": ["ptty"]}, ar.ConfigError, "ptty"),
    ],
)
async def test_a_bad_option_is_refused_first(rt, site, options, error, message):
    with pytest.raises(error, match=message):
        await rt.fork(2, **options)
    assert not site.taken


async def test_what_is_refused_needs_no_engine(tmp_path):
    with pytest.raises(ar.ConfigError, match="cannot take `dockerfile`"):
        await ar.create(DOCKER).fork(1, dockerfile=tmp_path)
    with pytest.raises(ar.Unsupported, match="user_switching"):
        await ar.create(DOCKER, require=["user_switching"]).fork(1, cap_drop="ALL")
    with pytest.raises(ar.Unsupported, match="user_switching"):
        await ar.create(DOCKER).bind(user="nobody").fork(1, cap_drop="ALL")
    with pytest.raises(ar.Unsupported, match=r"fork\(\) needs the capability snapshots"):
        await ar.create("docker", compose=tmp_path).fork(1)
    with pytest.raises(ar.SandboxError, match="has not started"):
        await ar.create(DOCKER).fork(1)


async def test_a_stopped_source_is_gone(rt):
    await rt.stop()
    with pytest.raises(ar.SandboxGone):
        await rt.fork(1)


# Sources.


async def test_the_copies_of_a_view_have_its_defaults_and_can_be_stopped(rt, site):
    view = rt.bind(env={"B": "2"}, cwd="sub")
    async with forked(view, 1) as (copy,), forked(view, 1, env={"C": "3"}) as (other,):
        assert (await copy.shell("cat f; echo $A$B$C")).stdout == "saved12\n"
        assert (await other.shell("cat f; echo $A$B$C")).stdout == "saved3\n"
    assert site.existing == {rt}


async def test_copies_do_not_keep_a_dropped_source_alive(site):
    source = await ar.create("plain").start()
    (copy,) = await source.fork(1)
    async with copy:
        with pytest.warns(ResourceWarning, match=source.name):
            del source
            gc.collect()
        await until(lambda: site.existing == {copy})


async def test_a_class_that_is_not_registered_makes_its_own_copies(site):
    class Own(Saving):
        pass

    async with Own(PlainConfig(type="unknown")) as rt, forked(rt, 1, name="x") as (copy,):
        assert (type(copy), copy.config.type, copy.config.name) == (Own, "unknown", "x")


async def test_a_class_that_needs_more_than_a_config_is_refused(site):
    class Needy(Saving):
        def __init__(self, config, token):
            super().__init__(config)

    async with Needy(PlainConfig(), "token") as rt:
        with pytest.raises(ar.Unsupported, match="needs more than a config"):
            await rt.fork(1)
    assert not site.taken


def test_the_blocking_form_returns_blocking_runtimes(site):
    with ar.sync.create("plain") as rt:
        rt.write_text("f", "saved")
        first, second = rt.fork(2, env={"A": "1"})
    with first, second:
        assert (first.read_text("f"), second.shell("echo $A").stdout) == ("saved", "1\n")


def test_an_interrupt_just_as_it_succeeds_stops_the_copies(site, monkeypatch):
    def interrupted(work):
        monkeypatch.setattr(ar.sync._runtime, "call", call)
        call(work)
        raise KeyboardInterrupt

    with ar.sync.create("plain") as rt:
        call = ar.sync._runtime.call
        monkeypatch.setattr(ar.sync._runtime, "call", interrupted)
        with pytest.raises(KeyboardInterrupt):
            rt.fork(2)
        assert (len(site.started), len(site.existing), stored(site)) == (3, 1, [])


# All or none.


async def test_one_failed_start_undoes_the_rest_and_is_the_error(rt, site, monkeypatch):
    async def fail():
        await until(lambda: len(site.started) == 5)
        raise ar.StartFailed("first")

    async def fail_later():
        try:
            await asyncio.Event().wait()
        finally:
            raise ar.StartFailed("later")

    monkeypatch.setattr("anyruntime._core.copies._MOST_STARTING", 3)
    site.before_starts = [fail_later, lambda: asyncio.sleep(0), fail, fail_later]
    with pytest.raises(ar.StartFailed, match="first"):
        await rt.fork(9)
    assert (site.existing, stored(site), len(site.started)) == ({rt}, [], 5)


async def test_the_first_error_wins_even_if_its_clean_up_is_the_slowest(rt, site, monkeypatch):
    failed, stop = [], Saving._stop

    async def fail():
        await until(lambda: len(site.started) == 3)
        failed.append(site.started[1])
        raise ar.StartFailed("first")

    async def fail_later():
        await until(lambda: failed)
        raise ar.StartFailed("later")

    async def stop_last(self):
        await until(lambda: self.name not in failed or len(site.existing) == 2)
        await stop(self)

    monkeypatch.setattr(Saving, "_stop", stop_last)
    site.before_starts = [fail, fail_later]
    with pytest.raises(ar.StartFailed, match="first"):
        await rt.fork(2)


async def test_a_copy_that_ends_while_another_starts_fails_the_fork(rt, site):
    async def after_the_other():
        (other,) = await until(lambda: [r for r in site.existing - {rt} if r._lifecycle.running])
        other._process.kill()
        await until(lambda: other not in site.existing)

    site.before_starts = [after_the_other]
    with pytest.raises(ar.SandboxGone):
        await rt.fork(2)
    assert (site.existing, stored(site)) == ({rt}, [])


@pytest.mark.parametrize("repeatedly", [False, True])
async def test_a_cancellation_at_any_moment_leaves_nothing(rt, site, repeatedly, caplog):
    for delay in growing_delays(1.6):
        task = await cancel_after(delay, rt.fork(2), repeatedly)
        if not task.cancelled():
            break
        assert (site.existing, stored(site)) == ({rt}, [])
    await asyncio.gather(*(copy.stop() for copy in task.result()))
    assert len(site.taken) > 1 and not warnings_in(caplog)


# The snapshot's end.


@pytest.mark.parametrize("last", ["stop", "lifetime", "loss", "drop"])
async def test_it_goes_with_the_last_copy_however_that_ends(rt, site, last, recwarn):
    copies = await rt.fork(2)
    await rt.stop()
    await copies.pop(0).stop()
    assert stored(site) and await copies[0].read_text("sub/f") == "saved"
    if last == "stop":
        await copies[0].stop()
        assert not stored(site)
    elif last == "lifetime":
        copies[0]._channel.end("lifetime")  # As its timer does.
    elif last == "loss":
        copies[0]._process.kill()
    else:
        copies.clear()
        gc.collect()
    await until(lambda: not stored(site))
    assert any("was dropped" in str(each.message) for each in recwarn) == (last == "drop")
    await until(lambda: not shared_snapshots._shared)


@pytest.mark.parametrize("turns", [None, 0, 1, 3, 10])
def test_it_goes_when_the_loop_ends_even_during_a_stop(site, turns, caplog):
    async def main():
        async with ar.create("plain") as rt:
            copies = await rt.fork(2)
        stops = [] if turns is None else [asyncio.create_task(copy.stop()) for copy in copies]
        for _ in range(turns or 0):
            await asyncio.sleep(0)
        return copies, stops

    asyncio.run(main())
    assert (site.existing, stored(site), warnings_in(caplog)) == (set(), [], [])


async def test_it_stays_for_any_sandbox_that_starts_from_a_copys_config(rt, site, caplog):
    (copy,) = await rt.fork(1)
    async with ar.Pool(copy.config, size=1) as pool, pool.acquire() as pooled:
        await copy.stop()
        async with ar.create(copy.config) as another:
            assert await another.read_text("sub/f") == await pooled.read_text("sub/f") == "saved"
    assert (stored(site), warnings_in(caplog)) == ([], [])
    with pytest.raises(ar.StartFailed, match="no such snapshot"):
        await ar.create(copy.config).start()


async def test_a_copys_own_snapshot_outlasts_it(rt, site):
    async with forked(rt, 1) as (copy,):
        snapshot = await copy.snapshot()
    async with ar.create(snapshot=snapshot) as later:
        assert await later.read_text("sub/f") == "saved"
    assert stored(site) == [snapshot.id]
    await snapshot.delete()


async def test_a_brief_refusal_of_the_deletion_is_retried(rt, site, caplog):
    async with forked(rt, 1):
        site.delete_errors = [ar.SandboxError("It is in use.")] * 2
    assert (stored(site), warnings_in(caplog)) == ([], [])


def test_a_failed_deletion_is_logged_and_tried_again_when_the_loop_ends(site, caplog):
    async def main():
        async with ar.create("plain") as rt:
            (copy,) = await rt.fork(1)
        site.delete_errors = [OSError("broken")]
        await copy.stop()
        return stored(site)

    (left,) = asyncio.run(main())
    assert warnings_in(caplog) == [f"The snapshot {left} of a fork could not be deleted: broken"]
    assert not stored(site)


async def test_a_stop_that_fails_still_gives_up_the_snapshot(rt, site):
    (copy,) = await rt.fork(1)
    site.stop_errors = [ar.RemovalFailed("It is not confirmed.")]
    with pytest.raises(ar.RemovalFailed):
        await copy.stop()
    assert not stored(site)


# The conformance check.


class Leaking(Saving):
    async def _remove_snapshot(self, snapshot_id):
        pass


class Sharing(Saving):
    def restore(self, saved):
        self.workdir = str(saved)


@pytest.mark.parametrize(
    ("backend", "failure"), [(Leaking, "snapshot is left"), (Sharing, "after another wrote")]
)
async def test_the_check_catches_a_broken_backend(site, monkeypatch, backend, failure):
    await copies_from_a_fork_are_apart_and_leave_no_snapshot.run("plain")
    register(monkeypatch, backend)
    with pytest.raises(CheckFailed, match=failure):
        await copies_from_a_fork_are_apart_and_leave_no_snapshot.run("plain")
    for name in stored(site):
        shutil.rmtree(site.folder / name)
