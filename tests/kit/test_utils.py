"""The kit's tools for retries and tasks."""

import asyncio
import contextlib
import contextvars
import copy
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from anyruntime.backends.utils import (
    AtLoopEnd,
    ProgramFailed,
    SharedClient,
    TaskSet,
    as_tasks,
    cancel_all,
    in_thread,
    on_failure,
    poll,
    retrying,
    run_program,
    unless_status,
)

from ..support.waiting import until


class Answer(Exception):
    def __init__(self, status):
        self.status = status


def playing(*outcomes):
    """Return a function that raises or returns each outcome in turn, and those that are left."""
    left = list(outcomes)

    async def attempt():
        if isinstance(outcome := left.pop(0), Exception):
            raise outcome
        return outcome

    return attempt, left


@pytest.mark.parametrize(
    "when", [OSError, (EOFError, OSError), lambda error: isinstance(error, OSError)]
)
async def test_only_the_chosen_errors_are_retried_and_the_last_is_raised(when):
    assert await retrying(when)(playing(OSError(), OSError(), "done")[0]) == "done"
    attempt, left = playing(OSError("first"), OSError("second"), "done")
    with pytest.raises(OSError, match="second"):
        await retrying(when, attempts=2).wraps(attempt)()
    assert left == ["done"]
    with pytest.raises(KeyError):
        await retrying(when)(playing(KeyError(), "done")[0])


async def test_pauses_grow_up_to_the_longest():
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    assert await poll(playing(0, 0, 0, 0, 7)[0], pause=1, growth=3, longest=10, sleep=sleep) == 7
    assert pauses == [1, 3, 9, 10]


async def test_with_no_pause_even_the_thousandth_try_comes_at_once():
    pauses = set()

    async def sleep(seconds):
        pauses.add(seconds)

    assert await poll(playing(*[0] * 1100, 7)[0], sleep=sleep) == 7
    assert pauses == {0}


@pytest.mark.parametrize("limit", [{"attempts": 1}, {"seconds": 0}])
async def test_a_poll_gives_none_at_its_limit_and_retries_no_error(limit):
    assert await poll(playing(False, True)[0], **limit) is None
    with pytest.raises(OSError):
        await poll(playing(OSError(), True)[0])


async def test_a_poll_awaits_what_a_lambda_returns():
    attempt, _ = playing(0, 7)
    assert await poll(lambda: attempt()) == 7


async def test_a_client_that_is_dropped_unreleased_is_not_kept():
    class Client(SharedClient):
        async def _open(self): ...
        async def _close(self): ...

    client = await Client.acquire("key")
    assert await Client.acquire("key") is client
    dropped = weakref.ref(client)
    del client
    gc.collect()
    assert dropped() is None


async def test_a_client_that_stops_sharing_is_replaced_and_still_closed():
    closed = []

    class Client(SharedClient):
        async def _open(self):
            assert self.key == "key"

        async def _close(self):
            closed.append(self)

    async with Client.using("key") as first:
        first._stop_sharing()
        async with Client.using("key") as second:
            assert second is not first
    assert closed == [second, first]


@pytest.mark.parametrize("quiet", [False, True])
async def test_a_task_set_holds_only_what_runs_and_may_keep_errors_quiet(quiet):
    loop, logged = asyncio.get_running_loop(), []
    usual = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: logged.append(type(context["exception"])))
    tasks = TaskSet(quiet=quiet)
    waiting = weakref.ref(tasks.start(asyncio.Event().wait()))
    await asyncio.wait([tasks.start(playing(KeyError())[0]())])
    gc.collect()
    loop.set_exception_handler(usual)
    assert (tasks, logged) == ({waiting()}, [] if quiet else [KeyError])
    await cancel_all(tasks)
    assert not tasks and copy.deepcopy(tasks) == tasks


async def test_only_the_named_status_is_an_answer():
    assert await unless_status(404, playing("found")[0]()) == "found"
    assert await unless_status(404, playing(Answer(404))[0]()) is None
    for error in (Answer(500), OSError()):
        with pytest.raises(type(error)):
            await unless_status(404, playing(error)[0]())


async def test_tasks_have_ended_when_their_block_has_failed():
    began = asyncio.Event()

    async def work():
        began.set()
        await asyncio.sleep(600)

    with pytest.raises(KeyError):
        async with as_tasks(work(), work()) as tasks:
            await began.wait()
            raise KeyError
    assert [task.cancelled() for task in tasks] == [True, True]


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
async def test_only_a_failed_block_is_cleaned_up(error):
    cleaned = []

    async def clean_up():
        await asyncio.sleep(0)
        cleaned.append("async")

    async with on_failure(clean_up):
        pass
    assert cleaned == []
    with pytest.raises(error):
        async with on_failure(lambda: cleaned.append("plain")), on_failure(clean_up):
            raise error
    assert cleaned == ["async", "plain"]


