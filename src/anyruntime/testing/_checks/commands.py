"""Exit codes, arguments, input, output and the environment."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator

from ..._core.errors import CommandFailed, CommandTimeout, ConfigError
from .._check import Subject, check, eventually, expect, raises, same

_AWKWARD = ["", "two words", "$HOME `id` $(id) ;|&*?", "'\"\\", "line\nbreak", "-n", "é✓"]
_EVERY_BYTE = bytes(range(256))


@check("sh")
async def exit_codes_are_results(s: Subject) -> None:
    for code in (0, 1, 124, 137, 255):
        result = await s.rt.shell(f"echo out; echo err >&2; exit {code}", timeout=60)
        seen = (result.exit_code, result.ok, result.stdout, result.stderr, result.truncated)
        same(seen, (code, code == 0, "out\n", "err\n", False), "the result")
    same((await s.rt.shell("kill -TERM $$")).exit_code, 143, "death by SIGTERM")
    failed = await raises(CommandFailed, s.rt.shell("exit 3", check=True), "check=True")
    same(failed.result.exit_code, 3, "the exit code with check=True")


@check()
async def missing_program_is_127_and_unrunnable_126(s: Subject) -> None:
    missing = await s.rt.run(["no-such-program"])
    same(missing.exit_code, 127, "a missing program")
    expect("no-such-program" in missing.stderr, "stderr does not name the missing program")
    await s.rt.write_text("plain", "text", mode=0o644)
    same((await s.rt.run(["./plain"])).exit_code, 126, "a file that is not executable")
    same((await s.rt.run([s.folder])).exit_code, 126, "a folder")


@check("sh")
async def arguments_and_variables_stay_text(s: Subject) -> None:
    result = await s.rt.run(["sh", "-c", 'printf "[%s]" "$@"', "sh", *_AWKWARD])
    same(result.stdout, "".join(f"[{word}]" for word in _AWKWARD), "the arguments")
    value = " ".join(_AWKWARD)
    result = await s.rt.shell('printf %s "$VALUE"', env={"VALUE": value})
    same(result.stdout, value, "the variable")


@check("cat")
async def stdin_is_at_eof_unless_given(s: Subject) -> None:
    same((await s.rt.shell("cat > f", timeout=30)).exit_code, 0, "cat with no input")
    same(await s.rt.read_bytes("f"), b"", "what cat read")
    same((await s.rt.run(["cat"], input="é")).stdout, "é", "text input")
    same((await s.rt.run(["cat"], input=b"", timeout=30)).stdout, "", "empty input")


@check("wc")
async def large_input_arrives_whole(s: Subject) -> None:
    data = bytes(48 * 1024 * 1024)
    same((await s.rt.run(["wc", "-c"], input=data)).stdout.strip(), str(len(data)), "wc -c")
    same((await s.rt.shell("exit 4", input=data)).exit_code, 4, "a command that ignores its input")


@check("cat")
async def long_script_runs_and_keeps_stdin(s: Subject) -> None:
    script = f"n=0\n{('n=$((n+1)) #' + 'x' * 90 + chr(10)) * 2100}echo $n; cat"
    same((await s.rt.shell(script, input="input")).stdout, "2100\ninput", "a 200 KiB script")


@check("sh")
async def long_argument_runs_or_is_refused_by_name(s: Subject) -> None:
    big = "x" * (200 * 1024)
    for name, argv, env in (
        ("argv[3]", ["sh", "-c", "echo ${#0}", big], {}),
        ("BIG", ["sh", "-c", "echo ${#BIG}"], {"BIG": big}),
    ):
        try:
            same((await s.rt.run(argv, env=env)).stdout, f"{len(big)}\n", f"the length of {name}")
        except ConfigError as error:
            expect(name in str(error), f"the refusal does not name {name}")
            expect("xxxx" not in str(error), "the refusal quotes the value")


@check()
async def bad_arguments_are_recoverable_errors(s: Subject) -> None:
    await raises(ConfigError, s.rt.run(["echo", "a\0b"]), "a NUL in an argument")
    await raises(ConfigError, s.rt.run(["true"], env={"A": "a\0b"}), "a NUL in a variable")
    error = await raises(ConfigError, s.rt.run("echo hi"), "text for argv")
    expect("shell" in str(error), "the error for a text argv does not point to shell")
    await raises(FileNotFoundError, s.rt.run(["true"], cwd="missing"), "a missing cwd")
    await raises(NotADirectoryError, s.rt.run(["true"], cwd=".keep"), "a file for cwd")
    expect(await s.rt.alive(), "the sandbox did not survive bad arguments")


@check("sh")
async def env_is_laid_over_the_sandboxs(s: Subject) -> None:
    path = (await s.rt.shell('echo "$PATH"')).stdout
    result = await s.rt.shell('echo "$EXTRA"; echo "$PATH"', env={"EXTRA": "1"})
    same(result.stdout, f"1\n{path}", "EXTRA and PATH")
    same((await s.rt.shell('echo "${EXTRA-unset}"')).stdout, "unset\n", "EXTRA in the next call")


@check("sh")
async def harness_variables_stay_out(s: Subject) -> None:
    name = f"PRIVATE_{os.urandom(4).hex()}"
    os.environ[name] = "private"
    try:
        async with s.fresh("inherit", env={"GIVEN": "given"}) as rt:
            result = await rt.run(["/bin/sh", "-c", f'echo "${{{name}-unset}} $GIVEN"'])
    finally:
        del os.environ[name]
    same(result.stdout, "unset given\n", "a private variable and a given one")


@check("cat")
async def views_have_their_own_defaults(s: Subject) -> None:
    view = s.rt.bind(env={"A": "view", "B": "view"}, cwd="sub")
    await view.write_text("f", "in sub")
    result = await view.bind(env={"B": "inner"}).shell('cat f; echo " $A $B $C"', env={"C": "call"})
    same(result.stdout, "in sub view inner call\n", "a view of a view")
    await view.stop()
    same((await s.rt.shell('cat sub/f; echo " ${A-unset}"')).stdout, "in sub unset\n", "its parent")


@check("sleep")
async def jobs_are_polled_and_awaited(s: Subject) -> None:
    script = "echo begun; while [ ! -e go ]; do sleep 0.05 || sleep 1; done; echo ended; exit 5"
    job = await s.rt.start_job(["sh", "-c", script])
    try:
        same(await job.poll(), None, "a poll of a running job")
        await raises(CommandTimeout, job.wait(timeout=0.2), "waiting for a running job")
        await s.rt.write_text("go", "")
        await eventually(job.poll, "the job did not finish")
        result = await job.wait()
        same((result.exit_code, result.stdout), (5, "begun\nended\n"), "the job's result")
    finally:
        await job.kill()


@check("sh")
async def a_failure_quotes_its_stderr_without_secrets(s: Subject) -> None:
    failing = s.rt.shell('echo "no entry for $KEY" >&2; exit 1', env={"KEY": "hunter2"}, check=True)
    message = str(await raises(CommandFailed, failing, "check=True"))
    same(message.rpartition("\n")[2], "no entry for <env>", "the last line of the message")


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
    async with s.fresh("limit", cpus=None, memory_gb=None, gpu=None) as rt:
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
