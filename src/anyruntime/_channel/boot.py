"""Sending the guest's modules to a bare Python, so that nothing is installed in the sandbox.

The harness sends bytecode: the magic number of a Python, then a marshalled map of module names to
code. A Python with another magic number asks for the sources, and may be told to send back the
bytecode that it makes of them. Such bytecode is untrusted, so it is passed on and never loaded.
"""

from __future__ import annotations

import marshal
from collections.abc import Hashable
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType

from .._core.errors import StartFailed, printable
from .._guest import framing
from .link import Link

# It gives up if nobody speaks, as happens when the engine restarts a container.
LOADER = (
    "import sys,select;r=sys.stdin.buffer;"
    "sys.version_info<(3,7) and sys.exit('Python is older than 3.7');"
    "select.select([r],[],[],300)[0] and exec(r.read(int(r.readline())))"
)
PYTHON_OPTIONS = ("-I", "-S", "-B", "-X", "utf8")

_RECEIVE = """
import gc, marshal, sys
gc.disable()  # The guest turns it on again. Its imports make no garbage.
from _frozen_importlib_external import MAGIC_NUMBER
data = sys.stdin.buffer.read({size})
if data.startswith(MAGIC_NUMBER):
    modules = marshal.loads(memoryview(data)[len(MAGIC_NUMBER) :])
else:
    print(end={sources_wanted!a}, flush=True)
    exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
del data
"""
_COMPILE = """
modules = {{name: compile(text, name, "exec", optimize=2) for name, text in {sources!a}.items()}}
"""
_SEND_BACK = """
data = MAGIC_NUMBER + marshal.dumps(modules)
sys.stdout.buffer.write(len(data).to_bytes(4, "big") + data)
sys.stdout.buffer.flush()
"""
_IMPORT = """
exec(modules.pop("guest.importer"), {"modules": modules})
from guest.server import main
"""
_REQUIRE_SAFE = "from guest.door_python import exit_unless_safe; exit_unless_safe()\n"
_SOURCES_WANTED = framing.frame(0, framing.OPEN)
_HELLO = framing.frame(0, framing.HELLO)
_NO_WORD = "it exited without a word"

# The guest's bytecode takes about 300 KiB.
_LARGEST_BYTECODE = 1024 * 1024
_MOST_CACHED = 64
# This holds what sandboxes have compiled. The entry that was used last comes last.
_cached_bytecode: dict[Hashable, bytes] = {}


class NoUsablePython(StartFailed):
    """The Python that was started cannot run the guest. The message is the cause alone."""


class SilentExit(NoUsablePython):
    """Nothing was said, as when the stream is cut or the Python is killed."""


def _guest_files() -> dict[str, Path]:
    return {
        f"guest.{path.stem}".removesuffix(".__init__"): path
        for path in sorted(Path(framing.__file__).parent.glob("*.py"))
    }


@cache
def guest_sources() -> dict[str, str]:
    return {name: path.read_text(encoding="utf-8") for name, path in _guest_files().items()}


@cache
def import_guest_source() -> str:
    """A program that imports the guest and all that it needs."""
    return _COMPILE.format(sources=guest_sources()) + _IMPORT


@cache
def _own_bytecode() -> bytes:
    """It comes from `__pycache__`, as compiling it would hold up a process's first start."""
    modules = {}
    for name, path in _guest_files().items():
        code = SourceFileLoader(name, str(path)).get_code(name)
        assert code
        modules[name] = _with_filename(code, name)
    return MAGIC_NUMBER + marshal.dumps(modules)


def _with_filename(code: CodeType, name: str) -> CodeType:
    """A sandbox is not to learn the harness's paths."""
    constants = (_with_filename(c, name) if type(c) is CodeType else c for c in code.co_consts)
    return code.replace(co_filename=name, co_consts=tuple(constants))


def _boot_input(bytecode: bytes | None = None, needs_door: bool = False) -> bytes:
    bytecode = bytecode or _own_bytecode()
    receive = _RECEIVE.format(size=len(bytecode), sources_wanted=_SOURCES_WANTED.decode())
    return loader_input(f"{receive}{_IMPORT}{_REQUIRE_SAFE * needs_door}main()") + bytecode


@cache
def _sources_input(send_back: bool) -> bytes:
    return loader_input(_COMPILE.format(sources=guest_sources()) + _SEND_BACK * send_back)


def loader_input(program: str) -> bytes:
    return b"%d\n%b" % (len(data := program.encode()), data)


def last_words(link: Link) -> str:
    last_line = link.diagnostics().strip().rpartition("\n")[2]
    return printable(last_line, 300) or _NO_WORD


async def boot(link: Link, cache_key: Hashable = None, needs_door: bool = False) -> None:
    """Start the guest on a link whose far end runs LOADER, unless that has been done.

    What its Python compiles is given to later ones that have the same `cache_key`, if there is one.
    With `needs_door`, a root guest's Python is unusable if another user could change it.
    """
    if link._booted:
        return
    replies, bytecode = _Replies(link), _cached_bytecode.get(cache_key)
    link.write(_boot_input(bytecode, needs_door))
    if await replies.one_of(_HELLO, _SOURCES_WANTED) == _SOURCES_WANTED:
        link.write(_sources_input(send_back=cache_key is not None))
        if cache_key is not None:
            size = int.from_bytes(await replies.take(4), "big")
            if size > _LARGEST_BYTECODE:
                raise NoUsablePython("it wrote to stdout in place of the guest")
            bytecode = await replies.take(size)
        await replies.one_of(_HELLO)
    replies.check_no_more()
    link._booted = True
    if bytecode:
        _remember(cache_key, bytecode)


def _remember(key: Hashable, bytecode: bytes) -> None:
    _cached_bytecode.pop(key, None)
    _cached_bytecode[key] = bytecode
    for oldest in list(_cached_bytecode)[:-_MOST_CACHED]:  # Another thread may be here too.
        _cached_bytecode.pop(oldest, None)


class _Replies:
    """Reads what a Python writes until its guest is up. Anything else raises NoUsablePython."""

    def __init__(self, link: Link) -> None:
        self._link, self._received = link, bytearray()

    async def one_of(self, *expected: bytes) -> bytes:
        while not (found := next(filter(self._received.startswith, expected), None)):
            if not any(reply.startswith(self._received) for reply in expected):
                self.check_no_more()
            await self._receive()
        return await self.take(len(found))

    async def take(self, size: int) -> bytes:
        while len(self._received) < size:
            await self._receive()
        taken, self._received = self._received[:size], self._received[size:]
        return bytes(taken)

    def check_no_more(self) -> None:
        if self._received:
            text = printable(self._received[:200].decode(errors="replace"))
            raise NoUsablePython(f"it wrote to stdout in place of the guest: {text}")

    async def _receive(self) -> None:
        if not (data := await self._link.read()):
            words = last_words(self._link)
            raise (SilentExit if words == _NO_WORD else NoUsablePython)(words)
        self._received += data
