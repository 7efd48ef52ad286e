"""Sessions: results, state, and scripts that are cut short."""

import asyncio
import random
from unittest.mock import ANY

import pytest

import anyruntime as ar
from anyruntime._core.session_script import MarkScanner

from ..support.specs import BARE_DOCKER, DOCKER
from ..support.waiting import have_ended, until
from .shells import EVERY_SHELL, cancel_once_begun, open_session, outcome

BROKEN = ["echo 'a", 'echo "a', "echo $(", "echo $(if)", "if", "fi", "a && ", "echo ${u?}", ")"]
EXACT = {
    "": (0, "", ""),
    "# a comment": (0, "", ""),
    "printf a; printf b >&2; (exit 200)": (200, "a", "b"),
    "echo $?": (0, "200\n", ""),
    "cat; echo after": (0, "after\n", ""),
    "cat <<'E'\n$a '\"\\\nE": (0, "$a '\"\\\n", ""),
    "echo 'it'\\''s' \"a!b\" é": (0, "it's a!b é\n", ""),
    "{ sh -c 'kill -TERM $$' & wait $!; } 2>/dev/null": (143, "", ""),
    "printf %s '\x01\x7f\r\t\x81'": (0, "\x01\x7f\r\t\x81", ""),
    "cat <<E\nnever closed": (0, "never closed\n", ANY),
    "set -e; false && :": (1, "", ""),
    "! true": (1, "", ""),
    "echo $((1<<3)) '<<E'; [ -f /nope ] && echo x": (1, "8 <<E\n", ""),
    "false && : # &&": (1, "", ""),
    "set +e; IFS=0; alias command=no .=no; (exit 10)": (10, "", ""),
    "exec >/dev/null 2>&1 3>own": (0, "", ""),
    "PS1=x PS2=y; echo kept >&3; cat own": (0, "kept\n", ""),
}


@EVERY_SHELL
async def test_results_are_exact_and_bad_scripts_do_no_harm(spec, shell, tmp_path):
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        assert session.shell == shell
        await session.run("kept=yes; set -a")
        assert {script: outcome(await session.run(script)) for script in EXACT} == EXACT
        for script in BROKEN:
            result = await session.run(script)
            assert (result.ok, bool(result.stderr)) == (False, True), script
            assert outcome(await session.run("echo $kept")) == (0, "yes\n", ""), script
        long = "".join(f"line {number} 'é\n" for number in range(15_000))
        assert (await session.run(f"cat <<'E'\n{long}E")).stdout == long
        flood = await session.run("head -c 3000000 /dev/zero", max_output=100)
        assert (flood.stdout_bytes, flood.truncated) == (bytes(100), True)
        traced = await session.run("set -x; echo a")
        assert (traced.stdout, traced.stderr.lstrip("+")) == ("a\n", " echo a\n")


# BusyBox on glibc sometimes deadlocks on being interrupted in this, and its session is then closed.
BUSY_LOOP = "while :; do :; done"
FUNCTIONS = "inner() { sleep 60; }; outer() { while :; do inner; done; }"
STUCK = [
    "sleep 60",
    BUSY_LOOP,
    "outer",
    "echo $(sleep 60) > late",
    "sleep 60 & wait",
    "set -e; sleep 60",
    "[ -z \"$BASH\" ] || trap '[ $? = 1 ] || exit' ERR; sleep 60",
    # Bash hides that trap inside a function, and has it again afterwards.
    "outer",
    "inner && (: > late) && : > late | cat",
    "inner; { :; } > /proc/version; (exit 2)",
    "sh -c 'sleep 60; : > late'",
]