def test_a_loop_that_ends_its_generators_cleans_up_no_block():
    cleaned, gate = [], asyncio.Event()

    async def work():
        async with on_failure(lambda: cleaned.append("early")):
            await gate.wait()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(work())
        loop.run_until_complete(asyncio.sleep(0))
        loop.run_until_complete(loop.shutdown_asyncgens())
        gate.set()
        loop.run_until_complete(task)
    assert cleaned == []


def test_a_time_with_no_zone_is_in_utc():
    program = (
        "from anyruntime.backends import NAME_LABEL, SandboxInfo\n"
        "for at in '1970-01-02T00:00:00', '1970-01-02T01:00:00+01:00':\n"
        "    print(SandboxInfo.from_labels('a', {NAME_LABEL: 'b'}, at).created)"
    )
    shown = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"TZ": "EST5"}
    )
    assert shown.split() == [b"86400.0", b"86400.0"]


async def test_a_fork_waits_for_an_sdk_that_is_being_imported(harness, tmp_path):
    (tmp_path / "slow_sdk.py").write_text("import sys, time; sys.began = True; time.sleep(0.5)")
    source = """
        import warnings
        from anyruntime.backends.utils import import_sdk
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of a fork with threads.
        async def main():
            importing = asyncio.create_task(import_sdk("slow_sdk", name="It", advice="None"))
            while not hasattr(sys, "began"):
                await asyncio.sleep(0.01)
            if not (child := os.fork()):
                signal.alarm(20)
                import slow_sdk
                os._exit(0)
            await importing
            print(os.waitpid(child, 0)[1])
        asyncio.run(main())
    """
    program = harness(source, PYTHONPATH=str(tmp_path))
    assert await program.line() == "0"
    assert await program.wait() == 0


async def test_a_child_can_import_although_a_thread_that_it_lacks_held_the_lock(harness):
    """Python goes on with a fork whose hook was interrupted, here while it waited for the lock."""
    program = harness("""
        import threading, warnings
        from anyruntime._core import forks
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of a fork with threads.
        sys.unraisablehook = lambda _: None
        is_held, has_forked = threading.Event(), threading.Event()
        def hold():
            with forks._sections:
                is_held.set()
                while not has_forked.wait(0.2):
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        def interrupt(_, frame):
            if frame.f_code is forks._hold_sections.__code__:
                raise KeyboardInterrupt
        signal.signal(signal.SIGUSR1, interrupt)
        threading.Thread(target=hold).start()
        is_held.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            forks.import_between_forks("wave")
            os._exit(0)
        has_forked.set()
        forks.import_between_forks("wave")
        print(os.waitpid(child, 0)[1])
    """)
    assert await program.line() == "0"
    assert await program.wait() == 0


async def test_a_signal_during_a_fork_does_not_keep_the_import_lock_held(harness):
    """The module is loaded anew, so that its hook is the first to run after the signal."""
    program = harness("""
        import _thread, runpy, threading
        from anyruntime._core import forks
        sys.unraisablehook = lambda _: None
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_parent=_thread.interrupt_main)
        fresh = runpy.run_path(forks.__file__)
        try:
            if not os.fork():
                os._exit(0)
            os.wait()
        except KeyboardInterrupt:
            os.wait()
        taking = threading.Thread(target=lambda: print(fresh["_sections"].acquire(blocking=False)))
        taking.start()
        taking.join()
    """)
    assert await program.line() == "True"
    assert await program.wait() == 0


async def test_a_stuck_import_holds_up_neither_another_nor_a_fork_for_ever(harness, tmp_path):
    (tmp_path / "stuck_sdk.py").write_text("import sys; sys.began.set(); sys.may_end.wait()")
    source = """
        import threading, warnings
        from anyruntime.backends.utils import import_sdk
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of a fork with threads.
        signal.alarm(60)
        sys.began, sys.may_end = threading.Event(), threading.Event()
        load = lambda name: asyncio.run(import_sdk(name, name="It", advice="None"))
        (stuck := threading.Thread(target=load, args=["stuck_sdk"])).start()
        sys.began.wait()
        load("colorsys")
        if not (child := os.fork()):
            signal.alarm(20)
            load("wave")
            os._exit(0)
        sys.may_end.set()
        stuck.join()
        load("sched")
        print(os.waitpid(child, 0)[1])
    """
    program = harness(source, PYTHONPATH=str(tmp_path))
    assert await program.line() == "0"
    assert await program.wait() == 0


