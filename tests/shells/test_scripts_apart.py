"""What one script of a session does, or has done to it, must not falsify the next one's result."""

import asyncio
import time
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime.testing._check import Subject
from anyruntime.testing._checks.killing import a_blocked_harness_makes_no_command_late

from ..support.backends import register
from ..support.guestless import GroupProcess, GuestlessRuntime
from ..support.specs import BARE_DOCKER, BUSYBOX, DOCKER
from ..support.waiting import exists, growing_deadlines, have_ended, until
from .shells import EVERY_SHELL, cancel_once_begun, open_session, outcome

NUMBERS = "".join(f"{number}\n" for number in range(1, 200_001))
# As Node does, it makes its streams non-blocking at its first output, which may come at any time.
SERVER = """
import os, time
def wait_for(path):
    while not os.path.exists(path): time.sleep(0.01)
wait_for("request")
os.set_blocking(1, False), os.set_blocking(2, False)
open("answered", "w").close()
wait_for("never")
"""
ON_DOCKER = pytest.mark.parametrize("spec", [DOCKER, BARE_DOCKER], ids=["bash", "busybox"])


@pytest.fixture
def guestless(monkeypatch):
    register(monkeypatch, GuestlessRuntime)
    return "plain"


@pytest.mark.parametrize("backend", ["subprocess", "plain"])
async def test_a_server_that_makes_its_streams_non_blocking(backend, guestless):
    async with ar.create(backend) as rt, await rt.session() as session:
        await session.run(f"python3 -c '{SERVER}' &")
        request = ": > request; until [ -e answered ]; do sleep 0.01; done"
        look = "python3 -c 'import os; print(os.get_blocking(1), os.get_blocking(2))'"
        assert (await session.run(f"{request}; {look}")).stdout == "True True\n"
        result = await session.run("seq 200000; seq 200000 >&2")
        assert (outcome(result), result.truncated) == ((0, NUMBERS, NUMBERS), False)


async def test_a_full_non_blocking_pipe_does_not_lose_the_end_of_a_script():
    fill = "import os\nos.set_blocking(1, False)\nwhile 1: os.write(1, bytes(65536))"
    async with ar.create() as rt, await rt.session() as session:
        for _ in range(5):
            result = await session.run(f"python3 -c '{fill}'", max_output=1000)
            assert (result.exit_code, "BlockingIOError" in result.stderr) == (1, True)


async def run_with_blocked_loop(rt, session, script, timeout):
    """The script goes on only once the loop is blocked, which it stays until past the timeout."""
    folder = Path(rt.workdir)
    wait = ": > began; until [ -e blocked ]; do sleep 0.01; done; rm began blocked"
    running = asyncio.create_task(session.run(f"{wait}; {script}", timeout=timeout))
    await until(lambda: (folder / "began").exists() or running.done())
    (folder / "blocked").touch()
    time.sleep(timeout + 0.3)
    return await running


@pytest.mark.parametrize("backend", ["subprocess", "plain"])
@pytest.mark.lengthy
async def test_a_script_that_ends_in_time_while_the_harness_is_blocked(backend, guestless):
    # With a guest, the end of this much output has to wait for the harness.
    size = 280_000 if backend == "subprocess" else 1000
    script = f"sleep 600 & echo $! >&2; head -c {size} /dev/zero"
    for timeout in growing_deadlines(0.7):
        async with ar.create(backend) as rt, await rt.session() as session:
            try:
                result = await run_with_blocked_loop(rt, session, script, timeout)
            except ar.CommandTimeout:
                continue  # On a busy machine, the script itself may be late.
            assert (result.exit_code, result.stdout_bytes) == (0, bytes(size))
            assert not await have_ended(rt, result.stderr.strip())
            return


@pytest.mark.lengthy
async def test_a_late_script_is_killed_though_the_harness_is_blocked():
    async with ar.create() as rt, await rt.session() as session:
        for timeout in growing_deadlines(0.3):
            running = asyncio.create_task(
                session.run("sh -c 'echo $$ > new; mv new pid; exec sleep 600'", timeout=timeout)
            )
            pid = Path(rt.workdir, "pid")
            await until(lambda: pid.exists() or running.done())  # noqa: B023
            if not running.done():
                break
            running.exception()
            pid.unlink(missing_ok=True)
        give_up_at = time.monotonic() + timeout + 90
        while Path("/proc", pid.read_text().strip()).exists():
            assert time.monotonic() < give_up_at
            time.sleep(0.02)
        with pytest.raises(ar.CommandTimeout, match=r"The script was killed .* keeps its state"):
            await running


@pytest.mark.lengthy
async def test_with_no_guest_a_blocked_harness_makes_no_command_late(guestless):
    async with ar.create(guestless) as rt:  # It cannot write a file, so the check gets no folder.
        await a_blocked_harness_makes_no_command_late._body(Subject(rt, rt.workdir))


