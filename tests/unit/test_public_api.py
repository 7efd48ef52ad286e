"""The package's surface, and what its layers may import."""

import ast
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import anyruntime as ar
import anyruntime.backends
from anyruntime._core.errors import printable

SOURCE = Path(ar.__file__).parent


def test_the_public_names_are_those_in_all():
    assert all(hasattr(ar, name) for name in ar.__all__)
    public = {name for name in dir(ar) if name[0].isalpha()}
    assert public - {"adapters", "backends", "mcp", "pool", "scripts", "sync", "testing"} == set(
        ar.__all__
    )


def test_type_checkers_and_programs_see_the_same_names(tmp_path):
    for number, package in enumerate((ar, anyruntime.backends)):
        program = f"from {package.__name__} import *\nprint({', '.join(package.__all__)})"
        (tmp_path / f"program{number}.py").write_text(program)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "."]
    checked = subprocess.run(mypy, cwd=tmp_path, capture_output=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_importing_loads_no_library():
    program = "import sys, anyruntime; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"anyruntime", "docker", "pydantic", "rich", "typer"} & set(loaded) == {"anyruntime"}


@pytest.mark.parametrize("backend", ar.backend_names())
def test_an_unstarted_runtime_loads_no_http_client(backend):
    program = f"import sys, anyruntime; anyruntime.create({backend!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert f"anyruntime.backends.{backend}" in loaded
    assert not {"aiohttp", "httpcore", "httpx"} & set(loaded)


def imports(package):
    for path in (SOURCE / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield "." * node.level + (node.module or "").split(".")[0]
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)


def test_the_guest_and_the_core_stand_alone():
    outside = {name for name in imports("_guest") if name not in sys.stdlib_module_names}
    assert {name.startswith(".") and not name.startswith("..") for name in outside} == {True}
    assert [name for name in imports("_core") if name.startswith(("..", "anyruntime"))] == []


@pytest.mark.parametrize(
    "error",
    [
        ar.SandboxGone("message", "idle"),
        ar.CommandTimeout("message", ar.Result(137, b"out")),
        ar.CommandFailed("message", ar.Result(1)),
        ar.AuthError("message"),
    ],
    ids=repr,
)
def test_errors_cross_between_processes(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "message", vars(error))
    assert isinstance(copy, ar.SandboxError)


def test_untrusted_text_cannot_drive_a_terminal():
    assert printable("a\x1b[2J\r\u202e\x9bé\nb") == r"a\x1b[2J\r\u202e\x9bé" + "\nb"


@pytest.mark.parametrize("name", ar.sync.__all__)
def test_the_blocking_api_can_be_handed_to_another_process(name):
    assert pickle.loads(pickle.dumps(getattr(ar.sync, name))) is getattr(ar.sync, name)
