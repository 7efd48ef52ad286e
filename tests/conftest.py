import functools
import os
import tempfile

import docker
import pytest

import anyruntime as ar
from anyruntime.testing._matrix import _why_unavailable

from .support import leaks
from .support.engine_proxy import EngineProxy
from .support.harness import Harness
from .support.images import DerivedImages
from .support.specs import DOCKER


@functools.cache
def _why_no_docker():
    return _why_unavailable(ar.create(DOCKER))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("docker") and (reason := _why_no_docker()):
            item.add_marker(pytest.mark.skip(reason=f"docker: {reason}"))


@pytest.fixture(scope="session", autouse=True)
def scratch_root():
    """A temporary folder of this run's own, so that other programs' sandboxes stay out of it."""
    # Short, because the path of a unix socket must be.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder := os.path.realpath(folder))
        patch.setattr(tempfile, "tempdir", folder)
        ar.sync.list_sandboxes("subprocess")  # The facade's one loop lasts as long as we do.
        yield folder


@pytest.fixture(scope="session")
def engine():
    """The Docker SDK, as a witness that shares no code with the backend."""
    client = docker.from_env(timeout=120)
    yield client
    client.close()


@pytest.fixture(autouse=True)
def leaves_nothing(request, scratch_root):
    engine = (
        request.getfixturevalue("engine") if request.node.get_closest_marker("docker") else None
    )
    before = leaks.snapshot(scratch_root, engine)
    yield
    assert leaks.snapshot(scratch_root, engine) - before == set()


@pytest.fixture
async def proxy():
    async with EngineProxy() as proxy:
        yield proxy


@pytest.fixture
def derive(engine):
    with DerivedImages(engine) as images:
        yield images.derive


@pytest.fixture
async def harness():
    """Starts Python programs that use the library, and ends them after the test."""
    started = []

    def start(program, **env):
        started.append(Harness(program, env))
        return started[-1]

    yield start
    for harness in started:
        await harness.close()
