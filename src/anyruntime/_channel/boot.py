"""Sending the guest's modules to a bare Python, so that nothing is installed in the sandbox."""

from __future__ import annotations

import marshal
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path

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

_IMPORTER = """
class Importer:
    def find_spec(self, name, path=None, target=None):
        if name in SOURCES:
            return type(sys.__spec__)(name, self, is_package=name == "guest")
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        name = module.__name__
        code = COMPILED.pop(name, None) or compile(SOURCES[name], name, "exec", optimize=2)
        exec(code, vars(module))
sys.meta_path.insert(0, Importer())
from guest.server import main
SOURCES.clear()
"""
_HELLO = framing.frame(0, framing.HELLO)


class NoUsablePython(StartFailed):
    """The Python that was started cannot run the guest. The message is the cause alone."""


class SilentExit(NoUsablePython):
    """Nothing was said, as when the stream is cut or the Python is killed."""


@cache
def guest_sources() -> dict[str, str]:
    return {
        f"guest.{path.stem}".removesuffix(".__init__"): path.read_text(encoding="utf-8")
        for path in sorted(Path(framing.__file__).parent.glob("*.py"))
    }


def import_guest_source() -> str:
    """A program that imports the guest and all that it needs."""
    return f"import sys\nCOMPILED = {{}}\nSOURCES = {guest_sources()!a}\n{_IMPORTER}"


@cache
def _boot_input() -> bytes:
    """The guest, also as bytecode for a Python of our own version, which then compiles nothing."""
    compiled = marshal.dumps(
        {
            name: compile(source, name, "exec", dont_inherit=True, optimize=2)
            for name, source in guest_sources().items()
        }
    )
    program = f"""
import marshal, sys, _frozen_importlib_external as bytecode
data = sys.stdin.buffer.read({len(compiled)})
COMPILED = marshal.loads(data) if bytecode.MAGIC_NUMBER == {MAGIC_NUMBER!r} else {{}}
del data
SOURCES = {guest_sources()!a}
{_IMPORTER}
main()"""
    return loader_input(program) + compiled


def loader_input(program: str) -> bytes:
    return b"%d\n%b" % (len(data := program.encode()), data)


def last_words(link: Link) -> str:
    last_line = link.diagnostics().strip().rpartition("\n")[2]
    return printable(last_line, 300) or "it exited without a word"


async def boot(link: Link) -> None:
    """Start the guest on a link whose far end runs LOADER, unless that has been done."""
    if link._booted:
        return
    link.write(_boot_input())
    received = b""
    while len(received) < len(_HELLO) and _HELLO.startswith(received):
        if not (data := await link.read()):
            raise (NoUsablePython if link.diagnostics() else SilentExit)(last_words(link))
        received += data
    if received != _HELLO:
        text = printable(received[:200].decode(errors="replace"))
        raise NoUsablePython(f"it wrote to stdout in place of the guest: {text}")
    link._booted = True
