"""Work of every kind on a sandbox whose stream is cut again and again. All of it must be exact."""

import asyncio
import inspect
import itertools
import logging
import random
import shutil
from collections import Counter
from contextlib import contextmanager

from anyruntime._core.tasks import gather_or_cancel

from .servers import connected, echo, serving

_ECHO_SERVER = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    while True:
        with server.accept()[0] as caller:
            while data := caller.recv(65536):
                caller.sendall(data)
"""
_ECHO_CLIENT = """
import socket, sys, threading
peer = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def send():
    peer.sendall(sys.stdin.buffer.read())
    peer.shutdown(socket.SHUT_WR)
threading.Thread(target=send).start()
while data := peer.recv(65536):
    sys.stdout.buffer.write(data)
"""


class Resumes(logging.Handler):
    """Counts how often the library says that it has resumed the stream of one sandbox."""

    def __init__(self, name):
        super().__init__()
        self._name, self.count, self._changed = name, 0, asyncio.Event()

    def emit(self, record):
        if self._name in (text := record.getMessage()) and "has been resumed" in text:
            self.count += 1
            self._changed.set()

    async def after(self, cut):
        """Call `cut`, which may be a coroutine function, and wait until the stream is resumed."""
        self._changed.clear()
        await _call(cut)
        try:
            await asyncio.wait_for(self._changed.wait(), 90)
        except TimeoutError:
            raise AssertionError("the cut hit no live stream, or that was not resumed") from None


@contextmanager
def resumes_of(rt):
    logger, resumes = logging.getLogger("anyruntime"), Resumes(rt.name)
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(resumes)
    try:
        yield resumes
    finally:
        logger.removeHandler(resumes)
        logger.setLevel(level)


async def _call(function):
    if inspect.isawaitable(outcome := function()):
        await outcome


def _same(got, expected, what):
    """A plain assert would have pytest compare megabytes."""
    if got != expected:
        pairs = enumerate(zip(got, expected, strict=False))
        at = next((at for at, (one, other) in pairs if one != other), "the end")
        raise AssertionError(f"{what}: {len(got)} bytes for {len(expected)}, wrong from {at}")


def _files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class _Work:
    """Each public method does one round of one kind of work, and checks it."""

    def __init__(self, rt, folder, largest, exposed, reached):
        self._rt, self._folder, self._largest = rt, folder, largest
        self._exposed, self._reached = exposed, reached

    def _data(self, rng, share=1):
        return rng.randbytes(rng.randint(1, self._largest // share))

    async def counter(self, rng, number):
        """A command that ran twice, or never, would show in every later one."""
        result = await self._rt.shell(f"echo {number} >> counted; cat counted; exit {number % 100}")
        assert result.stdout.split() == [str(each) for each in range(number + 1)]
        assert result.exit_code == number % 100

    async def streams(self, rng, number):
        data, script = self._data(rng), "tee copy; tail -c 70000 copy >&2"
        result = await self._rt.shell(script, input=data, max_output=None, check=True)
        _same(result.stdout_bytes, data, "stdout")
        _same(result.stderr_bytes, data[-70000:], "stderr")

    async def file(self, rng, number):
        await self._rt.write_bytes("file", data := self._data(rng))
        _same(await self._rt.read_bytes("file"), data, "a file")

    async def tree(self, rng, number):
        sent, back = self._folder / "sent", self._folder / "back"
        for index in range(8):
            (path := sent / f"folder-{index % 3}" / str(index)).parent.mkdir(0o755, True, True)
            path.write_bytes(self._data(rng, share=8))
        await self._rt.upload(sent, "tree")
        await self._rt.download("tree", back)
        expected, got = _files_in(sent), _files_in(back)
        assert got.keys() == expected.keys()
        for name, data in expected.items():
            _same(got[name], data, f"{name} of a tree")
        shutil.rmtree(back)

    async def expose(self, rng, number):
        async with connected(self._exposed) as (reader, writer):
            writer.write(data := self._data(rng))
            writer.write_eof()
            _same(await reader.read(), data, "an exposed port")

    async def reach_host(self, rng, number):
        argv = ["python3", "-IS", "-c", _ECHO_CLIENT, self._reached.host, str(self._reached.port)]
        data = self._data(rng)
        result = await self._rt.run(argv, input=data, max_output=None, check=True)
        _same(result.stdout_bytes, data, "a port of the host")


KINDS = ("counter", "streams", "file", "tree", "expose", "reach_host")


async def work_through_cuts(rt, cut, folder, *, cuts=200, seed=0, largest=700_000, kinds=KINDS):
    """Keep all `kinds` of work going on a started runtime until `cuts` cuts have been resumed.

    `cut()` ends every stream to the sandbox, and may be a coroutine function. Some further cuts,
    which are not counted, fall while the stream is being resumed. The sandbox needs `python3`, and
    `folder` is an empty one on the host. Returns how many rounds of each kind met a cut.
    """
    rounds_hit, is_over = Counter(), asyncio.Event()

    async def cut_twice(delay):
        await _call(cut)
        count = resumes.count
        await asyncio.sleep(delay)
        if resumes.count == count:
            await _call(cut)

    async def keep_cutting(rng):
        for _ in range(cuts):
            if rng.random() < 0.5:  # Otherwise the cut may fall in the replay of the last one.
                assert await rt.alive()
            await asyncio.sleep(rng.uniform(0, 0.03))
            delay, is_double = rng.uniform(0, 0.1), rng.random() < 0.1
            await resumes.after(lambda d=delay, two=is_double: cut_twice(d) if two else cut())
        is_over.set()

    async def keep_working(kind, rng):
        for number in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            before = resumes.count
            await getattr(work, kind)(rng, number)
            rounds_hit[kind] += resumes.count > before

    async with (
        serving(echo) as host_port,
        await rt.reach_host(host_port) as reached,
        await rt.spawn(["python3", "-IS", "-c", _ECHO_SERVER]) as server,
        await rt.expose(int(await anext(server.stdout))) as exposed,
    ):
        work = _Work(rt, folder, largest, exposed, reached)
        with resumes_of(rt) as resumes:
            working = [keep_working(kind, random.Random(f"{seed} {kind}")) for kind in kinds]
            await gather_or_cancel([*working, keep_cutting(random.Random(seed))])
        assert server.returncode is None, "a process did not outlive the cuts"
    assert resumes.count >= cuts
    assert all(rounds_hit[kind] for kind in kinds), f"some work met no cut: {rounds_hit}"
    return rounds_hit
