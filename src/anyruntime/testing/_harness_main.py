"""The program of the second harness. `_harness.py` starts it, and sends it requests.

Each request and each reply is one line of JSON.
"""

from __future__ import annotations

import ast
import asyncio
import io
import json
import pickle
import socket
import symtable
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .._core.errors import ConfigError, printable
from .._core.factory import create, register_backend
from .._core.inventory import list_sandboxes
from .._core.owner import Owner
from .._core.runtime import Runtime

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Assign, ast.AnnAssign)
_IMPORTS = (ast.Import, ast.ImportFrom)


def main(descriptor: int) -> None:
    """Answer requests until the parent closes the socket."""
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    # A module may run an event loop when it is imported, so ours begins only after that.
    for line in connection.makefile("rb"):
        action, arguments = json.loads(line)
        if action == "owner":
            _reply(connection, "ok", Owner.current().label())
            continue
        try:
            rt = _create(**arguments)
        except Exception as error:
            _reply(connection, "unloadable", _describe(error))
        else:
            _reply(connection, "ok", rt.name)
            asyncio.run(_hold_sandbox(rt, connection))
        return


def _reply(connection: socket.socket, outcome: str, value: object) -> None:
    with suppress(ConnectionError):
        connection.sendall(json.dumps([outcome, value]).encode() + b"\n")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {printable(str(error))}"


def _create(
    pickled: str, files: dict[str, str], argv: list[str], owner_label: str | None
) -> Runtime:
    sys.argv = argv
    backend, config = _Unpickler(bytes.fromhex(pickled), files).load()
    with suppress(ConfigError):  # A built-in backend needs no registering.
        register_backend(config.type, backend)
    if owner := Owner.from_label(owner_label or ""):
        Owner.current = classmethod(lambda _: owner)  # type: ignore[assignment, method-assign]
    return create(config)


async def _hold_sandbox(rt: Runtime, connection: socket.socket) -> None:
    async def answer(action: str, arguments: dict[str, Any]) -> None:
        try:
            value = await (_start(rt, **arguments) if action == "start" else rt.alive())
        except Exception as error:
            _reply(connection, "error", _describe(error))
        else:
            _reply(connection, "ok", value)

    reader, _writer = await asyncio.open_unix_connection(sock=connection)
    answers = []
    try:
        while line := await reader.readline():  # The end must be noticed during a start too.
            answers.append(asyncio.create_task(answer(*json.loads(line))))
    finally:
        for task in answers:
            task.cancel()
        await asyncio.gather(*answers, return_exceptions=True)
        await rt.stop()


async def _start(rt: Runtime, job: list[str], folder: str) -> None:
    # A client may write its keys to temporary files on first use, and SIGKILL would leave them.
    # So its first use is made with a temporary folder that the parent removes.
    tempfile.tempdir = folder
    await list_sandboxes(rt.config)
    tempfile.tempdir = None
    await rt.start()
    if job:
        await rt.start_job(job)


class _Unpickler(pickle.Unpickler):
    """Also finds the classes of a script, and of a test module that has no importable name."""

    def __init__(self, data: bytes, files: dict[str, str]) -> None:
        super().__init__(io.BytesIO(data))
        self._files = files

    def find_class(self, module: str, name: str) -> Any:
        if module not in self._files:
            return super().find_class(module, name)
        if module == "__main__":
            _define_from_script(self._files[module], name.partition(".")[0])
        elif module not in sys.modules:
            _import(module, self._files[module])
        return attrgetter(name)(sys.modules[module])


def _import(name: str, file: str) -> None:
    try:
        import_module(name)
    except ModuleNotFoundError:
        spec = spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _define_from_script(file: str, name: str) -> None:
    """Run only the script's imports, and the definitions that `name` depends on.

    The rest of a script may start sandboxes or run the probe, and must not happen twice.
    """
    if getattr(sys.modules["__main__"], "__file__", None) != file:
        sys.modules["__main__"] = ModuleType("__main__")
        sys.modules["__main__"].__file__ = file
    namespace = vars(sys.modules["__main__"])
    script = ast.parse(Path(file).read_bytes(), file)
    needed, chosen = {name}, set[ast.stmt]()
    names = {node: _global_names(node) for node in script.body}
    unchosen = {node for node in script.body if isinstance(node, _DEFINITIONS)}
    while more := {node for node in unchosen if names[node].bound & (needed - namespace.keys())}:
        chosen, unchosen = chosen | more, unchosen - more
        needed.update(*(names[node].read for node in more))
    script.body = [node for node in script.body if node in chosen or isinstance(node, _IMPORTS)]
    exec(compile(script, file, "exec", dont_inherit=True), namespace)
    for bound, _ in names.values():
        if missing := (bound & needed) - namespace.keys():
            raise ImportError(f"{file} must define {min(missing)} outside any block")


class _Names(NamedTuple):
    bound: set[str]
    read: set[str]


def _global_names(statement: ast.stmt) -> _Names:
    """Return the global names that a top-level statement binds, and those that it reads."""
    top = symtable.symtable(ast.unparse(statement), "<script>", "exec")
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    read, tables = set(), [top]
    for table in tables:
        tables.extend(table.get_children())
        read |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return _Names(bound, read)
