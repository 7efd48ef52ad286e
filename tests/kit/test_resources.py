"""However its creation and its removal go, an OwnedResource is removed or stays watched."""

import asyncio
import pickle
import random
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import anyruntime as ar
from anyruntime._kit import background, resources

from ..support import leaks
from ..support.frameworks import ENVIRONMENTS
from ..support.waiting import until
from .files import File, Refused, RemoteFile

ROOT = str(Path(__file__).parents[2])
PYTHON312 = ENVIRONMENTS / "harbor/bin/python"  # It has our dependencies too.


@pytest.fixture(autouse=True)
def one_look(monkeypatch):
    monkeypatch.setattr(resources, "_LOOKS_WHEN_IN_DOUBT", 1)


@pytest.fixture(autouse=True)
def every_try_in_the_background(monkeypatch):
    """Their number must not depend on how busy the machine is."""
    monkeypatch.setattr(resources, "_RETRY_TIME_IN_BACKGROUND", 60)


async def made(path, *errors, **options):
    await (file := File(path, errors, **options)).create(file.touch)
    return file


async def fail(error):
    raise error


async def test_it_is_watched_from_before_its_create_until_its_removal(tmp_path):
    file = File(tmp_path / "f")

    async def request():
        assert leaks.is_watched(file.name)
        await file.touch()
        return "id"

    assert await file.create(request) == "id"
    assert (file.path.exists(), leaks.is_watched(file.name)) == (True, True)
    await file.remove()
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, False)


async def test_a_forked_child_does_not_remove_what_its_parent_owns(harness, tmp_path):
    program = harness(f"""
        import pathlib
        from tests.kit.files import File
        file = File(pathlib.Path({str(tmp_path / "f")!r}))
        asyncio.run(file.create(file.touch))
        if (child := os.fork()) == 0:
            asyncio.run(file.remove())
            os._exit(0)
        print(os.waitpid(child, 0)[1], file.path.exists())
        asyncio.run(file.remove())
        print(file.path.exists())
    """)
    assert [await program.line(), await program.line()] == ["0 True", "False"]
    assert await program.wait() == 0


async def test_a_copy_in_another_process_can_remove_it_as_the_watchdogs_does(harness, tmp_path):
    file = await made(tmp_path / "f")
    program = harness(f"import pickle; asyncio.run(pickle.loads({pickle.dumps(file)}).remove())")
    assert (await program.wait(), file.path.exists()) == (0, False)
    await file.remove()


@pytest.mark.parametrize("errors", [[], [ValueError("broken")]], ids=["removed", "failed"])
async def test_one_that_may_come_back_stays_owned_until_its_time(tmp_path, errors):
    file = await made(tmp_path / "f", *errors)
    file._may_come_back_until = float("inf")
    with suppress(ar.RemovalFailed):
        await file.remove()
    await (await made(tmp_path / "other")).remove()
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, True)
    file.path.touch()
    file._may_come_back_until = 0.0
    await file.remove()
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, False)


async def test_only_what_is_owned_is_removed(tmp_path):
    (kept := await made(tmp_path / "kept")).disown()
    (other := File(tmp_path / "other")).path.touch()
    for file in (kept, other):
        await file.remove()
        assert file.path.exists()
        assert [await file.delete(), await file.delete()] == [True, False]


async def test_a_removal_waits_for_a_create_whose_caller_was_cancelled(tmp_path):
    file, sent, may_land = File(tmp_path / "f"), asyncio.Event(), asyncio.Event()

    async def request():
        sent.set()
        await may_land.wait()
        await file.touch()

    creating = asyncio.create_task(file.create(request))
    await sent.wait()
    creating.cancel()
    removing = asyncio.create_task(file.remove())
    await asyncio.wait([creating])
    assert (creating.cancelled(), removing.done()) == (True, False)
    may_land.set()
    await removing
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, False)


async def test_a_refused_create_leaves_nothing_to_remove(tmp_path):
    file = File(tmp_path / "f", [KeyError("no delete should be sent")])
    with pytest.raises(Refused):
        await file.create(partial(fail, Refused()))
    assert not leaks.is_watched(file.name)
    await file.remove()
    assert file.errors


async def test_one_whose_create_failed_but_landed_is_found_by_name(tmp_path):
    file = File(tmp_path / "f")
    with pytest.raises(EOFError):
        await file.create(partial(file.touch, then=EOFError()))
    assert file.path.exists()
    await file.remove()
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, False)