async def test_a_retry_frees_its_work_without_the_garbage_collector():
    class Work:
        async def attempt(self):
            return "done"

        def is_transient(self, error):
            return False

    work = Work()
    held = weakref.ref(work)
    gc.disable()
    try:
        assert await retrying(work.is_transient)(work.attempt) == "done"
        del work
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("start", ["Thread(target=late).start()", "pool.submit(late)"])
def test_work_for_a_thread_is_done_after_the_main_thread_has_returned(start):
    program = f"""if True:
        import asyncio, time
        from concurrent.futures import ThreadPoolExecutor
        from contextlib import suppress
        from threading import Thread
        from anyruntime.backends.utils import in_thread

        def late():
            with suppress(RuntimeError):  # Python has shut its pools.
                while pool.submit(int):
                    time.sleep(0.01)
            asyncio.run(in_thread(print, "done"))

        pool = ThreadPoolExecutor()
        {start}
    """
    assert subprocess.check_output([sys.executable, "-c", program]) == b"done\n"


def test_in_thread_needs_no_thread_of_the_loops_executor_and_leaves_none():
    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))

        def wait_for_the_loop():
            call = in_thread(threading.current_thread)
            return asyncio.run_coroutine_threadsafe(call, loop).result(30)

        return await asyncio.to_thread(wait_for_the_loop)

    thread = asyncio.run(main())
    thread.join(30)
    assert not thread.is_alive()


def test_an_error_of_in_thread_that_is_kept_keeps_no_thread():
    def fail():
        raise KeyError(threading.current_thread())

    with pytest.raises(KeyError) as kept:
        asyncio.run(in_thread(fail))
    (thread,) = kept.value.args
    thread.join(10)
    assert not thread.is_alive()


async def test_work_is_done_once_if_no_thread_can_be_started(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        await in_thread(calls.append, "first")
    await in_thread(calls.append, "second")  # Its thread finds the first call in the queue.
    assert calls == ["first", "second"]


@pytest.mark.parametrize(
    "script",
    [
        "exec 2> >(sleep 0.05; cat); echo why >&2; exit 3",
        "echo why >&2; sleep 600 & exit 3",
        "echo why >&2; set -m; while sleep 0.05; do printf ' '; done & exit 3",
    ],
)
async def test_a_program_that_fails_is_quoted_whatever_its_children_do_with_its_pipes(script):
    with pytest.raises(ProgramFailed, match=r"^why$") as failure:
        await run_program(["bash", "-c", script], os.environ)
    assert failure.value.exit_code == 3


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
async def test_a_loop_may_end_at_any_step_of_a_program(harness, capfd, loop):
    program = harness(f"""
        import {loop}
        from anyruntime.backends.utils import run_program
        from tests.support.leaks import descendants

        async def main(turns):
            running = asyncio.create_task(run_program(["sleep", "600"], os.environ, input="x"))
            for _ in range(turns):
                await asyncio.sleep(0)
            alive = len(descendants(os.getpid()))
            if turns % 2:  # The loop then ends during the kill.
                running.cancel()
            return alive

        signal.alarm(100)
        print(max({loop}.run(main(turns)) for turns in range(12)), len(descendants(os.getpid())))
    """)
    assert (await program.line(), await program.wait()) == ("1 0", 0)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("size", [0, 1, 65_536, 3_000_001])
@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
async def test_a_program_gets_its_input_while_its_output_is_read(harness, capfd, loop, size):
    program = harness(f"""
        import {loop}
        from anyruntime.backends.utils import run_program
        text = os.urandom({size}).hex()[:{size}]
        run = lambda *argv: {loop}.run(run_program(argv, os.environ, 100, text))
        print(run("tee", "/dev/stderr") == (text, text), run("head", "-c1") == (text[:1], ""))
    """)
    assert (await program.line(), await program.wait()) == ("True True", 0)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("script", ["sleep 600", "exec >&- 2>&-; sleep 600", "sleep 600 &"])
async def test_a_program_is_killed_at_its_timeout_whatever_holds_its_pipes(script):
    with pytest.raises(ProgramFailed, match=r"more than 0\.2 s"):
        await run_program(["sh", "-c", script], os.environ, timeout=0.2)


async def test_a_program_is_awaited_after_it_has_closed_its_pipes():
    with pytest.raises(ProgramFailed) as failure:
        await run_program(["sh", "-c", "exec >&- 2>&-; sleep 0.1; exit 3"], os.environ)
    assert failure.value.exit_code == 3


async def test_a_program_whose_exit_code_is_lost_does_not_pass_for_a_success(harness):
    program = harness("""
        from anyruntime.backends.utils import ProgramFailed, run_program
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            asyncio.run(run_program(["sh", "-c", "sleep 600 & exit 1"], os.environ))
        except ProgramFailed as error:
            print(error)
    """)
    assert "ignores SIGCHLD" in await program.line()


async def test_brief_work_does_not_queue_behind_other_work():
    may_end = threading.Event()
    others = [asyncio.create_task(in_thread(may_end.wait, 30)) for _ in range(40)]
    await asyncio.sleep(0)
    await in_thread(may_end.set, is_brief=True)
    assert all(await asyncio.gather(*others))


@pytest.mark.parametrize("has_begun", [False, True])
async def test_no_work_outlasts_an_error_from_a_signal_s_handler(monkeypatch, has_begun):
    steps, queued, began = [], [], threading.Event()

    def work():
        began.set()
        time.sleep(0.05)
        steps.append("work")

    def interrupted(_, call):
        queued.append(thread := threading.Thread(target=call))
        if has_begun:
            thread.start()
            began.wait(30)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ThreadPoolExecutor, "submit", interrupted)
        await in_thread(work)
    steps.append("clean-up")
    if not has_begun:
        queued[0].start()
    queued[0].join()
    assert steps == ["work"] * has_begun + ["clean-up"]