async def test_a_write_that_fails_hides_no_cancellation(guestless, monkeypatch):
    async def write(process, data):
        running.cancel()
        await asyncio.sleep(0.05)
        raise TimeoutError("of a socket")

    async with ar.create(guestless) as rt, await rt.session() as session:
        monkeypatch.setattr(GroupProcess, "_write", write)
        running = asyncio.create_task(session.run("true"))
        await asyncio.wait([running])
        assert running.cancelled()
        with pytest.raises(ar.SessionEnded):
            await session.run("true")


# Each starts a process that writes its id to the file "$1". They differ in what they inherit.
WRITE_PID = "sh -c 'echo $$ > $0.new; mv $0.new $0; exec sleep 600'"
STARTERS = {
    "plain": f"{WRITE_PID} $1 &",
    "reset": f"(ulimit -S -m unlimited; exec {WRITE_PID} $1) &",
    "lowered": f"(ulimit -m 1000; exec {WRITE_PID} $1) &",
    "daemon": f"(ulimit -S -m unlimited; setsid {WRITE_PID} $1 &)",
}


@EVERY_SHELL
async def test_an_interrupt_goes_by_age_whatever_limits_a_program_sets(spec, shell, tmp_path):
    def start(age):
        starts = (f"set -- {age}-{name}\n{script}" for name, script in STARTERS.items())
        waits = (f"until [ -e {age}-{name} ]; do sleep 0.01; done" for name in STARTERS)
        return "\n".join((*starts, *waits))

    async def pids(age):
        return [(await rt.read_text(f"{age}-{name}")).strip() for name in STARTERS]

    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        await session.run(start("old"))
        await cancel_once_begun(rt, session, f"{start('new')}\n: > began; sleep 600")
        new = await pids("new")
        await until(lambda: have_ended(rt, *new))
        assert [pid for pid in await pids("old") if await have_ended(rt, pid)] == []


@EVERY_SHELL
async def test_an_interrupt_spares_what_an_earlier_job_starts_meanwhile(spec, shell, tmp_path):
    later = f"({WRITE_PID} orphan &); (setsid {WRITE_PID} daemon &); {WRITE_PID} child"
    names = ("orphan", "daemon", "child")
    waits = "".join(f"until [ -e {name} ]; do sleep 0.01; done; " for name in names)
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        await session.run(f"{{ until [ -e go ]; do sleep 0.01; done; {later}; }} &")
        await cancel_once_begun(rt, session, f": > go; {waits}: > began; sleep 600")
        for name in names:
            assert not await have_ended(rt, (await rt.read_text(name)).strip()), name


@pytest.mark.docker
async def test_a_timeout_spares_a_server_that_was_started_through_su():
    async with ar.create(DOCKER) as rt, await rt.session() as session:
        await session.run("nohup su -c 'echo $$ > new; mv new pid; exec sleep 600' >log 2>&1 &")
        await until(lambda: exists(rt, "pid"))
        with pytest.raises(ar.CommandTimeout):
            await session.run("su -c 'sleep 600'", timeout=0.2)
        assert not await have_ended(rt, (await rt.read_text("pid")).strip())


@pytest.mark.parametrize(("name", "news"), [("SEGV", "Segmentation fault"), ("KILL", "Killed")])
async def test_bash_tells_of_a_signal_where_it_came(name, news):
    async with ar.create() as rt, await rt.session(env={"LC_ALL": "C"}) as session:
        result = await session.run(f"ulimit -c 0; sh -c 'kill -{name} $$'; echo $? >&2")
        assert result.stderr.startswith(news)
        assert result.stderr.endswith(f"{139 if name == 'SEGV' else 137}\n")


@pytest.mark.parametrize(
    "script",
    [
        "sh -c 'kill -INT $$'",
        "trap - INT; kill -INT $$",
        "set -u; echo $unset",
        "shift 1 2",
        "return 3",
        "unset $(compgen -v) 2>/dev/null; unset -f $(compgen -A function); (exit 9)",
        "set -o history; TMOUT=1 PS1='$(echo prompt)' PROMPT_COMMAND='echo prompt'; false",
        "exec 3>&2; BASH_XTRACEFD=3; set -x; false",
    ],
)
async def test_bash_outlives(script):
    async with ar.create() as rt, await rt.session() as session:
        assert not (first := await session.run(script, timeout=90)).ok
        result = await session.run("echo $? ${TMOUT-}; history", timeout=90)
        assert (result.exit_code, result.stdout) == (0, f"{first.exit_code}\n")


async def test_a_script_goes_on_after_a_program_dies_of_sigint():
    async with ar.create() as rt, await rt.session() as session:
        result = await session.run("sh -c 'kill -INT $$' || echo $?\necho next")
        assert (result.exit_code, result.stdout.split()) == (0, ["130", "next"])


async def test_prompts_are_set_but_run_nothing():
    """Start-up files do nothing if PS1 is empty, and many put commands in it."""
    async with ar.create() as rt, await rt.session() as session:
        assert (await session.run('[ -n "$PS1" ]')).ok
        await session.run("PS0='$(: > ran)' PS1=$PS0 PS2=$PS0 PROMPT_COMMAND=': > ran'")
        await cancel_once_begun(rt, session, ": > began; sleep 600")
        assert outcome(await session.run('[ ! -e ran ] && echo "$PS1"')) == (0, "$(: > ran)\n", "")


