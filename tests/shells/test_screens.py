"""`Runtime.terminal`, with real programs."""

import asyncio
import gc
import re
import shutil
import sys

import pytest

import anyruntime as ar

from ..support.guestless import GuestlessConfig, GuestlessRuntime
from ..support.specs import on_channel_backends, on_containers
from ..support.waiting import have_ended, until

RAW = """
import os, sys, tty
tty.setraw(0)
def read_until(end):
    data = b""
    while not data.endswith(end):
        data += os.read(0, 1)
    return data
"""


@pytest.fixture
async def rt():
    async with ar.create("subprocess") as rt:
        yield rt


def python(program):
    return [sys.executable, "-I", "-c", program]


async def test_the_screen_is_final_once_there_is_an_exit_code(rt):
    async with await rt.terminal(["seq", "30000"]) as terminal:
        await until(lambda: terminal.returncode is not None)
        assert (await terminal.screen()).endswith("29999\n30000")


async def test_a_prompt_of_a_program_that_has_closed_the_terminal(rt):
    program = "import getpass, time; time.sleep(0.1); getpass.getpass()"
    argv = ["sh", "-c", 'exec "$@" </dev/null >/dev/null 2>&1', "sh", *python(program)]
    async with await rt.terminal(argv) as terminal:
        await terminal.wait_for("Password:")
        await terminal.send("secret\n")
        assert await terminal.wait() == 0


