"""The released API does not shrink, and the test of that can fail."""

import pickle
import shutil
from pathlib import Path

import pytest

import anyruntime as ar

from . import record

RELEASED = record.loads(record.RECORD.read_text())


@pytest.mark.lengthy
def test_all_that_was_released_is_still_there():
    now = record.current()
    assert record.breaks(RELEASED, now) == []
    assert record.loads(record.dumps(now)) == now


@pytest.mark.lengthy
def test_damage_to_a_copy_of_the_package_is_noticed(tmp_path, monkeypatch):
    package = shutil.copytree(Path(ar.__file__).parent, tmp_path / "anyruntime")
    with open(package / "__init__.py", "a") as file:
        file.write(DAMAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    broken = {line.partition(" was ")[0] for line in record.breaks(RELEASED, record.current())}
    assert broken >= {
        "list_snapshots",
        "AuthError",
        "Runtime.read_text",
        "sync.Runtime.read_text",
        "PodmanRuntime.read_text",
        "DockerRuntime._expose_publicly",
        "Result.ok",
        "runtime gc --dry-run",
        "json gc",
    }


DAMAGE = """
import json as _json, typer as _typer

async def _read_text(self, file): ...

__all__.remove("list_snapshots")
AuthError.__bases__ = (SandboxError,)
Runtime.read_text = _read_text
del Runtime._expose_publicly, Result.ok

def _option(*names, real=_typer.Option, **options):
    return real(*names, hidden="--dry-run" in names, **options)

def _dumps(value, real=_json.dumps, **options):
    if isinstance(value, dict):
        value = {key: value[key] for key in value if key != "dry_run"}
    return real(value, **options)

_typer.Option, _json.dumps = _option, _dumps
"""


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("f", "def(a, b)", "def(b, a)"),
        ("f", "def(a)", "def(renamed)"),
        ("f", "def(a)", "def(*, a)"),
        ("f", "def(a)", "def(a, /)"),
        ("f", "def(a)", "def(a, b)"),
        ("f", "def(a)", "def(a, *, b)"),
        ("f", "def(a, b=1)", "def(a, c=1, b=1)"),
        ("f", "def(*, a=1)", "def()"),
        ("f", "def(a=...)", "def(a)"),
        ("f", "def(a=1)", "def(a=2)"),
        ("f", "def(**options)", "def()"),
        ("f", "def()", "async def()"),
        ("C.f", "def()", "exists"),
        ("C._hook", "def(request)", "def(request, more=None)"),
        ("C", "class A B", "class B"),
        ("C", "same as A", "class A"),
        ("C requires", "only _start", "only _start _pause"),
        ("C.cpus", "option=None", "option=1"),
        ("C.env", "option=...", "option"),
        ("C.image", "option", "exists"),
        ("Capability.PTY", "value 'pty'", "value 'tty'"),
        ("runtime ls --json", "switch", "takes a value"),
        ("json ls", "keys sandboxes version", "keys boxes version"),
    ],
)
def test_a_change_that_breaks_a_caller_is_reported(key, old, new):
    assert record.breaks({key: old}, {key: new}) == [f"{key} was `{old}`, and is `{new}`"]


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("f", "def(a)", "def(a, b=1, *, c=2)"),
        ("f", "def(a, *, b)", "def(a=1, b=2)"),
        ("f", "def(**options)", "def(*, size=1, **rest)"),
        ("C.__init__", "def(a)", "def(a, b=1)"),
        ("C", "class A", "class New A"),
        ("C requires", "only _start _stop", "only _start"),
        ("C.image", "option", "option=None"),
        ("json ls", "keys version", "keys more version"),
    ],
)
def test_growth_is_allowed(key, old, new):
    assert record.breaks({key: old}, {key: new, "new": "exists"}) == []


def test_released_pickles_of_configs_and_snapshots_load():
    stored = pickle.loads(Path(__file__).with_name("released.pickle").read_bytes())
    assert len(stored) == 5
    for backend, (config, snapshot, blocking) in stored.items():
        assert config == ar.create(backend, name="kept", env={"A": "b"}).config
        assert (snapshot.type, snapshot.id, blocking.source) == (backend, "s", "a")
        assert ar.backend_class(backend) is pickle.loads(pickle.dumps(snapshot))._class
        assert snapshot._config == config