async def test_a_refusal_does_not_end_the_doubt_of_an_earlier_try(tmp_path, caplog):
    file = File(tmp_path / "f")
    for error in (EOFError(), Refused()):
        with pytest.raises(type(error)):
            await file.create(partial(fail, error))
    await file.remove()
    assert leaks.is_watched(file.name) and f"whether file {file.name} was made" in caplog.text
    file.path.touch()  # The first request lands after all.
    await (await made(tmp_path / "later")).remove()
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, False)


async def test_only_a_transient_failure_is_retried(tmp_path):
    file = await made(tmp_path / "f", ConnectionError(), TimeoutError(), KeyError("stuck"))
    with pytest.raises(ar.RemovalFailed, match=f"removal of file {file.name} is not.*stuck"):
        await file.remove()
    assert (file.errors, file.path.exists(), leaks.is_watched(file.name)) == ([], True, True)
    await file.remove()
    assert not file.path.exists()


async def test_a_failed_removal_is_tried_again_after_another_at_its_location(tmp_path):
    stuck = await made(tmp_path / "stuck", ar.AuthError("rejected"))
    with pytest.raises(ar.AuthError):
        await stuck.remove()
    await (await made(tmp_path / "far", location="elsewhere")).remove()
    assert stuck.path.exists()
    await (await made(tmp_path / "near")).remove()
    assert (stuck.path.exists(), leaks.is_watched(stuck.name)) == (False, False)


async def test_nothing_is_created_that_the_watchdog_could_not_remove(tmp_path):
    file = File(tmp_path / "f")
    file.lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        await file.create(file.touch)
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, False)


@pytest.mark.parametrize("seed", range(40))
async def test_what_exists_is_always_watched(tmp_path, seed):
    chance, file = random.Random(seed), File(tmp_path / "f")
    requests = [file.touch, partial(file.touch, EOFError()), partial(fail, EOFError())]
    requests.append(partial(fail, Refused()))
    for _ in range(8):
        file.errors = chance.choice([[], [], [ConnectionError()]])
        if is_removal := chance.random() < 0.5:
            file.errors += chance.choice([[], [KeyError()]])
        task = asyncio.create_task(
            file.remove() if is_removal else file.create(chance.choice(requests))
        )
        for _ in range(chance.randrange(6)):
            await asyncio.sleep(0)
        task.cancel()
        with suppress(Exception, asyncio.CancelledError):
            await task
        await asyncio.sleep(0.001)  # A request goes on after a cancellation.
        assert leaks.is_watched(file.name) or not file.path.exists()
    file.errors = []
    await file.remove()
    assert not file.path.exists()
    file.disown()


async def test_the_watchdog_removes_what_a_killed_harness_owned(harness, tmp_path):
    """The class's folder joins the search path only once the watchdog is running."""
    program = harness(f"""
        from pathlib import Path
        from anyruntime._core.watchdog import watchdog
        watchdog.watch("unloadable", b"")
        sys.path.append({ROOT!r})
        from tests.kit.files import File
        folder = Path({str(tmp_path)!r})

        async def main():
            for name in ("owned", "kept", "with a space\\n"):
                file = File(folder / name, [KeyError()])
                await file.create(file.touch)
            File(folder / "kept").disown()
            await File(folder / "late").create(hang)

        async def hang():
            print("ready")
            await asyncio.sleep(600)

        asyncio.run(main())
    """)
    assert await program.line() == "ready"
    assert len([*tmp_path.iterdir()]) == 3
    await program.kill()
    await until(lambda: [*tmp_path.iterdir()] == [tmp_path / "kept"])
    (tmp_path / "late").touch()
    await until(lambda: not leaks.still_running(program.helpers))
    assert [*tmp_path.iterdir()] == [tmp_path / "kept"]


async def test_a_class_of_the_main_script_gets_a_warning(harness):
    program = harness("""
        import logging
        from anyruntime.backends import OwnedResource
        logging.basicConfig(stream=sys.stdout)

        class Mine(OwnedResource):
            async def _delete(self): ...

        (mine := Mine("it")).own()
        mine.disown()
    """)
    assert "The watchdog cannot import Mine" in await program.line()
    assert await program.wait() == 0


async def test_one_in_doubt_does_not_later_remove_another_of_its_name(tmp_path):
    first = File(tmp_path / "f")
    with pytest.raises(EOFError):
        await first.create(partial(fail, EOFError()))
    await first.remove()
    second = await made(first.path)
    await (await made(tmp_path / "other")).remove()
    assert second.path.exists()
    await second.remove()