async def test_the_harnesss_own_kind_of_terminal_does_not_matter(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    async with ar.create("subprocess") as rt, await rt.terminal(["printenv", "TERM"]) as terminal:
        assert await terminal.wait_for(r"\w+") == "xterm"


@pytest.mark.parametrize(
    ("after", "shown"),
    [
        (r"\tab", "0123456789\nab"),
        (r"\033[AX", "012345678X"),
        (r"\033[BX", f"0123456789\n{'X':>10}"),
    ],
)
async def test_what_follows_a_full_row(rt, after, shown):
    async with await rt.terminal(["printf", f"0123456789{after}"], columns=10) as terminal:
        await terminal.wait()
        assert await terminal.screen() == shown


async def test_pdb(rt):
    await rt.write_text("bug.py", "def half(n):\n    return n // 2\n\nprint('got', half(85))\n")
    async with await rt.terminal([sys.executable, "-m", "pdb", "bug.py"]) as terminal:
        await terminal.wait_for(r"^\(Pdb\) $")
        await terminal.send("break half\n")
        await terminal.wait_for(r"Breakpoint 1 .*\n\(Pdb\)\Z")
        await terminal.send("continue\n")
        await terminal.wait_for(r"-> return n // 2\n\(Pdb\)\Z")
        await terminal.send("p n * 100\n")
        assert (await terminal.wait_for(r"8500\n\(Pdb\)")).endswith("(Pdb) p n * 100\n8500\n(Pdb)")
        await terminal.send("quit\n")
        assert (await terminal.wait(), terminal.returncode) == (0, 0)


@pytest.mark.skipif(not shutil.which("vim"), reason="needs vim")
async def test_vim_edits_a_file_and_gives_the_screen_back(rt):
    lines = [f"line {number}" for number in range(1, 101)]
    await rt.write_text("notes.py", "\n".join(lines) + "\n")
    async with await rt.terminal(rows=12, columns=60, env={"LC_ALL": "C.UTF-8"}) as terminal:
        await terminal.send("PS1='> '; printf '\\033[H\\033[2J'; echo before\n")
        await terminal.wait_for(r"\Abefore\n>\Z")
        await terminal.send("vim --clean notes.py; echo left with $?\n")
        shown = await terminal.wait_for(r"\Aline 1\n(.*\n){9}line 11\n")
        assert "before" not in shown
        await terminal.press("ctrl-e", "ctrl-e", "ctrl-e", "ctrl-y")  # They scroll a region.
        await terminal.wait_for(r"\A" + "\n".join(lines[2:13]) + "$")
        await terminal.press("g", "g", "down", "d", "d", "A")
        await terminal.wait_for("-- INSERT --")
        await terminal.send(" é漢字")
        await terminal.wait_for(r"\Aline 1\nline 3 é漢字\nline 4\n")
        await terminal.press("Escape")
        await terminal.send(":wq\n")
        shown = await terminal.wait_for(r"left with \d\n>")
        assert shown == "before\n> vim --clean notes.py; echo left with $?\nleft with 0\n>"
    assert (await rt.read_text("notes.py")).splitlines() == ["line 1", "line 3 é漢字", *lines[3:]]


async def test_a_password_is_not_on_the_screen(rt):
    program = "import getpass; print(input('User: '), len(getpass.getpass()))"
    async with await rt.terminal(python(program)) as terminal:
        await terminal.wait_for("User: ")
        await terminal.send("ada\n")
        await terminal.wait_for("Password: ")
        await terminal.send("hunter2\n")
        await terminal.wait()
        assert await terminal.screen() == "User: ada\nPassword:\nada 7"


@on_channel_backends()
async def test_the_default_is_bash_and_closing_ends_its_jobs(spec):
    async with ar.create(spec) as rt:
        await rt.write_text("sub/.keep", "")
        async with await rt.terminal(cwd="sub", env={"A": "b"}, columns=200) as terminal:
            await terminal.send(
                'sleep 600 & echo "is ${BASH_VERSION:+bash} $A ${PWD##*/} $$ $!."\n'
            )
            pids = re.search(r"is bash b sub (\d+) (\d+)", await terminal.wait_for(r"is .*\d\."))
            assert terminal.returncode is None
            assert not await have_ended(rt, pids[2])
        assert await have_ended(rt, *pids.groups())
        await terminal.close()
        assert pids[0] in await terminal.screen()
        for call in (terminal.send("x"), terminal.wait_for("never"), terminal.resize(5, 5)):
            with pytest.raises(ar.SessionEnded, match="was closed"):
                await call


@on_containers(bare=True)
async def test_the_default_is_sh_where_there_is_no_bash(spec):
    async with ar.create(spec) as rt, await rt.terminal(user="nobody") as terminal:
        await terminal.wait_for(r"\$ $")
        await terminal.send("echo $0 $(id -un); exit 4\n")
        assert await terminal.wait() == 4
        assert (await terminal.screen()).endswith("\nsh nobody")


async def test_the_size_holds_from_the_start_and_can_change(rt):
    script = "stty size; trap 'stty size; printf %045d 0; exit' WINCH; echo set; "
    argv = ["sh", "-c", script + "while :; do sleep 0.02; done"]
    async with await rt.terminal(argv, rows=50, columns=132) as terminal:
        assert await terminal.wait_for("set") == "50 132\nset"
        await terminal.resize(4, 40)
        await terminal.wait()
        assert (await terminal.screen()).split() == ["set", "4", "40", "0" * 40, "0" * 5]


async def test_keys_arrive_and_arrows_follow_the_programs_mode(rt):
    program = RAW + (
        "for mode in 'lh':\n"
        "    print(f'\\x1b[?1{mode}mode {mode}', end='\\r\\n', flush=True)\n"
        "    print(read_until(b'.'), end='\\r\\n')"
    )
    async with await rt.terminal(python(program)) as terminal:
        for mode in "lh":
            await terminal.wait_for(f"mode {mode}")
            with pytest.raises(ar.ConfigError, match="Did you mean 'enter'"):
                await terminal.press("x", "entre")
            await terminal.press("UP", "Ctrl-C", "alt-b", "F5", "Q", ".")
        await terminal.wait()
        assert (await terminal.screen()).splitlines()[1::2] == [
            repr(b"\x1b%sA\x03\x1bb\x1b[15~Q." % prefix) for prefix in (b"[", b"O")
        ]


async def test_queries_are_answered_while_nobody_looks(rt):
    program = RAW + (
        "os.write(1, b'\\x1b[3;7H\\x1b[6n\\x1b[c\\x1b[>c\\x1b[5n')\n"
        "open('answers', 'wb').write(read_until(b'n'))"
    )
    async with await rt.terminal(python(program)):
        await rt.shell("until [ -s answers ]; do sleep 0.02; done", timeout=60)
    assert await rt.read_bytes("answers") == b"\x1b[3;7R\x1b[?6c\x1b[>0;0;0c\x1b[0n"


async def test_a_program_that_asks_and_never_reads_is_still_shown(rt):
    program = RAW + "sys.stdout.write('\\x1b[>c' * 100_000 + 'done'); sys.stdout.flush()\n"
    async with await rt.terminal(python(program + "import time; time.sleep(600)")) as terminal:
        assert await terminal.wait_for("done", timeout=120) == "done"


async def test_a_flood_leaves_the_loop_free_and_can_be_interrupted(rt):
    async with await rt.terminal(["yes", "flood"]) as terminal:
        await terminal.wait_for("flood")
        assert (await rt.shell("echo beside")).stdout == "beside\n"
        with pytest.raises(ar.CommandTimeout):
            await terminal.wait_for("never", timeout=0.05)
        await terminal.press("ctrl-c")
        assert await terminal.wait() == 130


async def test_one_costly_chunk_is_drawn_in_turns(rt):
    """A terminal passes these 2 KiB at once. Each part of them scrolls 1,000 rows 50 times."""
    program = (
        "import os; os.write(1, b'\\x1b[999;1H' + "
        "b''.join(b'%d' % (n % 10) + b'\\v' * 50 for n in range(40)))"
    )
    async with await rt.terminal(python(program), rows=1000) as terminal:
        ending, screens = asyncio.create_task(terminal.wait()), set()
        while not ending.done():
            screens.add(await terminal.screen())
        assert len(screens) > 3


async def test_a_timeout_has_the_screen_and_spares_the_program(rt):
    async with await rt.terminal(["sh", "-c", "echo asking; read a; echo got $a"]) as terminal:
        await terminal.wait_for(re.compile("ASKING", re.I), timeout=None)
        assert await terminal.wait_for("asking", timeout=0) == "asking"
        for wait in (terminal.wait_for("got", timeout="20ms"), terminal.wait(timeout=0.02)):
            with pytest.raises(ar.CommandTimeout) as caught:
                await wait
            assert caught.value.result.stdout == "asking"
        cancelled = asyncio.create_task(terminal.wait_for("got"))
        await asyncio.sleep(0)
        cancelled.cancel()
        await terminal.send("it\n")
        assert await terminal.wait_for("got it") == "asking\nit\ngot it"
        assert cancelled.cancelled()


async def test_an_exit_ends_a_wait_and_keeps_the_screen(rt):
    async with await rt.terminal(["sh", "-c", "seq 5000; exit 3"], rows=3) as terminal:
        with pytest.raises(ar.SessionEnded, match="exited with code 3"):
            await terminal.wait_for("never", timeout=None)
        assert await terminal.wait_for("5000") == "4999\n5000"
        with pytest.raises(ar.SessionEnded, match="no more input"):
            await terminal.press("enter")
    async with await rt.terminal(["no-such-program"]) as terminal:
        assert await terminal.wait() == 127
        assert await terminal.screen() == "no-such-program: not found"


async def test_closing_ends_the_calls_in_flight(rt):
    terminal = await rt.terminal(python(RAW + "print('raw'); import time; time.sleep(600)"))
    await terminal.wait_for("raw")
    calls = terminal.wait_for("never", timeout=None), terminal.send("x" * 2**23), terminal.wait()
    in_flight = asyncio.gather(*calls, return_exceptions=True)
    await rt.run(["true"])
    await terminal.close()
    waited, sent, code = await in_flight
    assert (type(waited), type(sent), code) == (ar.SessionEnded, ar.SessionEnded, 137)


async def test_a_dead_sandbox_is_a_sandbox_error(rt):
    async with await rt.terminal(["sh", "-c", "echo here; read a"]) as terminal:
        await terminal.wait_for("here")
        waiting = asyncio.create_task(terminal.wait_for("never", timeout=None))
        await rt.stop()
        calls = terminal.wait_for("here"), terminal.screen(), terminal.send("x"), terminal.wait()
        for call in (waiting, *calls):
            with pytest.raises(ar.SandboxGone):
                await call


async def test_a_terminal_keeps_its_sandbox_until_it_is_dropped():
    terminal = await (await ar.create("subprocess").start()).terminal(["cat"])
    gc.collect()
    await terminal.send("still here")
    await terminal.wait_for("still here")
    process = terminal._process
    with pytest.warns(ResourceWarning):
        del terminal
        gc.collect()
    with pytest.raises(ar.SandboxGone):
        await process.wait()


async def test_bad_arguments(rt):
    for options in ({"rows": 0}, {"columns": 1001}, {"rows": "24"}, {"argv": "vim"}, {"argv": []}):
        with pytest.raises(ar.ConfigError, match=next(iter(options))):
            await rt.terminal(**options)
    async with await rt.terminal(["cat"]) as terminal:
        for call, advice in [
            (terminal.send(b"x"), "Pass text"),
            (terminal.press(), "needs a key"),
            (terminal.press(["up", "up"]), "argument of its own"),
            (terminal.wait_for("(Pdb"), "re.escape"),
            (terminal.wait_for(re.compile(b"x")), "for text"),
            (terminal.wait_for("x", timeout=-1), "timeout"),
            (terminal.resize(1001, 80), "from 1 to 1000"),
        ]:
            with pytest.raises(ar.ConfigError, match=advice):
                await call


async def test_a_backend_with_no_pty_refuses_by_name():
    async with GuestlessRuntime(GuestlessConfig()) as rt:
        with pytest.raises(ar.Unsupported, match=r"terminal\(\) needs the capability pty"):
            await rt.terminal()


async def test_without_pyte_nothing_is_started_and_the_check_is_skipped(harness):
    program = harness("""
        import logging, sys
        sys.modules["pyte"] = None
        with ar.sync.create() as rt:
            try:
                rt.terminal(["touch", "started"])
            except ar.Unsupported as error:
                print(error)
            print(rt.shell("ls").stdout or "nothing")
        logging.basicConfig(stream=sys.stdout)
        check, = (check for check in ar.testing.CHECKS if "shows_a_screen" in check.name)
        __import__("asyncio").run(check.run("subprocess"))
    """)
    assert "install anyruntime[terminal]" in await program.line()
    assert await program.line() == "nothing"
    assert "skipped: pyte is not installed" in await program.line()
    assert await program.wait() == 0


def test_the_blocking_form():
    assert {name for name in dir(ar.Terminal) if name[0] != "_"} <= set(dir(ar.sync.Terminal))
    with ar.sync.create() as rt:
        with rt.terminal(["sh", "-c", "read a; stty size; read b"]) as terminal:
            terminal.resize(10, 20)
            terminal.send("go")
            terminal.press("enter")
            assert terminal.wait_for("10 20") == terminal.screen() == "go\n10 20"
            assert terminal.returncode is None
        assert terminal.wait() == terminal.returncode == 137
