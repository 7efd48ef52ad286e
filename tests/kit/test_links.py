"""The links of the kit, and its choice of a Python."""

import asyncio
import random
import signal
import socket
import subprocess
import sys

import pytest

import anyruntime as ar
from anyruntime._kit.guest_python import copier_program
from anyruntime.backends import (
    GuestPython,
    MessageLink,
    NoUsablePython,
    ProcessLink,
    StreamLink,
    boot_guest,
    with_guest_python,
)

from ..support.specs import DOCKER


async def test_a_process_link_carries_both_ways_and_reaps_its_child():
    link = await ProcessLink.open(["sh", "-c", "echo warning >&2; cat; exit 3"])
    link.write(b"hello")
    assert (await link.read(), link.diagnostics()) == (b"hello", "warning\n")
    assert await link.wait(0.01) is None
    await link.end(timeout=60)
    assert link.process.returncode == 3


async def test_a_child_that_ignores_its_end_is_killed():
    link = await ProcessLink.open(["sh", "-c", "trap '' TERM; echo ready; exec sleep 600"])
    assert await link.read() == b"ready\n"
    await link.end(timeout=0.01)
    assert await link.wait(60) == -signal.SIGKILL


@pytest.mark.parametrize("on_start", [None, pytest.fail])
async def test_a_missing_program_is_an_error(on_start):
    with pytest.raises(FileNotFoundError):
        await ProcessLink.open(["/nonexistent"], on_start=on_start)
    await asyncio.sleep(0)


async def test_a_child_that_a_thread_starts_is_handed_over_despite_a_cancellation(monkeypatch):
    loop, links, popen = asyncio.get_running_loop(), [], subprocess.Popen

    def cancel_then_start(*args, **options):
        asyncio.run_coroutine_threadsafe(cancel(), loop).result(30)
        return popen(*args, **options)

    async def cancel():
        opening.cancel()

    monkeypatch.setattr(subprocess, "Popen", cancel_then_start)
    opening = asyncio.create_task(ProcessLink.open(["cat"], on_start=links.append))
    await asyncio.wait([opening])
    (link,) = links
    await link.end()
    assert (opening.cancelled(), link.process.returncode) == (True, 0)


def test_a_fork_waits_while_a_thread_starts_a_child():
    """It would otherwise hold the pipe through which Popen learns that the child has begun."""
    program = """if True:
        import asyncio, os, subprocess, threading, time
        from anyruntime.backends import ProcessLink
        fork_exec, has_pipe = subprocess._fork_exec, threading.Event()

        def slowly(*args):
            has_pipe.set()
            time.sleep(0.3)
            return fork_exec(*args)

        async def main():
            opening = asyncio.create_task(ProcessLink.open(["cat"], on_start=id))
            while not has_pipe.is_set():
                await asyncio.sleep(0.001)
            reader, writer = os.pipe()
            if not (child := os.fork()):
                os.close(writer)
                os._exit(len(os.read(reader, 1)))
            print(bool((await asyncio.wait([opening], timeout=20))[0]))
            os.close(writer)
            os.waitpid(child, 0)
            await (await opening).end()

        subprocess._fork_exec = slowly
        asyncio.run(main())
    """
    assert subprocess.check_output([sys.executable, "-c", program]) == b"True\n"


async def stream_pairs():
    return [await asyncio.open_unix_connection(sock=end) for end in socket.socketpair()]


async def test_a_stream_link_may_read_one_socket_and_write_another():
    (down, down_peer), (up, up_peer) = await stream_pairs(), await stream_pairs()
    link = StreamLink(down[0], up[1])
    for word in (b"one", b"two"):
        down_peer[1].write(word)
        assert await link.read() == word
    for _, writer in (down, down_peer, up, up_peer):
        writer.close()
        await writer.wait_closed()