async def test_one_that_hangs_holds_up_only_one_other_removal(tmp_path, monkeypatch):
    async def hang():
        tries.append(True)
        await asyncio.Event().wait()

    monkeypatch.setattr(resources, "_LATER_TRY_TIMEOUT", 0.01)
    stuck, tries = await made(tmp_path / "stuck", KeyError()), []
    with pytest.raises(ar.RemovalFailed):
        await stuck.remove()
    stuck._delete = hang
    for name in "ab":
        await (await made(tmp_path / name)).remove()
    assert (tries, leaks.is_watched(stuck.name)) == ([True], True)
    stuck.disown()


async def test_a_deleted_working_folder_on_the_search_path_does_no_harm(tmp_path, monkeypatch):
    (folder := tmp_path / "folder").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.path", ["", *sys.path])
    folder.rmdir()
    file = await made(tmp_path / "f")
    assert leaks.is_watched(file.name)
    await file.remove()


async def in_doubt(path, *errors, **options):
    with pytest.raises(EOFError):
        await (file := File(path, errors, **options)).create(partial(fail, EOFError()))
    return file


async def test_one_in_doubt_is_not_retried_for_its_whole_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_RETRY_TIME_IN_DOUBT", 0)
    file = await in_doubt(tmp_path / "f", ConnectionError(), ConnectionError())
    await file.remove()
    assert (len(file.errors), leaks.is_watched(file.name)) == (1, True)
    file.disown()


@pytest.mark.parametrize("landed", ["abc", "ac", "c"])
async def test_one_removal_tries_all_of_the_backlog(tmp_path, landed):
    files = [await in_doubt(tmp_path / name) for name in "abc"]
    for file in files:
        await file.remove()
    for name in landed:
        (tmp_path / name).touch()
    await (await made(tmp_path / "later")).remove()
    assert [*tmp_path.iterdir()] == []
    assert [leaks.is_watched(file.name) for file in files] == [n not in landed for n in "abc"]
    for file in files:
        file.disown()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(resources, "time", own := SimpleNamespace(now=0))
    own.monotonic = lambda: own.now
    return own


async def test_one_that_was_not_found_is_looked_for_again_only_after_a_while(tmp_path, clock):
    await (file := await in_doubt(tmp_path / "f")).remove()
    await (await made(tmp_path / "first")).remove()
    file.path.touch()
    for clock.now, is_left in ((1, True), (resources._LATER_TRY_INTERVAL, False)):
        await (await made(tmp_path / "later")).remove()
        assert file.path.exists() == is_left


async def test_a_long_backlog_holds_up_a_removal_only_for_a_while(tmp_path, clock):
    async def slow():
        clock.now += resources._LATER_TRY_TIMEOUT + 1
        return True

    files = [await in_doubt(tmp_path / name) for name in "ab"]
    for file in files:
        await file.remove()
        file._delete = slow
    await (await made(tmp_path / "later")).remove()
    assert [leaks.is_watched(file.name) for file in files] == [False, True]
    files[1].disown()


async def test_the_backlog_spares_a_resource_that_took_over_a_name_meanwhile(tmp_path):
    async def make_another():
        others.append(await made(second.path))
        return True

    first, second, others = await in_doubt(tmp_path / "a"), await in_doubt(tmp_path / "b"), []
    await first.remove()
    await second.remove()
    first._delete = make_another
    await (await made(tmp_path / "later")).remove()
    assert second.path.exists()
    await others[0].remove()


@pytest.mark.parametrize("errors", [[ConnectionError()] * 3, [KeyError()] * 2])
def test_an_event_loop_that_ends_waits_for_a_removal_in_the_background(tmp_path, errors, caplog):
    async def main():
        file = await made(tmp_path / "f", *errors)
        await file.remove_in_background()
        assert file.path.exists()
        return file

    file = asyncio.run(main())
    assert (file.path.exists(), leaks.is_watched(file.name), caplog.text) == (False, False, "")


@pytest.mark.parametrize("count", [1, 3])
def test_removals_that_share_a_client_are_finished_whenever_their_loop_ends(tmp_path, count):
    async def main(turns):
        files = [RemoteFile(tmp_path / str(n), [ConnectionError()] * 3) for n in range(count)]
        for file in files:
            await file.create(file.touch)
        for file in files:
            await file.remove_in_background()
        for _ in range(turns):
            await asyncio.sleep(0)
        return files

    for turns in range(40):
        files = asyncio.run(main(turns))
        assert [file.name for file in files if file.path.exists() or file.is_owned] == [], turns


async def test_a_removal_in_the_background_that_fails_is_logged_and_stays_owned(tmp_path, caplog):
    file = await made(tmp_path / "f", *[KeyError("stuck")] * 3)
    await file.remove_in_background()
    await until(lambda: "stuck" in caplog.text)
    assert (file.path.exists(), leaks.is_watched(file.name)) == (True, True)
    await file.remove()