@EVERY_SHELL
async def test_a_timeout_ends_its_script_and_nothing_else(spec, shell, tmp_path):
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        earlier = (await session.run("kept=yes; sleep 600 & echo $!")).stdout.strip()
        await session.run(f"trap : INT; {FUNCTIONS}")
        for script in STUCK[:: 2 if spec.type == "prime" else 1]:
            if script == BUSY_LOOP and spec == BARE_DOCKER:
                continue
            with pytest.raises(ar.CommandTimeout) as caught:
                await session.run(f"echo began; {script}; : > late\n: > late", timeout=0.1)
            assert caught.value.result.stdout in ("began\n", "")
            after = await session.run("set +e; echo $kept; [ ! -e late ]")
            assert outcome(after) == (0, "yes\n", ""), script

        daemon = "(setsid sh -c 'echo $$ > pid; exec sleep 600' &); sleep 60"
        running = asyncio.create_task(session.run(daemon))
        await rt.shell("until [ -s pid ]; do sleep 0.01; done")
        pid = (await rt.read_text("pid")).strip()
        assert not await have_ended(rt, pid)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await until(lambda: have_ended(rt, pid))
        assert outcome(await session.run("echo $kept")) == (0, "yes\n", "")
        assert not await have_ended(rt, earlier)
        await session.close()
        await until(lambda: have_ended(rt, earlier))


@EVERY_SHELL
async def test_a_wait_that_is_cut_short_leaves_the_traps_as_they_were(spec, shell, tmp_path):
    """A shell in `wait` takes its signal at once, while the script's processes still run."""
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        before = await session.run("trap 'echo bye' EXIT; [ -z \"$BASH\" ] || trap : ERR; trap")
        assert "echo bye" in before.stdout
        for _ in range(10):
            await cancel_once_begun(rt, session, "sleep 60 & : > began; wait")
            assert outcome(await session.run("trap")) == (0, before.stdout, "")


@EVERY_SHELL
async def test_the_dropped_rest_of_a_script_empties_no_file(spec, shell, tmp_path):
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        await session.run("slow() { : > began; sleep 60; }")
        for script in ("slow && { :; } > file", "slow; (:) > file"):
            assert outcome(await session.run("echo kept > file")) == (0, "", "")
            await cancel_once_begun(rt, session, script)
            assert await rt.read_text("file") == "kept\n", script


@pytest.mark.parametrize(
    ("outside", "inside"),
    [(":", ":"), ("set -C", ":"), ("set -C", "local -; set +C"), (":", "local -; set -Ce")],
)
async def test_a_script_that_is_cut_short_leaves_the_options_as_they_were(outside, inside):
    async with ar.create("subprocess") as rt, await rt.session() as session:
        if (await session.run("f() { local -; }; f")).exit_code:
            pytest.skip("this bash is older than 4.4")
        script = f"{outside}; slow() {{ {inside}; : > began; sleep 60; }}; echo $-"
        before = (await session.run(script)).stdout
        await cancel_once_begun(rt, session, "slow")
        assert outcome(await session.run("echo $-")) == (0, before, "")


async def cut_a_substitution(rt, session):
    """The shell is kept busy reading, so that its signal comes between two reads."""
    # Shells drop NUL bytes, so these take no memory.
    script = '{ echo "$(: > began; cat /dev/zero)" > late; } 2>/dev/null'
    for _ in range(3):
        await cancel_once_begun(rt, session, script)


@EVERY_SHELL
async def test_a_command_never_runs_with_part_of_a_substitution(spec, shell, tmp_path):
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        await cut_a_substitution(rt, session)
        assert outcome(await session.run("[ ! -e late ]")) == (0, "", "")


@pytest.mark.docker
async def test_another_users_pipes_are_held_for_the_interrupt_alone():
    async with ar.create(DOCKER, workdir="/tmp") as rt, await rt.session(user="nobody") as session:
        await session.run("exec 3< <(echo earlier)")
        await cut_a_substitution(rt, session)
        result = await session.run("cat <&3; [ ! -e late ]", timeout=60)
        assert outcome(result) == (0, "earlier\n", "")


@EVERY_SHELL
async def test_a_job_that_ends_between_scripts_does_not_end_the_shell(spec, shell, tmp_path):
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        job, own = (await session.run("sleep 600 & echo $! $$")).stdout.split()
        is_waiting = f"read a b state c < /proc/{own}/stat && [ $state = S ]"
        await rt.shell(f"until {is_waiting}; do :; done; kill -9 {job}", check=True)
        await until(lambda: have_ended(rt, job))
        assert outcome(await session.run("echo alive"))[:2] == (0, "alive\n")


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.lengthy
async def test_cancelled_at_any_moment_it_stays_in_step(shell, tmp_path):
    rng = random.Random(1)
    async with ar.create() as rt, await open_session(rt, shell, tmp_path) as session:
        for number in range(40):
            padding = "# '\n" * rng.choice([0, 20_000])
            running = asyncio.create_task(session.run(f"{padding}sleep {rng.choice([0, 60])}"))
            await asyncio.sleep(rng.uniform(0, 0.004))
            running.cancel()
            await asyncio.wait([running])
            assert outcome(await session.run(f"echo {number}")) == (0, f"{number}\n", "")


