"""What the checks leave out, because it needs a full image or takes too long for a probe."""

import asyncio
import random
import sys
import time

import pytest

import anyruntime as ar

from ..support.specs import on_every_backend, source_of
from ..support.waiting import exists, started, until

pytestmark = on_every_backend()


@pytest.fixture
async def rt(spec):
    async with ar.create(spec) as rt:
        yield rt


@pytest.fixture
def patience(spec):
    """Each of Prime's calls starts processes, which a busy machine is slow at."""
    return 2.5 if spec.type == "prime" else 1


async def test_only_the_callers_deadline_counts(spec, patience):
    async with ar.create(spec, response_timeout=patience) as rt:
        assert (await rt.shell("sleep 3; echo done")).stdout == "done\n"
        await asyncio.sleep(1.5)
        assert await rt.alive()


async def test_a_stalled_event_loop_is_not_blamed_on_the_sandbox(spec, patience):
    async with ar.create(spec, response_timeout=patience) as rt:
        running = asyncio.create_task(rt.shell("sleep 0.5; echo done", timeout=1))
        await asyncio.sleep(0.1)
        time.sleep(3)
        assert (await running).stdout == "done\n"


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
async def test_a_daemon_that_clears_its_environment_is_killed(rt):
    loop = "while :; do echo >> beats; sleep 0.02; done"
    task = await started(rt, f"(env -i setsid sh -c '{loop}' &); sleep 60")
    await until(lambda: exists(rt, "beats"))
    task.cancel()
    await asyncio.wait([task])
    beats = await rt.read_bytes("beats")
    await asyncio.sleep(0.5)
    assert await rt.read_bytes("beats") == beats


async def test_a_stopped_command_still_times_out(rt):
    with pytest.raises(ar.CommandTimeout) as caught:
        await rt.shell("echo begun; kill -STOP $$", timeout=1)
    assert (caught.value.result.stdout, caught.value.result.exit_code) == ("begun\n", 137)
    assert isinstance(caught.value, TimeoutError)


async def test_cancelling_at_any_moment_leaves_no_command(rt):
    rng, reach = random.Random(0), 0.1 if rt.billed else 0.005
    for _ in range(30 if rt.billed else 100):
        call = rng.choice([rt.run, rt.spawn, rt.start_job])
        task = asyncio.create_task(call(["sh", "-c", "echo >> began; sleep 1; : > late"]))
        await asyncio.sleep(rng.choice([0, rng.random() * reach]))
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            await task.result().kill()
    await asyncio.sleep(1.5)
    assert (await exists(rt, "began"), await exists(rt, "late")) == (True, False)


async def test_120_live_processes_leave_room_for_a_command_and_a_kill(rt):
    processes = await asyncio.gather(*(rt.spawn(["cat"]) for _ in range(120)))
    assert (await rt.shell("echo hi")).stdout == "hi\n"
    await processes[0].kill()
    assert [process.returncode for process in processes] == [137] + [None] * 119
    await processes[-1].write("still here")
    assert await anext(processes[-1].stdout) == b"still here"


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


async def test_a_script_may_begin_with_a_dash_or_be_empty(rt):
    assert (await rt.shell("-x 2>/dev/null; echo ran")).stdout == "ran\n"
    assert (await rt.shell("")).ok
    assert (await rt.shell("echo ${BASH_VERSION+bash}", shell="bash")).stdout == "bash\n"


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
