"""Finding a Python for the guest: the image's own, or else a copy of that of `guest_image`."""

from __future__ import annotations

import asyncio
import base64
import re
import zlib
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar, TypeVar

from .._channel.boot import (
    PYTHON_OPTIONS,
    NoUsablePython,
    boot,
    guest_sources,
    import_guest_source,
    last_words,
)
from .._channel.link import Link
from .._core.errors import StartFailed
from .._guest.framing import DOOR_PYTHON

T = TypeVar("T")

_LONGEST_PREAMBLE = 8192

# Finding out that an image has no usable Python costs a failed start, so the reason is kept.
_why_unusable: dict[Hashable, str] = {}


@dataclass(frozen=True)
class GuestPython:
    """The Python that runs the guest: the image's own, or a copy that is mounted at `folder`."""

    is_copy: bool = False

    folder: ClassVar[str] = "/.anyruntime"

    @property
    def argv(self) -> tuple[str, ...]:
        """What starts it. A copy goes through its own loader, and needs nothing of the image."""
        at = self.folder
        copy = (f"{at}/loader", "--library-path", f"{at}/shared", f"{at}/bin/python3")
        return copy if self.is_copy else ("python3",)

    def argv_later(self, *, as_root: bool) -> tuple[str, ...]:
        """What starts it once commands have run, any of which could have planted a `python3`."""
        return (DOOR_PYTHON,) if as_root and not self.is_copy else self.argv

    def command(self, program: str) -> tuple[str, ...]:
        """The command that runs this source code, whatever the image's variables say."""
        return (*self.argv, *PYTHON_OPTIONS, "-c", program)

    @staticmethod
    @cache
    def copy_program() -> str:
        """Source code to run in `guest_image`. It fills `folder`, and then prints a word.

        It is compressed, so that it fits in one argument of `command`.
        """
        copying = copier_program("copy_for_guest", GuestPython.folder)
        return _packed(f"{import_guest_source()}{copying}\nprint('copied')")

    @staticmethod
    @cache
    def vm_copy_program(folder: str) -> str:
        """Source code that copies the Python which runs it to `folder`, in a VM.

        The copy has only what the guest needs. Start it as
        `FOLDER/loader --library-path FOLDER/shared FOLDER/bin/guest`.
        """
        return _packed(import_guest_source() + copier_program("copy_for_vm", folder))

    @staticmethod
    def hiding_program() -> str:
        """Source code that hides a Python of the backend's own from `pkill python`."""
        return f"{guest_sources()['guest.kernel']}\nrename_process()\nhide_from_commands()"


def _packed(source: str) -> str:
    packed = base64.b64encode(zlib.compress(source.encode(), 9))
    return f"import binascii, zlib; exec(zlib.decompress(binascii.a2b_base64({packed!r})))"


def copier_program(function: str, folder: str) -> str:
    """Return source code that calls a function of _copy_python.py, to fill this folder."""
    source = Path(__file__).with_name("_copy_python.py").read_text(encoding="utf-8")
    return f"exec({source!a})\n{function}({folder!a})"


async def with_guest_python(
    launch: Callable[[GuestPython], Awaitable[T]], *, image: str, guest_image: str, key: Hashable
) -> T:
    """Await `launch` with the image's Python and, if that raises NoUsablePython, with a copy.

    `key` identifies the image's content, so that later starts go straight to the copy. The two
    names are for the StartFailed that is raised if neither Python serves.
    """
    why = _why_unusable.get(key)
    if why is None:
        try:
            return await launch(GuestPython())
        except NoUsablePython as error:
            why = str(error)
    try:
        launched = await launch(GuestPython(is_copy=True))
    except NoUsablePython as error:
        raise StartFailed(
            f"The image {image} has no usable Python ({why}), and none could be lent from "
            f"{guest_image} ({str(error).rstrip('.')}). Either install Python 3.7 or newer in "
            "the image, or set `guest_image` to an image that has it."
        ) from None
    _why_unusable[key] = why
    return launched


async def boot_guest(
    link: Link,
    *,
    sandbox: str,
    timeout: float,
    preamble: bytes | None = None,
    cache_key: Hashable = None,
    needs_door: bool = False,
) -> tuple[bytes, ...]:
    """Start the guest within `_connect`, to learn whether this Python will do.

    Raises NoUsablePython if it will not, and StartFailed after `timeout` seconds. `preamble` is a
    pattern for what the Python prints first, up to a NUL. Its groups are returned.

    With a `cache_key`, a Python of another version than ours compiles the guest only once. Later
    sandboxes with that key run its bytecode, so the key must cover all that the first could run or
    read: the image's content, mounts and variables. Give none if a user's code may have run.

    With `needs_door`, a Python that runs as root will not do if another user could change it.
    """
    try:
        async with asyncio.timeout(timeout):
            groups = () if preamble is None else await _read_preamble(link, preamble)
            await boot(link, cache_key, needs_door)
    except TimeoutError:
        raise StartFailed(
            f"The Python of sandbox {sandbox} gave no answer in {timeout:g} s. "
            "Raise `start_timeout` or `cpus`, or check the image's python3."
        ) from None
    return groups


async def _read_preamble(link: Link, pattern: bytes) -> tuple[bytes, ...]:
    received = b""
    while b"\0" not in received and len(received) < _LONGEST_PREAMBLE:
        if not (data := await link.read()):
            raise NoUsablePython(last_words(link))
        received += data
    if not (found := re.fullmatch(pattern + rb"\0", received)):
        raise NoUsablePython("it wrote to stdout in place of the guest")
    return found.groups()


def blames_program(message: str, program: str) -> bool:
    """Whether an OCI runtime's error says that a container's program cannot be found or run."""
    name = re.escape(program)
    wordings = (
        rf'"{name}\\*"',  # runc and gVisor. An engine may escape the quotes.
        rf"`{name}`",  # crun.
        r"\bopen executable: ",  # Older releases of crun, for a file that cannot be run.
        rf"failed to load (\S*/)?{name}: ",  # gVisor, for the same.
    )
    return bool(re.search("|".join(wordings), message))
