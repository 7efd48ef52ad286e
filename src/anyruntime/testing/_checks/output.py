"""Output is exact, bounded and independent of other commands'."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from ..._core.errors import CommandTimeout
from .._check import Subject, check, expect, raises, same

_EVERY_BYTE = bytes(range(256))


async def _read(chunks: AsyncIterator[bytes]) -> bytes:
    return b"".join([chunk async for chunk in chunks])


@check("cat")
async def bytes_that_are_not_utf8_are_kept(s: Subject) -> None:
    result = await s.rt.run(["cat"], input=b"a\xff\xfe\r\nb")
    same(result.stdout_bytes, b"a\xff\xfe\r\nb", "stdout_bytes")
    same(result.stdout, "a\ufffd\ufffd\r\nb", "stdout")


@check("cat")
async def live_process_echoes_every_byte(s: Subject) -> None:
    async with await s.rt.spawn(["cat"]) as process:
        await process.write(_EVERY_BYTE)
        echoed = b""
        while len(echoed) < len(_EVERY_BYTE):
            echoed += await anext(process.stdout)
        same(echoed, _EVERY_BYTE, "the echo")
        await process.close_stdin()
        same(await process.wait(), 0, "the exit code after close_stdin")
        same(await _read(process.stdout), b"", "the rest of the output")
        await raises(BrokenPipeError, process.write(b"x"), "a write after the exit")


@check("cat sleep")
async def characters_are_never_split(s: Subject) -> None:
    script = r"printf 'a\342'; sleep 0.2 2>/dev/null; printf '\234\223'"
    async with await s.rt.spawn(["sh", "-c", script]) as process:
        same("".join([text async for text in process.stdout_text()]), "a✓", "text across a pause")
    for limit in (100, 101, 102):
        result = await s.rt.run(["cat"], input="✓" * 1000, max_output=limit)
        same(set(result.stdout), {"✓"}, "the characters of truncated output")


@check("head")
async def large_output_keeps_head_tail_and_exit_code(s: Subject) -> None:
    script = "echo first; head -c 30000000 /dev/zero; echo last; exit 7"
    result = await s.rt.shell(script)
    same((result.exit_code, result.truncated), (7, True), "the exit code and `truncated`")
    same((result.stdout_bytes[:6], result.stdout_bytes[-5:]), (b"first\n", b"last\n"), "the ends")
    same(len(result.stdout_bytes), 10 * 1024 * 1024, "the size under the default cap")
    result = await s.rt.shell(script, max_output=None)
    same((len(result.stdout_bytes), result.truncated), (30_000_011, False), "the size with no cap")


@check("cat")
async def endless_output_is_bounded(s: Subject) -> None:
    endless = s.rt.run(["cat", "/dev/zero"], timeout=1, max_output=1000)
    result = (await raises(CommandTimeout, endless, "endless output")).result
    same((len(result.stdout_bytes), result.truncated), (1000, True), "what was kept")


@check("head")
async def parallel_commands_lose_nothing(s: Subject) -> None:
    size = 100 * 1024
    async with s.fresh(cpus=None, memory_gb=None, pids_limit=None, gpu=None) as rt:
        scripts = (f"printf %03d {n} >&2; head -c {size} /dev/zero >&2" for n in range(100))
        results = await asyncio.gather(*(rt.shell(script) for script in scripts))
    wrong = [n for n, r in enumerate(results) if r.stderr_bytes != b"%03d" % n + bytes(size)]
    same(wrong, [], "the commands with wrong stderr")


@check("cat head")
async def unread_process_stalls_nothing_else(s: Subject) -> None:
    size = 8 * 1024 * 1024
    script = f"head -c {size} /dev/zero & echo meanwhile >&2; wait"
    async with (
        await s.rt.spawn(["cat", "/dev/zero"]) as flood,
        await s.rt.spawn(["sh", "-c", script]) as patient,
    ):
        expect(await anext(flood.stdout), "the flood never began")
        same(await anext(patient.stderr), b"meanwhile\n", "stderr while stdout is unread")
        same((await s.rt.shell("echo ok")).stdout, "ok\n", "another command")
        await flood.kill()
        same(flood.returncode, 137, "the exit code of the unread process")
        same(len(await _read(patient.stdout)), size, "the size of output that was read late")
