"""`prime` and `simulated_prime`: a stand-in with the SDK aimed at it. Import all four fixtures."""

import contextlib
import os
from pathlib import Path

import pytest

from anyruntime.sync import _wrapper

from .client import StandIn


@contextlib.contextmanager
def _aimed_at(standin, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_CONFIG", os.environ.get("DOCKER_CONFIG", str(Path.home() / ".docker")))
        for name in ("PRIME_CONTEXT", "PRIME_TEAM_ID"):
            patch.delenv(name, raising=False)
        for name, value in standin.env(home).items():
            patch.setenv(name, value)
        patch.setenv("no_proxy", os.environ["NO_PROXY"])  # Where both are set, this one wins.
        yield


async def _run_a_command():
    from prime_sandboxes import AsyncSandboxClient, CreateSandboxRequest

    async with AsyncSandboxClient() as client:
        request = CreateSandboxRequest(name="warm-up", docker_image="anyruntime-test:debian")
        sandbox = await client.create(request)
        await client.execute_command(sandbox.id, "true")


def _serve(simulated, home):
    with StandIn(simulated) as standin:
        # The SDK's HTTP library keeps descriptors for the process, and for each living loop.
        with _aimed_at(standin, home):
            _wrapper.call(_run_a_command())
        standin.reset()
        yield standin


def _lend(standin, home):
    with _aimed_at(standin, home):
        yield standin
    left = standin.sandboxes(), standin.networks(), standin.checkpoints()
    standin.reset()
    assert left == ([], [], [])


@pytest.fixture(scope="session")
def prime_server(tmp_path_factory):
    yield from _serve(False, tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def simulated_prime_server(tmp_path_factory):
    yield from _serve(True, tmp_path_factory.mktemp("home"))


@pytest.fixture
def prime(prime_server, tmp_path_factory):
    yield from _lend(prime_server, tmp_path_factory.mktemp("home"))


@pytest.fixture
def simulated_prime(simulated_prime_server, tmp_path_factory):
    yield from _lend(simulated_prime_server, tmp_path_factory.mktemp("home"))
