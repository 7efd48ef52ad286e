import functools
import subprocess
import sys

import pytest

from anyruntime._linux.id_mapping import IdMapping
from anyruntime._store.store import Store

from ..support.registry import Settings
from .fake_registry import FakeRegistry


@functools.cache
def _has_namespaces():
    command = [*IdMapping.current().as_root(), "true"]
    return sys.platform == "linux" and not subprocess.run(command, capture_output=True).returncode


@pytest.fixture
async def store(tmp_path, monkeypatch):
    """A store of the test's own, which child processes use too."""
    if not _has_namespaces():
        pytest.skip("the store needs Linux, and root or user namespaces")
    monkeypatch.setenv("ANYRUNTIME_STORE_DIR", str(tmp_path / "store"))
    monkeypatch.delenv("DOCKER_DEFAULT_PLATFORM", raising=False)
    store = Store(IdMapping.current())
    yield store
    await store.remove_tree(tmp_path / "store")


@pytest.fixture
def settings(tmp_path, monkeypatch):
    return Settings(tmp_path / "docker", monkeypatch)


@pytest.fixture
async def serve(settings, monkeypatch):
    """Starts registries on loopback. Retries do not pause."""
    monkeypatch.setattr("anyruntime._images.pulls._FIRST_PAUSE", 0)
    started = []

    async def serve(tls=None):
        started.append(FakeRegistry())
        return await started[-1].start(tls)

    yield serve
    for registry in started:
        await registry.close()


@pytest.fixture
async def registry(serve):
    return await serve()


@pytest.fixture
def outside(tmp_path):
    """A folder beside the store, which nothing may touch."""
    (folder := tmp_path / "outside").mkdir()
    (folder / "secret").write_text("of the host")
    return folder