@pytest.mark.parametrize("holder", ["task", "generator"])
def test_a_removal_that_begins_as_its_loop_ends_is_finished(tmp_path, holder):
    file, kept = File(tmp_path / "f", [ConnectionError()] * 3), []

    async def task():
        try:
            await asyncio.Event().wait()
        finally:
            await file.remove_in_background()

    async def generator():
        try:
            yield
        finally:
            await file.remove_in_background()

    async def main():
        kept.append(asyncio.create_task(task()) if holder == "task" else generator())
        if holder == "generator":
            await anext(kept[0])
        await file.create(file.touch)

    asyncio.run(main())
    assert (file.path.exists(), leaks.is_watched(file.name)) == (False, False)


async def test_a_caller_that_outruns_the_removals_is_held_back(tmp_path):
    bound = background._MOST_RUNNING
    files = [await made(tmp_path / str(n), *[ConnectionError()] * 3) for n in range(bound + 1)]
    for file in files[:bound]:
        await file.remove_in_background()
    assert File.names_in_background() == {file.name for file in files[:bound]}
    await files[bound].remove_in_background()
    assert not files[bound].path.exists()
    await File.finish_removals(tmp_path)
    assert ([*tmp_path.iterdir()], File.names_in_background()) == ([], set())


def test_the_removals_of_a_loop_that_stands_still_can_be_finished_from_another(tmp_path):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        file = runner.run(made(tmp_path / "f", ConnectionError(), ConnectionError()))
        runner.run(file.remove_in_background())
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as other:
            other.run(File.finish_removals("elsewhere"))
            assert file.path.exists()
            other.run(File.finish_removals(tmp_path))
            assert not file.path.exists()
        leaks.wait_for_removals()
        assert not leaks.is_watched(file.name)


async def test_a_program_on_the_blocking_loop_finishes_its_removals_as_it_exits(tmp_path, harness):
    program = harness(
        f"""
        from pathlib import Path
        from anyruntime._core.watchdog import watchdog
        from anyruntime.sync._wrapper import call
        from tests.kit.files import File
        file = File(Path({str(tmp_path)!r}, "f"), [ConnectionError()] * 8)
        call(file.create(file.touch))
        watchdog._dismiss()
        call(file.remove_in_background())
        print(file.path.exists())
        """
    )
    assert (await program.line(), await program.wait()) == ("True", 0)
    assert not (tmp_path / "f").exists()


async def test_a_loop_that_is_closed_under_a_removal_leaves_it_to_the_next(tmp_path, harness):
    program = harness(
        f"""
        from pathlib import Path
        from tests.kit.files import File
        for name in "abc":
            file, loop = File(Path({str(tmp_path)!r}, name)), asyncio.new_event_loop()
            file.errors = [ConnectionError()]
            loop.run_until_complete(file.create(file.touch))
            loop.run_until_complete(file.remove_in_background())
            loop.close()
            print([path.name for path in file.path.parent.iterdir()], File.names_in_background())
        """
    )
    lines = [await program.line() for _ in "abc"]
    assert lines == ["['a'] set()", "[] set()", "[] set()"]
    await program.wait()


@pytest.mark.skipif(not PYTHON312.exists(), reason="Eager tasks need Python 3.12.")
def test_with_eager_tasks_a_sandbox_is_stopped_once_and_leaves_no_task():
    program = """if True:
        import asyncio, anyruntime as ar

        class Counted(type(ar.create("subprocess"))):
            async def _stop(self):
                print("stop")
                await super()._stop()

        async def main():
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
            async with Counted(ar.create("subprocess").config):
                pass
            await asyncio.wait_for(no_other_task(), 20)

        async def no_other_task():
            while asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.sleep(0.01)

        asyncio.run(main())
    """
    done = subprocess.run([PYTHON312, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("stop\n", "")


@pytest.mark.skipif(not PYTHON312.exists(), reason="Eager tasks need Python 3.12.")
def test_a_removal_in_the_background_is_made_with_eager_tasks(tmp_path):
    program = f"""if True:
        import asyncio, pathlib
        from tests.kit.files import File

        async def main():
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
            file = File(pathlib.Path({str(tmp_path)!r}, "f"), [ConnectionError()])
            await file.create(file.touch)
            await file.remove_in_background()
            print(file.path.exists())
            await File.finish_removals(file.path.parent)
            print(file.path.exists())

        asyncio.run(main())
    """
    done = subprocess.run([PYTHON312, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["True", "False"], "")
