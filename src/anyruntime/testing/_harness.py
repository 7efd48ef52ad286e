"""A second harness, in a child process that a check may kill.

The config may hold secrets, so it travels on the child's stdin. The child stops its sandbox and
exits when that closes, which also covers the death of this process.
"""

from __future__ import annotations

import asyncio
import json
import os
import pickle
import socket
import sys
import tempfile
from contextlib import suppress

from .._channel.process_link import ProcessLink
from .._core.config import RuntimeConfig
from .._core.errors import ConfigError, printable
from .._core.factory import backend_class, create, register_backend
from .._core.inventory import list_sandboxes
from .._core.runtime import Runtime
from .._core.tasks import as_tasks
from ._check import CheckFailed, Skipped

_IS_CHILD = "ANYRUNTIME_CHECK_HARNESS"
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
_CANNOT_LOAD = "another process cannot load it. Move its classes to the top level of a module"
_SECONDS_TO_STOP = 120.0


def cannot_run_in_a_child(rt: Runtime) -> str | None:
    """Say why another process could not load this runtime's backend, if it could not."""
    if _IS_CHILD in os.environ:  # Otherwise each child would start another.
        return "importing its module runs the checks"
    backend = backend_class(rt.config.type)
    try:
        pickle.dumps((backend, rt.config))
    except Exception:
        return _CANNOT_LOAD
    return _CANNOT_LOAD if "__main__" in (backend.__module__, type(rt.config).__module__) else None


class Harness(ProcessLink):
    """The link to the child. It replies with its sandbox's name, and again once its job runs."""

    _unread = b""

    @classmethod
    async def spawn(cls, temp_folder: str) -> Harness:
        env = {**os.environ, "TMPDIR": temp_folder, _IS_CHILD: "1"}
        return await cls.open([sys.executable, "-c", _PROGRAM, *sys.path], env=env, cwd=".")

    async def start(self, config: RuntimeConfig, job: list[str], key_folder: str) -> str:
        """Have the child start a sandbox and a job in it. Return the sandbox's name at once."""
        self.write(pickle.dumps((backend_class(config.type), config, job, key_folder)))
        reply = await self._read_reply()
        if "error" in reply:
            raise Skipped(f"{_CANNOT_LOAD} ({reply['error']})")
        return reply["name"]

    async def wait_until_started(self) -> None:
        if error := (await self._read_reply()).get("error"):
            raise CheckFailed(f"in a second harness, start raised {error}")

    async def stop(self) -> None:
        """Give the child time to stop its sandbox, and then end it."""
        self.close()
        await self.wait(_SECONDS_TO_STOP)
        await self.end()

    async def _read_reply(self) -> dict[str, str]:
        while b"\n" not in self._unread:
            if not (data := await self.read()):
                said = printable(self.diagnostics(), 500)
                raise CheckFailed(f"the second harness exited. {said}")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))


def main() -> None:
    """Run the child's side."""
    parent = socket.socket(fileno=os.dup(0))
    with open(os.devnull, "r+b") as null:  # What a backend prints must not pass for a reply.
        for descriptor in (0, 1, 2):
            os.dup2(null.fileno(), descriptor)
    try:
        # A module may run an event loop when it is imported, so ours begins only after that.
        backend, config, job, key_folder = pickle.load(parent.makefile("rb"))
        with suppress(ConfigError):  # A built-in backend needs no registering.
            register_backend(config.type, backend)
        rt = create(config)
    except (Exception, SystemExit) as error:
        _reply(parent, error=_describe(error))
    else:
        _reply(parent, name=rt.name)
        asyncio.run(_hold_sandbox(parent, rt, job, key_folder))


async def _hold_sandbox(parent: socket.socket, rt: Runtime, job: list[str], keys: str) -> None:
    async def start() -> None:
        try:
            # A client may write its keys to temporary files on first use, and SIGKILL would leave
            # them. So its first use is made with a temporary folder that the parent removes.
            tempfile.tempdir = keys
            await list_sandboxes(rt.config)
            tempfile.tempdir = None
            await rt.start()
            await rt.start_job(job)
        except Exception as error:
            _reply(parent, error=_describe(error))
        else:
            _reply(parent)

    parent.setblocking(False)
    async with as_tasks(start()):
        with suppress(ConnectionError):  # The parent sends no more, so this waits for its end.
            await asyncio.get_running_loop().sock_recv(parent, 1)
    await rt.stop()


def _reply(parent: socket.socket, **fields: str) -> None:
    with suppress(ConnectionError):
        parent.sendall(json.dumps(fields).encode() + b"\n")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {printable(str(error), 500)}"
