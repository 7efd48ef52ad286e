"""`runtime exec`, `attach`, `cp` and `rm`, and the labels of `runtime ls`."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

import anyruntime as ar

from ..support.lingering import check_the_command_line_debugs_a_failure
from ..support.reconnecting import (
    LONG,
    as_owner,
    left_running,
    listed,
    on_reconnecting_backends,
    until_none_is_left,
)
from ..support.specs import BUBBLEWRAP, on_containers
from ..support.terminal import Terminal
from ..support.waiting import have_ended

# Each command takes a second to start, and the backend makes no difference to most.
on_one_backend = pytest.mark.parametrize(
    "spec", [pytest.param(BUBBLEWRAP, id="bubblewrap", marks=pytest.mark.bubblewrap)]
)


@on_reconnecting_backends
@pytest.mark.slow("prime")
async def test_exec_passes_stdio_and_leaves_the_sandbox_running(spec, lingering, runtime):
    name = await left_running(lingering, env={"A": "a"}, keep_on_error=LONG)
    data = bytes(range(256)) * 10_000
    script = 'cat; echo "$A $B $PWD $(id -un)" >&2; sleep 600 >/dev/null 2>&1 & echo $! > p; exit 7'
    options = ("--user", "nobody", "--cwd", "/tmp", "--env", "B=b=c", "--set", "start_timeout=99")
    options += ("--on", spec.type) * ar.backend_class(spec.type).billed
    done = runtime("exec", name, *options, "--", "sh", "-c", script, input=data, code=7)
    assert (done.stdout, done.stderr) == (data, b"a b=c /tmp nobody\n")
    done = runtime("exec", name, "--on", spec.type, "-u", "no-such-user", "--", "true", code=125)
    assert (b"no-such-user" in done.stderr, b"is kept" in done.stderr) == (True, False)
    async with await as_owner(spec, name) as rt:
        assert not await have_ended(rt, (await rt.read_text("/tmp/p")).strip())


@on_reconnecting_backends
async def test_a_failure_is_debugged_as_the_guide_shows(plain, tmp_path):
    await check_the_command_line_debugs_a_failure(plain, tmp_path)


@on_one_backend
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["int", "term"])
async def test_an_interrupt_ends_the_command_and_not_the_sandbox(spec, lingering, number):
    name = await left_running(lingering)
    command = [sys.executable, "-m", "anyruntime", "exec", name, "--on", spec.type, "--"]
    with subprocess.Popen(
        [*command, "sh", "-c", "echo $$; exec sleep 600"],
        stdin=PIPE,
        stdout=PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        pid = process.stdout.readline().decode().strip()
        assert pid.isdigit()
        process.send_signal(number)
        assert process.wait() == 128 + number
    async with await ar.connect(spec, name) as rt:
        assert (rt.is_owner, await have_ended(rt, pid)) == (True, True)


@on_one_backend
async def test_attach_opens_a_shell_beside_a_living_owner(spec, plain):
    def type_in(name):
        with Terminal("attach", name, "--on", spec.type) as terminal:
            terminal.type(b"stty size | tee size\n", until=b"30 100")
            terminal.type(b"exit 3\n", until=b"exit")
            assert terminal.cli.wait(60) == 3

    async with ar.create(plain) as rt:
        await asyncio.to_thread(type_in, rt.name)
        assert await rt.read_text("size") == "30 100\n"


@on_one_backend
async def test_cp_copies_into_a_folder_or_to_a_new_name(spec, lingering, runtime, tmp_path):
    def cp(source, target, *more, code=0):
        return runtime("cp", "--on", spec.type, str(source), str(target), *more, code=code)

    (tree := tmp_path / "a:tree").mkdir()
    (tree / "file").write_text("content")
    (out := tmp_path / "out").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    async with ar.create(lingering) as rt:
        await rt.shell(f"mkdir -p links logs; ln -s {elsewhere} links/logs; : > logs/planted")
        await rt.detach()
    cp(f"{tree}/", f"{rt.name}:/tmp", "--user", "nobody")
    cp(tree / "file", f"{rt.name}:renamed")
    cp(f"{rt.name}:/tmp/a:tree", out)
    cp(f"{rt.name}:renamed", out / "again")
    assert (out / "a:tree" / "file").read_text() == (out / "again").read_text() == "content"
    cp(f"{rt.name}:links/.", out)
    assert b"is a link" in cp(f"{rt.name}:logs", out, code=1).stderr
    assert ((out / "logs").is_symlink(), os.listdir(elsewhere)) == (True, [])
    async with await ar.connect(spec, rt.name) as again:
        assert (await again.shell("stat -c %U /tmp/a:tree/file")).stdout == "nobody\n"


@on_containers()
async def test_ls_filters_by_label_and_rm_goes_on_after_a_failure(plain, lingering, runtime):
    ours = f"test={plain.labels['test']}"
    kept = await left_running(lingering, labels={**plain.labels, "task": "a=\x1b"})
    async with ar.create(plain) as rt:
        rows = [line.split() for line in runtime("ls", "--label", ours).stdout.decode().split("\n")]
        assert {row[1]: row[-2:] for row in rows[1:-1]} == {
            kept: ["yes", f"task=a=\\x1b,{ours}"],
            rt.name: ["no", ours],
        }
        done = runtime("ls", plain.type, "--json", "--label", ours, "--label", "task")
        (found,) = json.loads(done.stdout)["sandboxes"]
        assert (found["name"], found["lingers"]) == (kept, True)
        assert "anyruntime.key" not in found["labels"]
        assert len(await listed(plain)) == 2
        short_id = rt.id if rt.id == rt.name else rt.id[:12]
        done = runtime("rm", kept, "nothing", short_id, rt.name, code=1)
        assert done.stdout.decode() == f"Removed {kept}.\nRemoved {rt.name}.\n"
        assert b"No sandbox 'nothing'" in done.stderr
        await until_none_is_left(plain)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("args", "code", "advice"),
    [
        (["exec", "nothing", "--", "true"], 125, "unavailable (docker"),
        (["exec", "box", "--set", "env.A=b", "--", "true"], 2, "keeps its own 'env'"),
        (["exec", "box", "--env", "A", "--", "true"], 2, "NAME=VALUE"),
        (["attach", "box"], 2, "runtime exec"),
        (["cp", "a", "./b:c"], 2, "Exactly one"),
        (["rm", "box", "--on", "docker"], 1, "cannot be used"),
        (["ls", "--label", "=a"], 2, "KEY=VALUE"),
    ],
    ids=lambda value: "-".join(value[:3]) if isinstance(value, list) else "",
)
def test_a_mistake_is_explained(runtime, no_engine, args, code, advice):
    assert advice in runtime(*args, code=code).stderr.decode()
