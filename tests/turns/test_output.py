"""Cut output as a model reads it, the grace after a deadline, and callbacks that misbehave."""

import asyncio
import pickle
import random
import threading
import time

import pytest

import anyruntime as ar
from anyruntime._core import callbacks
from anyruntime._core.process import Capture
from anyruntime._core.requests import CommandRequest

from ..support.specs import on_channel_backends, on_every_backend

NUMBERS = "".join(f"{number}\n" for number in range(1, 200_001))
HUNG = "python3 -c 'import time; print(\"up\", flush=True); time.sleep(600)'"


@pytest.fixture
async def rt():
    async with ar.create("subprocess") as rt:
        yield rt


async def late_once_up(run, script, **options):
    """Return the timeout of a script that had printed "up", however slow the machine is."""
    for seconds in (0.3, 2, 20):
        with pytest.raises(ar.CommandTimeout) as late:
            await run(script, timeout=seconds, **options)
        if late.value.result.stdout.startswith("up"):
            return late.value.result
    pytest.fail("It never came up.")


async def test_a_cut_shows_no_line_that_was_never_printed(rt):
    result = await rt.run(["seq", "1000"], max_output=21)
    assert result.text() == "1\n2\n3\n4\n5\n[... 3872 bytes omitted ...]\n8\n999\n1000\n"
    assert pickle.loads(pickle.dumps(result)).text() == result.text()


@pytest.mark.parametrize("seed", range(5))
def test_the_text_accounts_for_every_byte(seed):
    draw = random.Random(seed)
    for _ in range(200):
        limit = draw.randrange(30)
        capture = Capture(CommandRequest(argv=("x",), cwd="/", env={}, user=None, max_output=limit))
        whole = "".join(draw.choices("aé✓😀", k=draw.randrange(1, 30))).encode()
        for at in range(0, len(whole), step := draw.randint(1, 9)):
            capture.sink("stderr")(whole[at : at + step])
        result = capture.result(0)
        count = result.stderr_omitted
        assert (count > 0, result.stdout_omitted) == (result.truncated, 0)
        head, _, rest = result.text().partition(f"[... {count} byte")
        head, tail = head.removesuffix("\n").encode(), rest.partition("\n")[2].encode()
        assert whole.startswith(head) and whole.endswith(tail)
        assert len(head) + count + len(tail) == len(whole)


def test_the_text_of_results_that_a_program_has_made():
    assert ar.Result(0).text() == ""
    assert ar.Result(0, b"out", b"err\xff").text() == "out\nerr\ufffd"
    assert (
        ar.Result(0, b"out", truncated=True)
        .text()
        .endswith("\n[... some output was omitted ...]\n")
    )


@on_every_backend()
async def test_a_hung_program_leaves_its_traceback(spec):
    async with ar.create(spec) as rt, await rt.session() as session:
        for run in (rt.shell, session.run):
            # It would take the whole grace if nothing noticed that the program has ended.
            result = await late_once_up(run, f"{HUNG}; echo went on", timeout_grace=600)
            assert "KeyboardInterrupt" in result.stderr and "went on" not in result.stdout


@on_channel_backends()
async def test_what_ignores_the_interrupt_is_killed(spec):
    deaf = "trap '' INT; setsid sh -c 'echo $$ >pid; echo up; exec sleep 600' & wait"
    async with ar.create(spec) as rt, await rt.session() as session:
        for run in (rt.shell, session.run):
            await late_once_up(run, f"({deaf}; sleep 600)", timeout_grace=0.1)
            await rt.shell(
                "while grep -qs '[RS] (' /proc/$(cat pid)/status; do :; done", timeout=30
            )


async def test_a_cancellation_does_not_wait_out_the_grace(rt):
    async with await rt.session() as session:
        for run in (rt.shell, session.run):
            interrupted = asyncio.Event()
            script = "sh -c 'trap \"echo int\" INT; while :; do sleep 0.01; done'"
            options = {"timeout": 1, "timeout_grace": 600}
            running = asyncio.create_task(
                run(script, **options, on_output=lambda *_, seen=interrupted: seen.set())
            )
            await interrupted.wait()
            running.cancel()
            await asyncio.wait([running])
            assert (await run("echo next")).stdout == "next\n"
        assert (await rt.usage()).processes == 1


async def test_a_grace_longer_than_the_response_timeout_is_no_silence():
    async with ar.create("subprocess", response_timeout=1) as rt:
        await late_once_up(rt.shell, "trap '' INT; echo up; sleep 600", timeout_grace=1.5)
        assert await rt.alive()


