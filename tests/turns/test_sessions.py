"""Sessions that restart, and the newer options, in every shell."""

import asyncio

import pytest

import anyruntime as ar

from ..shells.shells import EVERY_SHELL, open_session, outcome
from .test_output import late_once_up


@EVERY_SHELL
async def test_however_the_shell_ends_the_next_has_its_state(spec, shell, tmp_path):
    async with (
        ar.create(spec) as rt,
        await open_session(rt, shell, tmp_path, restart=True) as session,
    ):
        for name in ("a\nb", "c"):
            await rt.make_dir(name)
        endings = {"exit 3": 3, "set -e; false": 1, "exec cat": 0, "kill -9 $$": 137}
        for number, (ending, code) in enumerate({**endings, "trap : EXIT; exit": 0}.items()):
            await session.run(f"cd {rt.workdir}/a*; export V='{number}\n$(x) \\ é'; set -u")
            result = await session.run(ending)
            assert (result.exit_code, result.stdout, session.returncode) == (code, "", code)
            result = await session.run('echo "$PWD $V"; sh -c \'echo "$V"\'')
            value = f"{number}\n$(x) \\ é\n"
            assert outcome(result) == (0, f"{rt.workdir}/a\nb {value}{value}", "")
            assert session.returncode is None
        await session.run("cd ../c; export W=w; exit")
        await rt.remove("c")
        assert (await session.run('echo "$PWD $W"; pwd')).stdout.split() == [
            rt.workdir,
            "w",
            rt.workdir,
        ]


@EVERY_SHELL
async def test_jobs_outlive_a_restart_but_not_the_session(spec, shell, tmp_path):
    async with ar.create(spec) as rt:
        async with await open_session(rt, shell, tmp_path, restart=True) as session:
            await session.run("sleep 600 & export JOB=$!; exit")
            with pytest.raises(ar.CommandTimeout):
                await session.run("export LATE=1; sleep 600", timeout=0.2)
            await session.run("exit")
            pid = (await session.run("kill -0 $JOB && echo $JOB")).stdout.strip()
            assert pid.isdigit()
        await rt.shell(f"while kill -0 {pid}; do sleep 0.01; done", timeout=30)
        with pytest.raises(ar.SessionEnded, match="closed"):
            await session.run(":")


@EVERY_SHELL
async def test_a_grace_keeps_the_state_and_the_jobs(spec, shell, tmp_path):
    speaker = "sh -c 'trap \"echo bye; exit 1\" INT; echo up; while :; do sleep 0.02; done'"
    async with ar.create(spec) as rt, await open_session(rt, shell, tmp_path) as session:
        await session.run("word=kept; sleep 600 & job=$!")
        for script in (speaker, f"for _ in 1 2; do {speaker}; done", f"f() {{ {speaker}; }}; f"):
            options = {"timeout_grace": 30, "merge_stderr": True}
            result = await late_once_up(session.run, f"{script}; echo went on", **options)
            assert result.stdout.split() == ["up", "bye"]
            assert outcome(await session.run("kill -0 $job && echo $word")) == (0, "kept\n", "")
        await late_once_up(session.run, "echo up; while :; do :; done", timeout_grace=600)
        assert (await session.run("echo 'unclosed", merge_stderr=True)).stderr == ""


@EVERY_SHELL
async def test_the_state_goes_nowhere_that_a_script_redirects(spec, shell, tmp_path):
    async with (
        ar.create(spec) as rt,
        await open_session(rt, shell, tmp_path, restart=True) as session,
    ):
        for number, call in enumerate(("f", "f >out 2>&1", "{ f; } >out", "set -e; g")):
            script = f"export N={number}; f() {{ exit 1; }}; g() {{ false; }}; : >out; {call}"
            assert outcome(await session.run(script)) == (1, "", "")
            assert (await session.run("cat out; echo $N")).stdout == f"{number}\n"


@pytest.mark.parametrize(
    "script",
    [
        "export POSIXLY_CORRECT=1; export SHELLOPTS",
        "printf -v x %100000s; for n in {1..11}; do export V$n=$x; done",
    ],
    ids=["fatal", "too large"],
)
async def test_variables_that_cannot_be_restored_cost_only_themselves(script):
    async with ar.create("subprocess") as rt, await rt.session(restart=True) as session:
        await session.run(f"cd /usr; {script}; exit")
        assert (await session.run("pwd")).stdout == "/usr\n"


async def test_a_restart_that_is_cancelled_anywhere_is_made_again():
    async with ar.create("subprocess") as rt, await rt.session(restart=True) as session:
        for number in range(25):
            await session.run(f"export N={number}; exit")
            running = asyncio.create_task(session.run(":"))
            await asyncio.wait([running], timeout=number * 0.0005)
            running.cancel()
            await asyncio.wait([running])
            assert (await session.run("echo $N")).stdout == f"{number}\n"
        assert (await rt.usage()).processes == 1


async def test_a_shell_that_is_lost_to_a_timeout_is_replaced(monkeypatch):
    monkeypatch.setattr("anyruntime._core.session_shell._INTERRUPTS", 1)
    async with ar.create("subprocess") as rt, await rt.session(restart=True) as session:
        await session.run("cd /; trap '' USR2")
        with pytest.raises(ar.CommandTimeout, match="could not be interrupted"):
            await session.run("while :; do :; done", timeout=0.1)
        assert (await session.run("pwd")).stdout == "/\n"
