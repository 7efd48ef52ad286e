"""Terminals with a screen."""

from __future__ import annotations

from importlib.util import find_spec

from ..._core.capabilities import Capability
from ..._core.errors import CommandTimeout, SessionEnded
from ..._core.terminal import Terminal
from .._check import CheckFailed, Skipped, Subject, check, raises, same

# The "a" lands in the last column, so the "b" wraps.
_PROGRAM = r"""
[ -t 0 ] || { echo no terminal; exit 1; }
printf 'wiped\033[2J\033[2;30HabName: '
read name
echo "hello $name"
read line || exit 7
"""


@check("sh", needs=[Capability.PTY])
async def a_terminal_shows_a_screen_and_takes_keys(s: Subject) -> None:
    if not find_spec("pyte"):
        raise Skipped("pyte is not installed, which the extra `terminal` brings")
    async with await s.rt.terminal(["sh", "-c", _PROGRAM], rows=10, columns=30) as terminal:
        same(await _shown(terminal, "Name: "), f"\n{'a':>30}\nbName:", "the screen")
        await terminal.send("yoz")
        await terminal.press("backspace", "u", "enter")
        await _shown(terminal, "^hello you$")
        await terminal.press("ctrl-d")
        same(await terminal.wait(), 7, "the exit code")
        await raises(SessionEnded, terminal.wait_for("more"), "a wait after the program's end")


async def _shown(terminal: Terminal, pattern: str) -> str:
    try:
        return await terminal.wait_for(pattern)
    except (CommandTimeout, SessionEnded):
        raise CheckFailed(f"{pattern!r} never came on {await terminal.screen()!r}") from None