@pytest.mark.parametrize(
    "options",
    [{"timeout_grace": -1}, {"timeout_grace": "none"}, {"merge_stderr": 1}, {"on_output": 1}],
)
async def test_bad_options_run_nothing(rt, options):
    with pytest.raises(ar.ConfigError, match=next(iter(options))):
        await rt.shell(": >ran", timeout=5, **options)
    assert await rt.list_dir() == []


async def test_a_missing_programs_message_is_merged_too(rt):
    result = await rt.run(["no-such-program"], merge_stderr=True)
    assert (result.stdout, result.stderr) == ("no-such-program: not found\n", "")
    with pytest.raises(ar.CommandFailed, match="the cause"):
        await rt.shell("echo the cause >&2; false", merge_stderr=True, check=True)


@pytest.mark.parametrize(
    "error", [ValueError("secret"), asyncio.CancelledError("secret"), BaseException("secret")]
)
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_callback_that_raises_changes_nothing(rt, error, is_async, caplog):
    seen = []

    def plain(_, data):
        seen.append(data)
        raise error

    async def coroutine(*arguments):
        plain(*arguments)

    result = await rt.run(["seq", "200000"], on_output=coroutine if is_async else plain)
    assert result.stdout == b"".join(seen).decode() == NUMBERS
    (record,) = caplog.records
    assert type(error).__name__ in record.getMessage() and "secret" not in caplog.text


async def test_a_callback_whose_task_group_fails_is_called_again(rt, caplog):
    seen = []

    async def fail():
        await rt.write_text("gate", "")
        raise ValueError

    async def grouped(_, data):
        seen.append(data)
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            await rt.alive()

    await rt.shell("echo a; until [ -e gate ]; do sleep 0.01; done; echo b", on_output=grouped)
    assert (seen, "ExceptionGroup" in caplog.text) == ([b"a\n", b"b\n"], True)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, StopIteration])
def test_no_callback_ends_the_loop_of_the_blocking_api(error, caplog):
    def plain(*_):
        raise error

    async def coroutine(*_):
        plain()

    with ar.sync.create("subprocess") as rt:
        for callback in (plain, coroutine):
            assert rt.shell("echo a", on_output=callback).stdout == "a\n"
    assert len(caplog.records) == 2


async def test_a_slow_callback_gets_all_and_holds_nothing_up(rt):
    seen = []

    async def slow(_, data):
        await rt.shell("until [ -e done ]; do sleep 0.01; done")
        seen.append(data)

    result = await rt.shell("seq 200000; : >done", on_output=slow, max_output=10)
    assert (result.ok, b"".join(seen).decode(), len(seen) <= 3) == (True, NUMBERS, True)


async def test_a_callback_that_never_returns_is_cancelled(rt, monkeypatch, caplog):
    monkeypatch.setattr(callbacks, "PATIENCE", 0.05)
    monkeypatch.setattr(callbacks, "MAX_BACKLOG", 1000)
    ended = asyncio.Event()

    async def stuck(*_):
        try:
            await asyncio.Future()
        finally:
            ended.set()

    assert (await rt.run(["seq", "200000"], on_output=stuck)).stdout == NUMBERS
    await ended.wait()
    assert "misses some" in caplog.text and "was cancelled" in caplog.text


async def test_a_busy_callback_gets_the_output_of_a_sandbox_that_has_gone():
    seen = []

    async def busy(_, data):
        if not seen:
            await rt.shell(": >gate; until [ -e said ]; do sleep 0.01; done")
            await rt.stop()
        seen.append(data)

    script = "echo a; until [ -e gate ]; do sleep 0.01; done; echo b; : >said; sleep 600"
    async with ar.create("subprocess") as rt:
        with pytest.raises(ar.SandboxGone):
            await rt.shell(script, on_output=busy)
    assert seen == [b"a\n", b"b\n"]


async def test_a_callback_that_blocks_the_loop_makes_no_command_late(rt):
    result = await rt.shell(
        "echo a; sleep 0.1; echo b", timeout=1, on_output=lambda *_: time.sleep(1.2)
    )
    assert result.stdout == "a\nb\n"


def test_a_blocking_callback_may_make_calls_and_holds_up_no_other_thread():
    seen = []
    with ar.sync.create("subprocess") as rt, rt.session() as session:

        def on_output(stream, data):
            seen.append((stream, data, threading.current_thread().name))
            rt.write_text("gate", "")

        for run in (rt.shell, session.run):
            run("echo up >&2; until rm gate 2>&-; do sleep 0.01; done", on_output=on_output)
    assert seen == [("stderr", b"up\n", "anyruntime-callback")] * 2
