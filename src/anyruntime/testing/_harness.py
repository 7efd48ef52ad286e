"""A second harness, in a child process that a check may kill.

The config may hold secrets, so it travels on a private socket. The child stops its sandbox and
exits when that socket closes, which also covers the death of this process.
"""

from __future__ import annotations

import asyncio
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from .._core.config import RuntimeConfig
from .._core.errors import printable
from .._core.factory import backend_class
from .._core.runtime import Runtime
from .._core.tasks import uninterrupted
from ._check import CheckFailed, Skipped

_IS_CHILD = "ANYRUNTIME_CHECK_HARNESS"
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {__package__}._harness_main import main; main(int(sys.argv[1]))"
)
_SECONDS_TO_STOP = 120.0


def cannot_run_in_a_child(rt: Runtime) -> str | None:
    """Say why another process could not load this runtime's backend, if it could not."""
    if _IS_CHILD in os.environ:  # Otherwise each child would start another.
        return "importing its module runs the checks"
    try:
        pickle.dumps((backend_class(rt.config.type), rt.config))
    except Exception:
        return "another process cannot load it. Define its classes at the top level of a module"
    if not all(_source_files(rt.config).values()):
        return "another process cannot load it. Define its classes in a file"
    return None


def _source_files(config: RuntimeConfig) -> dict[str, str | None]:
    """Return the file of each module that defines the backend's class or its config's."""
    names = (backend_class(config.type).__module__, type(config).__module__)
    files = {name: getattr(sys.modules[name], "__file__", None) for name in names}
    return {name: None if file == "<stdin>" else file for name, file in files.items()}


class Harness:
    """The parent's end of the child process. Get one from `child_harness`."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self._process, self._folder = process, folder
        self.sandbox_name: str | None = None
        """It is known before the sandbox starts, so that a failed start can be cleaned up."""

    async def owner_label(self) -> str:
        """Return the label that names the child as an owner."""
        return str(await self._ask("owner"))

    async def start(
        self, config: RuntimeConfig, job: Sequence[str] = (), owner_label: str | None = None
    ) -> None:
        """Have the child start a sandbox, and run `job` in the background there.

        With `owner_label`, the sandbox is labelled as that owner's instead of the child's.
        """
        self.sandbox_name = await self._ask(
            "create",
            pickled=pickle.dumps((backend_class(config.type), config)).hex(),
            files=_source_files(config),
            argv=sys.argv,
            owner_label=owner_label,
        )
        await self._ask("start", job=list(job), folder=str(self._folder))

    async def sandbox_is_alive(self) -> bool:
        return bool(await self._ask("alive"))

    async def kill(self) -> None:
        """Send SIGKILL to the child alone, and wait for its end."""
        self._process.kill()
        await self._exit()

    async def _ask(self, action: str, **arguments: object) -> Any:
        line = b""
        with suppress(ConnectionError):
            self._writer.write(json.dumps([action, arguments]).encode() + b"\n")
            line = await self._reader.readline()
        if not line:
            output = (self._folder / "output").read_text(errors="replace")
            raise CheckFailed(f"the second harness exited: {printable(output, 500)}")
        outcome, value = json.loads(line)
        if outcome == "unloadable":
            raise Skipped(f"another process cannot load it ({printable(value, 500)})")
        if outcome == "error":
            raise CheckFailed(f"in a second harness, {action} raised {value}")
        return value

    async def _exit(self) -> None:
        while self._process.poll() is None:
            await asyncio.sleep(0.01)

    async def _close(self, connection: socket.socket) -> None:
        with suppress(OSError):  # Unlike a close, this works even if a fork holds the socket.
            connection.shutdown(socket.SHUT_RDWR)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exit(), _SECONDS_TO_STOP)
        await self.kill()
        if hasattr(self, "_writer"):
            self._writer.close()
            with suppress(ConnectionError):
                await self._writer.wait_closed()


@asynccontextmanager
async def child_harness(*, own_temp_folder: bool = False) -> AsyncIterator[Harness]:
    """Run a child process for the length of the block.

    With `own_temp_folder`, all of its temporary files are removed afterwards. Otherwise it shares
    this process's temporary folder, where a backend may keep the records that it lists.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        temp_folder = folder if own_temp_folder else tempfile.gettempdir()
        with theirs, open(Path(folder, "output"), "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TMPDIR": temp_folder, _IS_CHILD: "1"},
                start_new_session=True,  # Ctrl-C must not interrupt its clean-up.
            )
        harness = Harness(process, Path(folder))
        try:
            harness._reader, harness._writer = await asyncio.open_unix_connection(sock=ours)
            yield harness
        finally:
            await uninterrupted(harness._close(ours))