async def test_a_stream_link_goes_on_reading_from_the_reader_that_it_was_given():
    ours, theirs = await stream_pairs()
    link = StreamLink(*ours)
    theirs[1].write(b"first")
    assert await link.read() == b"first"
    ours[0].feed_eof()
    assert await link.read() == b""
    for _, writer in (ours, theirs):
        writer.close()
        await writer.wait_closed()


class Recorder(MessageLink):
    def __init__(self, breaks_after=float("inf")):
        super().__init__(max_message=10)
        self.sent, self.breaks_after, self.is_released = [], breaks_after, False

    async def read(self):
        return b""

    async def _send(self, data):
        await asyncio.sleep(0)
        if len(self.sent) >= self.breaks_after:
            raise ConnectionError
        self.sent.append(data)

    async def _release(self):
        self.is_released = True


@pytest.mark.parametrize("seed", range(5))
async def test_messages_are_bounded_and_in_order(seed):
    chance, link = random.Random(seed), Recorder()
    pieces = [chance.randbytes(chance.randrange(40)) for _ in range(50)]
    for piece in pieces:
        link.write(piece)
        if chance.random() < 0.5:
            await link.drain()
    while sum(map(len, link.sent)) < sum(map(len, pieces)):
        await asyncio.sleep(0)
    link.close()
    await link.sending
    assert (b"".join(link.sent), max(map(len, link.sent))) == (b"".join(pieces), 10)
    assert link.is_released


async def test_a_failed_send_closes_the_link_and_wakes_its_writer():
    link = Recorder(breaks_after=1)
    link.write(bytes(100))
    await link.drain()
    await asyncio.wait([link.sending])
    assert (link.sent, link.is_released) == ([bytes(10)], True)


async def test_the_copy_is_used_only_where_needed_and_then_at_once():
    tried = []

    async def launch(works, python):
        tried.append(python.is_copy)
        if python.is_copy not in works:
            raise NoUsablePython(f"{python.argv[0]} is missing")
        return python

    async def start(key, *works):
        names = {"image": "task", "guest_image": "spare", "key": key}
        return await with_guest_python(lambda python: launch(works, python), **names)

    has_python, lacks_python = object(), object()
    assert await start(has_python, False, True) == GuestPython()
    with pytest.raises(ar.StartFailed, match=r"task has no.*python3 is missing.*spare.*loader is"):
        await start(lacks_python)
    for _ in range(2):
        assert await start(lacks_python, True) == GuestPython(is_copy=True)
    assert tried == [False, False, True, False, True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="it takes /proc")
def test_a_copy_that_lacks_a_module_is_not_marked_whole(tmp_path):
    program = "import json; json.__file__ = '/zipped/json.py'\n"
    program += copier_program("copy_for_guest", str(tmp_path))
    copying = subprocess.run([sys.executable, "-ISc", program], capture_output=True, text=True)
    assert copying.returncode == 1
    assert "/zipped/json.py" in copying.stderr
    assert (tmp_path / "loader.draft").exists()
    assert not (tmp_path / "loader").exists()


@pytest.mark.docker
async def test_a_python_is_copied_as_the_guide_says():
    async with ar.create(DOCKER, tmpfs=GuestPython.folder) as rt:
        await rt.run(GuestPython().command(GuestPython.copy_program()), check=True)
        shown = await rt.run(GuestPython(is_copy=True).command("import os; print(os.__file__)"))
        assert shown.stdout.startswith(f"{GuestPython.folder}/"), shown.stderr
        await rt.run(GuestPython(is_copy=True).command(GuestPython.hiding_program()), check=True)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("import sys; sys.exit('too old')", "too old"),
        ("print('a banner', end='\\0', flush=True); input()", "wrote to stdout"),
    ],
)
async def test_a_python_that_cannot_run_the_guest_says_why(program, words):
    link = await ProcessLink.open([sys.executable, "-c", program])
    with pytest.raises(NoUsablePython, match=words):
        await boot_guest(link, sandbox="it", timeout=120, preamble=rb"(\d+)")
    await link.end()
