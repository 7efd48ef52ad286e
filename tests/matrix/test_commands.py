"""What the checks leave out, because it needs a full image or takes too long for a probe."""

import asyncio
import sys
import time

import pytest

import anyruntime as ar

from ..support.specs import on_every_backend, source_of
from ..support.waiting import (
    allowing_for_load,
    cancel_after,
    growing_delays,
    have_ended,
    impatient,
    started,
    timed_out_after_output,
    until,
)

pytestmark = on_every_backend()


@pytest.fixture
async def rt(spec):
    async with ar.create(spec) as rt:
        yield rt


@pytest.fixture
def patience():
    return allowing_for_load(1)


@pytest.fixture
async def impatient_rt(spec, patience):
    async with ar.create(spec) as rt, impatient(rt, patience):
        yield rt


@pytest.mark.slow("prime")
@pytest.mark.lengthy
async def test_only_the_callers_deadline_counts(impatient_rt, patience):
    rt = impatient_rt
    assert (await rt.shell(f"sleep {2 * patience}; echo done")).stdout == "done\n"
    await asyncio.sleep(1.5 * patience)
    assert await rt.alive()


@pytest.mark.slow("prime")
@pytest.mark.lengthy
async def test_a_stalled_event_loop_is_not_blamed_on_the_sandbox(impatient_rt, patience):
    rt = impatient_rt
    running = asyncio.create_task(rt.shell("sleep 0.3; echo done", timeout=0.5 + patience))
    await asyncio.sleep(0.1)
    time.sleep(1 + 2 * patience)
    assert (await running).stdout == "done\n"


@pytest.mark.slow("prime")
async def test_the_harnesss_stdin_is_never_read(spec, harness):
    program = harness(f"""
        with ar.sync.create({source_of(spec)}) as rt:
            print(repr(rt.run(["cat"]).stdout))
        print(input())
    """)
    program.process.stdin.write("for the harness\n")
    program.process.stdin.flush()
    assert [await program.line(), await program.line()] == ["''", "for the harness"]
    assert await program.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the tag is in the environment")
@pytest.mark.slow("prime")
async def test_a_daemon_that_clears_its_environment_is_killed(rt):
    task = await started(rt, "(env -i setsid sh -c 'echo $$ > pid; exec sleep 600' &); sleep 600")
    await rt.shell("until [ -s pid ]; do sleep 0.02; done")
    pid = (await rt.read_text("pid")).strip()
    assert not await have_ended(rt, pid)
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: have_ended(rt, pid))


async def test_a_stopped_command_still_times_out(rt):
    script = "echo begun; kill -STOP $$"
    error = await timed_out_after_output(lambda seconds: rt.shell(script, timeout=seconds))
    assert (error.result.stdout, error.result.exit_code) == ("begun\n", 137)
    assert isinstance(error, TimeoutError)


@pytest.mark.slow("prime")
async def test_cancelling_at_any_moment_leaves_no_command(rt):
    argv = ["sh", "-c", "echo $$ >> pids; exec sleep 600"]
    for call in (rt.spawn, rt.start_job, rt.run):
        await rt.write_text("pids", "")
        for delay in growing_delays(1.3 if rt.billed else 1.1):
            for _ in range(1 if rt.billed else 5):
                task = await cancel_after(delay, call(argv))
                if not task.cancelled():
                    await task.result().kill()
            if pids := (await rt.read_text("pids")).split():
                break
        await until(lambda: have_ended(rt, *pids))


@pytest.mark.slow("prime")
async def test_120_live_processes_leave_room_for_a_command_and_a_kill(rt):
    processes = await asyncio.gather(*(rt.spawn(["cat"]) for _ in range(120)))
    assert (await rt.shell("echo hi")).stdout == "hi\n"
    await processes[0].kill()
    assert [process.returncode for process in processes] == [137] + [None] * 119
    await processes[-1].write("still here")
    assert await anext(processes[-1].stdout) == b"still here"


@pytest.mark.slow("prime", "subprocess")
async def test_the_guest_leaks_no_descriptors(rt):
    """Four a command would run past the guest's limit."""
    for _ in range(1500 if isinstance(rt, ar.ChannelRuntime) else 3):
        assert (await rt.run(["true"], input="x")).ok
    listing = await rt.shell("ls /dev/fd/")
    assert len(listing.stdout.split()) <= 5


async def test_commands_begin_with_default_signals(rt):
    result = await rt.shell("yes | head -1; kill -INT $$")
    assert (result.stdout, result.stderr, result.exit_code) == ("y\n", "", 130)


async def test_stdin_can_be_opened_by_name_after_its_end(rt):
    for data in ("input", None):
        result = await rt.shell("sleep 0.2; cat /dev/stdin", input=data, timeout=30)
        assert result.stdout == (data or "")


@pytest.mark.slow("prime")
async def test_a_script_may_begin_with_a_dash_or_be_empty(rt):
    assert (await rt.shell("-x 2>/dev/null; echo ran")).stdout == "ran\n"
    assert (await rt.shell("")).ok
    assert (await rt.shell("echo ${BASH_VERSION+bash}", shell="bash")).stdout == "bash\n"


@pytest.mark.slow("prime")
async def test_names_that_are_not_utf8_survive(rt):
    if sys.platform == "darwin":
        pytest.skip("its file system refuses such names")
    await rt.write_text("a\udcff", "text")
    assert (await rt.run(["ls"])).stdout_bytes == b"a\xff\n"


async def test_no_error_quotes_a_variable(rt):
    env = {"TOKEN": "s3cret"}
    attempts = [
        rt.shell("echo $TOKEN; echo $TOKEN >&2; exit 1", env=env, check=True),
        rt.shell("echo $TOKEN; sleep 9", env=env, timeout=0.2),
        rt.run(["true"], env={"TOKEN": "s3cret\0"}),
        rt.run(["true"], env={"TOKEN": "s3cret" * 2_000_000}),
        rt.run(["true"], env={"TOKEN=s3cret": ""}),
    ]
    for error in await asyncio.gather(*attempts, return_exceptions=True):
        assert isinstance(error, ar.SandboxError)
        assert "s3cret" not in f"{error} {error!r}"


@pytest.mark.slow("prime")
async def test_text_that_cannot_be_sent_is_a_config_error(rt):
    for attempt in (
        rt.run(["echo", "😀" * 5_700_000]),
        rt.run(["echo", *["😀" * 30_000] * 190]),
        rt.run(["cat"], input="\ud800"),
        rt.write_text("f", "é", encoding="ascii"),
        rt.shell("true", shell="bash '"),
    ):
        with pytest.raises(ar.ConfigError):
            await attempt
    assert (await rt.run(["true", "x" * (128 * 1024 - 1)])).ok
