"""What a sandbox with `linger` must do on any backend, for those that need a setup of their own."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

import pytest

import anyruntime as ar

from .cli import runtime
from .servers import echo, serving, serving_files
from .specs import source_of
from .terminal import Terminal
from .waiting import exists, have_ended, until

_HOLD = """
from pathlib import PosixPath
async def main():
    async with ar.create({spec}, **{options!r}) as rt:
        job = await rt.shell("sleep 600 > /dev/null 2>&1 & echo $!", check=True)
        print(rt.name, job.stdout.strip())
        await asyncio.to_thread(sys.stdin.readline)
        try:
            await rt.run(["true"])
        except ar.SandboxError as error:
            print(type(error).__name__)
asyncio.run(main())
"""
_ECHO = "import socket, sys; s = socket.create_connection((sys.argv[1], int(sys.argv[2])))\n"
_ECHO += "s.send(b'hello'); print(s.recv(5).decode())"


async def held_by_another_process(harness, spec, **options):
    """Return a harness, the name of its sandbox, and the id of a process that runs there."""
    program = harness(_HOLD.format(spec=source_of(spec), options=options))
    return program, *(await program.line()).split()


async def names(spec):
    return [found.name for found in await ar.list_sandboxes(spec)]


def caretakers():
    """Those of this worker and its harnesses. They are nobody's children, but have its TMPDIR."""
    found, ours = [], os.fsencode(f"TMPDIR={os.environ['TMPDIR']}")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cmdline").read_bytes().endswith(b"watchdog_main.py\0now\0"):
                found += [process.name] * (ours in (process / "environ").read_bytes().split(b"\0"))
    return found


async def until_removed(spec, name):
    """A caretaker whose engine went first would go on asking it for as long as `linger`."""

    async def is_removed():
        return name not in await names(spec)

    await until(is_removed)
    await until(lambda: not caretakers())


async def check_another_process_carries_on(harness, spec):
    """The first harness is killed. Its watchdog, `gc` and a visitor all spare the sandbox."""
    options = {"linger": 600, "env": {"GREETING": "hello"}, "workdir": "/tmp/work"}
    first, name, job = await held_by_another_process(harness, spec, **options)
    async with await ar.connect(spec, name) as visitor:
        assert not (visitor.is_owner or await have_ended(visitor, job))
    await first.kill()
    assert name not in [found.name for found in await ar.gc(spec, dry_run=True)]
    async with await ar.connect(spec, name) as rt:
        assert rt.is_owner
        assert not await have_ended(rt, job)
        assert (await rt.shell("echo $GREETING $PWD")).stdout == "hello /tmp/work\n"
        await rt.write_text("note", "")
        await rt.detach()
    await until(caretakers)
    async with await ar.connect(spec, name) as rt:
        assert rt.is_owner
        assert await exists(rt, "note")
    await until_removed(spec, name)
    await first.close()


async def check_unclaimed_ones_go(harness, spec):
    """No `gc` runs. One harness is killed, and the other lets go and lives on."""
    killed, name, _ = await held_by_another_process(harness, spec, linger=1)
    async with ar.create(spec, linger=1) as rt:
        assert {name, rt.name} <= {*await names(spec)}
        await killed.kill()
        await rt.detach()
    for each in (name, rt.name):
        await until_removed(spec, each)
    await killed.close()
    with pytest.raises(ar.SandboxGone):
        await ar.connect(spec, name)


async def check_the_command_line_debugs_a_failure(spec, folder):
    """This is the guide's example, with the options that the error's note gives."""
    with pytest.raises(ZeroDivisionError) as caught:
        async with ar.create(spec, keep_on_error=600, env={"A": "a"}) as rt:
            await rt.write_text("log", "failed")
            raise ZeroDivisionError
    name, *where = shlex.split(re.search("`runtime attach (.*?)`", caught.value.__notes__[0])[1])
    data = bytes(range(256)) * 4000
    script = 'cat; echo "$A $(id -un)" >&2; exit 7'
    done = runtime(
        "exec", name, *where, "-u", "nobody", "--", "sh", "-c", script, input=data, code=7
    )
    assert (done.stdout, done.stderr) == (data, b"a nobody\n")
    (folder / "patch").write_bytes(data)
    runtime("cp", *where, f"{folder}/patch", f"{name}:")
    with Terminal("attach", name, *where) as terminal:
        terminal.type(b"cat patch >> log; stty size\n", until=b"30 100")
        terminal.type(b"exit 3\n", until=b"exit")
        assert terminal.cli.wait(60) == 3
    runtime("cp", *where, f"{name}:log", str(folder))
    assert (folder / "log").read_bytes() == b"failed" + data
    assert runtime("rm", name, *where).stdout.decode() == f"Removed {name}.\n"
    await until_removed(spec, name)


async def has_route(rt):
    return "eth" in (await rt.run(["cat", "/proc/net/dev"], check=True)).stdout


async def check_the_route_holds(spec):
    async with ar.create(spec, linger=600, network="open") as rt:
        assert await has_route(rt)
        await rt.set_network("none")
        await rt.detach()
    async with await ar.connect(spec, rt.name, network="open") as rt, serving(echo) as port:
        assert (rt.network_policy, await has_route(rt)) == ("none", False)
        async with await rt.reach_host(port) as inside:
            argv = ["python3", "-c", _ECHO, inside.host, str(inside.port)]
            assert (await rt.run(argv)).stdout == "hello\n"
        await rt.set_network("open")
        await rt.detach()
    async with await ar.connect(spec, rt.name) as rt:
        assert (rt.network_policy, await has_route(rt)) == ("open", True)
        await rt.set_network("none")
        assert not await has_route(rt)
    await until_removed(spec, rt.name)


async def check_the_door_is_roots(rt):
    """The default user is an ordinary one. A file in /dev could redirect the door's Python."""
    look = "ls /dev/.anyruntime-door/socket"
    assert (await rt.shell(look, user="0")).ok
    for script in (look, "touch /dev/pyvenv.cfg"):
        assert "Permission denied" in (await rt.shell(script)).stderr


async def check_a_list_of_hosts_holds(spec, folder):
    """The list that counts after a `connect` is the latest, and not the first."""

    async def reached(rt):
        urls = [f"127.0.0.1:{port}/f" for port in (kept, dropped)]
        fetched = [await rt.run(["curl", "-s", "--noproxy", "", url]) for url in urls]
        return [result.stdout == "content" for result in fetched]

    (folder / "f").write_text("content")
    with serving_files(folder) as kept, serving_files(folder) as dropped:
        rules = [f"127.0.0.1:{port}" for port in (kept, dropped)]
        async with ar.create(spec, linger=600, network=ar.Network(allow=rules)) as rt:
            assert await reached(rt) == [True, True]
            await rt.set_network(ar.Network(allow=rules[:1]))
            await rt.detach()
        async with await ar.connect(spec, rt.name) as rt:
            assert await reached(rt) == [True, False]
            await rt.set_network("none")
            assert await reached(rt) == [False, False]
    await until_removed(spec, rt.name)