@pytest.mark.lengthy
async def test_a_deadline_in_the_middle_of_a_pipeline_does_not_trip_set_e():
    async with ar.create() as rt, await rt.session() as session:
        await session.run("set -euo pipefail")
        for _ in range(100):
            with pytest.raises(ar.CommandTimeout, match="keeps its state"):
                await session.run("while :; do cat | cat | cat | cat; done", timeout=0.005)
        assert "e" in (await session.run("echo $-")).stdout


@pytest.mark.docker
@ON_DOCKER
async def test_a_session_outlives_a_full_process_table(spec):
    """Bash tries a fork again for 15 s, and then drops the script."""
    async with ar.create(spec, pids_limit=20) as rt, await rt.session() as session:
        result = await session.run("kept=yes\n" + "sleep 600 &\n" * 30)
        assert (result.ok, "fork" in result.stderr) == (False, True)
        assert outcome(await session.run("echo $kept")) == (0, "yes\n", "")
        for script in ("wait", "sleep 600 || wait") if session.shell == "bash" else ("wait",):
            with pytest.raises(ar.CommandTimeout, match="keeps its state"):
                await session.run(script, timeout=0.2)
            assert outcome(await session.run("echo $kept")) == (0, "yes\n", "")


@pytest.mark.docker
@ON_DOCKER
async def test_sessions_do_without_the_files_of_dev(spec):
    async with ar.create(spec) as rt, await rt.session() as before:
        assert (await before.run("rm /dev/null /dev/fd /dev/stdout")).ok
        async with await rt.session() as after:
            for session in (before, after):
                await session.run("kept=yes")
                await cancel_once_begun(rt, session, ": > began; sleep 600")
                assert outcome(await session.run("cat; echo $kept")) == (0, "yes\n", "")
        assert not await exists(rt, "/dev/null")


async def test_a_script_that_could_not_start_is_no_result():
    async with ar.create() as rt, await rt.session() as session:
        await session.run("enable -n .")
        with pytest.raises(ar.SandboxFull, match="did not run"):
            await session.run(":")


@EVERY_SHELL
async def test_the_state_stays_however_slow_the_shell_is_to_answer(
    spec, shell, tmp_path, monkeypatch
):
    """The first waits are far too short, as any fixed one is on some host."""
    monkeypatch.setattr("anyruntime._core.session_shell._WAIT_AFTER_INTERRUPT", 0.0001)
    monkeypatch.setattr("anyruntime._core.session_shell._INTERRUPTS", 20)

    async def time_out_again_and_again(rt):
        async with await open_session(rt, shell, tmp_path) as session:
            await session.run("kept=yes")
            for _ in range(1 if spec.type == "prime" else 10):
                with pytest.raises(ar.CommandTimeout):
                    await session.run("sleep 600; : > late", timeout=0.01)
                assert outcome(await session.run("echo $kept; [ ! -e late ]")) == (0, "yes\n", "")

    async with ar.create(spec) as rt:
        try:
            await time_out_again_and_again(rt)
        except ar.SessionEnded:
            # Signals this close together make BusyBox abort or hang in about 1 round of 2,500.
            if spec.image != BUSYBOX:
                raise
            await time_out_again_and_again(rt)


@EVERY_SHELL
async def test_a_deadline_may_come_at_any_moment(spec, shell, tmp_path):
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        for timeout in [0.0001, 0.001, 0.003] * (1 if spec.type == "prime" else 15):
            with pytest.raises(ar.CommandTimeout, match="keeps its state"):
                await session.run("sleep 600 & wait; : > late", timeout=timeout)
        # A shell tells of its dead jobs when it next waits for a program.
        assert outcome(await session.run("sleep 0; [ ! -e late ]")) == (0, "", "")


@pytest.mark.lengthy
async def test_no_job_slips_out_between_the_kill_and_the_end_of_its_script():
    async with ar.create() as rt, await rt.session() as session:
        for _ in range(30):
            with pytest.raises(ar.CommandTimeout):
                await session.run("for _ in {1..20}; do sleep 600 & done; wait", timeout=0.003)
            assert outcome(await session.run("sleep 0; jobs")) == (0, "", "")


async def test_with_no_guest_a_timeout_closes_the_session_and_leaves_no_job(guestless):
    async with ar.create(guestless) as rt, await rt.session() as session:
        job = (await session.run("cd /; sleep 600 & echo $!")).stdout.strip()
        assert outcome(await session.run("pwd; (exit 3)", timeout=90)) == (3, "/\n", "")
        assert not await have_ended(rt, job)
        with pytest.raises(ar.CommandTimeout, match="the session was closed"):
            await session.run("sleep 600", timeout=0.05)
        await until(lambda: have_ended(rt, job))