async def test_calls_take_turns_and_sessions_are_apart():
    async with ar.create() as rt, await rt.session() as one, await rt.session(cwd="/") as other:
        results = await asyncio.gather(*(one.run("echo $((++n))") for _ in range(20)))
        assert [int(result.stdout) for result in results] == [*range(1, 21)]
        assert (await other.run("echo $n $PWD")).stdout == "/\n"
        with pytest.raises(ar.CommandFailed):
            await one.run("false", check=True)
        with pytest.raises(ar.ConfigError, match="NUL"):
            await one.run("a\0")


@pytest.mark.parametrize(
    ("script", "code"), [("exit 3", 3), ("set -e; false", 1), ("kill -9 $$", 137), ("exec true", 0)]
)
async def test_the_end_of_the_shell_is_reported(script, code):
    async with ar.create() as rt, await rt.session() as session:
        assert session.returncode is None
        assert outcome(await session.run(f"echo last; {script}")) == (code, "last\n", "")
        assert session.returncode == code
        with pytest.raises(ar.SessionEnded, match=f"exited with code {code}"):
            await session.run(":")


async def test_a_shell_that_cannot_be_interrupted_is_closed(monkeypatch):
    monkeypatch.setattr("anyruntime._core.session_shell._WAIT_AFTER_INTERRUPT", 0.01)
    monkeypatch.setattr("anyruntime._core.session_shell._INTERRUPTS", 3)
    async with ar.create() as rt, await rt.session() as session:
        await session.run("trap '' USR2")
        with pytest.raises(ar.CommandTimeout, match="the session was closed"):
            await session.run("while :; do :; done", timeout=0.05)
        with pytest.raises(ar.SessionEnded):
            await session.run(":")


@pytest.mark.parametrize(
    ("ending", "error"), [("stop", ar.SandboxGone), ("close", ar.SessionEnded)]
)
async def test_an_ending_from_outside_is_no_exit_code(ending, error):
    async with ar.create() as rt, await rt.session() as session:
        running = asyncio.create_task(session.run(": > began; sleep 60"))
        await rt.shell("until [ -e began ]; do sleep 0.01; done")
        await (rt.stop() if ending == "stop" else session.close())
        for call in (running, session.run(":")):
            with pytest.raises(error):
                await call


@pytest.mark.docker
async def test_as_another_user_and_with_su():
    async with ar.create(DOCKER) as rt:
        async with await rt.session(user="nobody") as session:
            assert (await session.run("id -un > /dev/stderr")).stderr == "nobody\n"
        async with await rt.session() as session:
            assert (await session.run("su -s /bin/sh nobody -c 'id -un'")).stdout == "nobody\n"
        with pytest.raises(ar.Unsupported, match="working sh"):
            await rt.session(env={"PATH": "/nowhere"})


def test_it_has_a_blocking_twin():
    with ar.sync.create() as rt, rt.session() as session:
        session.run("a=1")
        assert session.run("echo $a").stdout == "1\n"


@pytest.mark.parametrize("seed", range(20))
def test_marks_are_found_however_the_stream_is_cut(seed):
    rng, token = random.Random(seed), "0123456789ab"
    noise = [b"", b"0", b"0123456789a", b"\n", b"x" * 70, token.encode() + b"y" * 70]
    parts = [(rng.choice(noise) + rng.choice(noise), (str(turn), "w")) for turn in range(20)]
    stream = b"".join(text + f"{token}{turn} {word}\n".encode() for text, (turn, word) in parts)
    scanner, found, text = MarkScanner(token), [], b""
    while stream:
        size = rng.randint(1, 40)
        for piece in scanner.feed(stream[:size]):
            if isinstance(piece, bytes):
                text += piece
            else:
                found, text = [*found, (text, piece)], b""
        stream = stream[size:]
    assert (found, text + scanner.release()) == (parts, b"")