async def test_calls_of_in_thread_that_follow_one_another_share_threads():
    assert len({await in_thread(threading.current_thread) for _ in range(100)}) < 50


def test_a_loop_that_is_dropped_unclosed_takes_its_threads_along():
    loop = asyncio.new_event_loop()
    thread = loop.run_until_complete(in_thread(threading.current_thread))
    with pytest.warns(ResourceWarning, match="unclosed"):
        del loop
        for _ in range(3000):  # The thread holds the loop for a moment after it has answered.
            gc.collect()
            thread.join(0.01)
            if not thread.is_alive():
                break
    assert not thread.is_alive()


def test_in_thread_works_in_a_fork_that_goes_on_with_its_parents_loop():
    program = """if True:
        import asyncio, os, signal, time
        from anyruntime.backends.utils import in_thread
        loop = asyncio.new_event_loop()
        loop.run_until_complete(in_thread(int))
        time.sleep(0.1)
        if os.fork():
            os.wait()
        else:
            signal.alarm(30)
            loop.run_until_complete(in_thread(print, "done"))
    """
    assert subprocess.check_output([sys.executable, "-c", program]) == b"done\n"


def test_a_clean_up_sees_the_context_in_which_it_was_arranged():
    sample, seen = contextvars.ContextVar("sample"), []

    async def clean_up():
        seen.append(sample.get())

    async def main():
        for name in "ab":
            sample.set(name)
            AtLoopEnd(clean_up)

    asyncio.run(main())
    assert seen == ["a", "b"]


def test_a_loop_that_ends_awaits_every_clean_up_that_was_not_cancelled():
    done = []

    async def clean_up(name):
        await asyncio.sleep(0.01)
        done.append(name)

    async def fail():
        raise OSError("it failed")

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, c: done.append(c["exception"]))
        AtLoopEnd(fail)
        hooks = [AtLoopEnd(lambda name=name: clean_up(name)) for name in "abc"]
        hooks[1].cancel()
        assert len(asyncio.all_tasks()) == 2

    asyncio.run(main())
    assert [*map(str, done)] == ["a", "c", "it failed"]


@pytest.mark.parametrize("turns", range(5))
def test_a_clean_up_counts_however_soon_it_follows_the_last_one_that_was_cancelled(turns):
    done = []

    async def clean_up():
        done.append(True)

    async def main():
        AtLoopEnd(clean_up).cancel()
        for _ in range(turns):
            await asyncio.sleep(0)
        AtLoopEnd(clean_up)

    asyncio.run(main())
    assert done == [True]


async def test_no_task_stands_by_once_every_clean_up_is_cancelled():
    before = asyncio.all_tasks()
    hook = AtLoopEnd(lambda: asyncio.sleep(0))
    assert asyncio.all_tasks() > before
    hook.cancel()
    await until(lambda: asyncio.all_tasks() == before)
