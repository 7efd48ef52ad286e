import fcntl
import functools
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import docker
import hypothesis
import pytest

import anyruntime as ar
from anyruntime.testing._matrix import _why_unavailable

from .prime_standin.fixtures import (  # noqa: F401
    prime,
    prime_server,
    simulated_prime,
    simulated_prime_server,
)
from .support import leaks, servers
from .support.engine_proxy import EngineProxy
from .support.engines import current_engine, running_engine
from .support.harness import Harness
from .support.images import DerivedImages
from .support.internet import Internet
from .support.specs import BUBBLEWRAP, DOCKER
from .support.waiting import until

# Where `make` installs Compose, on a machine that has none.
os.environ["PATH"] += f"{os.pathsep}{Path(__file__).parents[1] / '.tools/compose/bin'}"
# No test meets a Podman of the user's own. `make test-podman` starts one, and names its folder.
PODMAN_FOLDER = os.environ.get("ANYRUNTIME_TEST_PODMAN")
os.environ["CONTAINER_HOST"] = f"unix://{PODMAN_FOLDER or Path(__file__).parent}/podman.sock"
# As a glob, because the `collect_ignore` of that folder's conftest.py would hide ours.
collect_ignore_glob = [] if PODMAN_FOLDER else ["podman/test_sandboxes.py"]
collect_ignore = ["engines/test_conformance.py"]  # `make test-engines` names it.

# Every run draws the same examples, and none fails for being slow on a busy machine.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


@functools.cache
def _why_not(mark):
    needs = frozenset({ar.Capability.COMPOSE}) if mark == "compose" else None
    return _why_unavailable(ar.create(BUBBLEWRAP if mark == "bubblewrap" else DOCKER), needs)


def _runs_alone(item):
    return bool(item.get_closest_marker("alone") or "builder" in item.fixturenames)


def _takes_the_dns_port(item):
    return "outside_turn" in item.fixturenames


def _spread(items, is_chosen):
    """Puts the chosen far apart in the first half, so that no worker waits for another's."""
    chosen = [item for item in items if is_chosen(item)]
    items[:] = [item for item in items if not is_chosen(item)]
    for number, item in enumerate(chosen):
        items.insert(number * len(items) // (2 * len(chosen)), item)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--quick", action="store_true", help="only short tests that need no engine or download"
    )


def _marks(item):
    return {mark.name for mark in item.iter_markers()}


def _is_slow(item):
    return any(not slow.args or {*slow.args} & _marks(item) for slow in item.iter_markers("slow"))


def _is_quick(item):
    # Even the stand-in for Prime that runs nothing takes seconds to start.
    needs_more = _marks(item) & {"docker", "compose", "prime", "prime_live", "wheels", "lengthy"}
    needs_more |= _marks(item) & {"bubblewrap"}
    return not (needs_more or "framework" in item.fixturenames or _is_slow(item))


@pytest.hookimpl(tryfirst=True)  # Before -m is applied.
def pytest_collection_modifyitems(config, items):
    # The longest first, and last those for which the other workers must stop.
    items.sort(key=lambda item: (_runs_alone(item), not item.get_closest_marker("timeout")))
    _spread(items, _takes_the_dns_port)
    for item in items:
        # The sandboxes of Prime's stand-in are containers.
        if {"prime", "main_engine", "start_engine"} & {*item.fixturenames}:
            item.add_marker(pytest.mark.docker)
        if {"prime", "simulated_prime"} & {*item.fixturenames}:
            item.add_marker(pytest.mark.prime)
        if _is_slow(item) and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))
        marks = _marks(item)
        # Where there is no Compose, that mark is of the check that it is refused.
        refuses_compose = marks & {"subprocess", "bubblewrap"}
        for mark in ("docker", "bubblewrap", *(() if refuses_compose else ("compose",))):
            if mark in marks and (reason := _why_not(mark)):
                item.add_marker(pytest.mark.skip(reason=f"{mark}: {reason}"))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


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


@pytest.fixture(scope="session")
def main_engine():
    """The throwaway engine that the tests run on, for those that need its registry or gVisor."""
    return current_engine() or pytest.skip("needs the engine of tests/engines/run.sh")


@pytest.fixture
def start_engine():
    """Starts more engines for one test. It takes the arguments of `running_engine`."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(running_engine(*args, **kwargs))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A readers-writer lock between workers. The turnstile keeps a writer from starving."""
    with open(__file__) as lock, Path(__file__).with_name("__init__.py").open() as turnstile:
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        fcntl.flock(lock, fcntl.LOCK_EX if _runs_alone(item) else fcntl.LOCK_SH)
        fcntl.flock(turnstile, fcntl.LOCK_UN)
        return (yield)


@pytest.fixture(autouse=True)
def leaves_nothing(request, scratch_root, caplog):
    engine = (
        request.getfixturevalue("engine") if request.node.get_closest_marker("docker") else None
    )
    if request.node.get_closest_marker("prime_standin"):
        request.getfixturevalue("prime")
    before = leaks.snapshot(scratch_root, engine)
    yield
    leaks.wait_for_removals()
    leaks.wait_for_watchdogs(scratch_root, before)
    left = leaks.snapshot(scratch_root, engine) - before
    records = [*caplog.get_records("call"), *caplog.get_records("teardown")]
    assert not left, f"{left} stayed. The log ends: {[r.getMessage() for r in records[-3:]]}"


@pytest.fixture(scope="session")
def warm_folder(tmp_path_factory):
    """One cache of installs for all workers: it is made to be shared."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if base.name.startswith("popen") else base) / "warm"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
async def proxy():
    async with EngineProxy() as proxy:
        yield proxy


@pytest.fixture
def internet(monkeypatch):
    return Internet(monkeypatch)


@pytest.fixture
def outside_turn():
    """Only one server at a time can have port 53 of the network's gateway."""
    with open(servers.__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
async def outside(engine, outside_turn):
    async with ar.create(DOCKER):  # It makes the network that the server is beyond.
        server = servers.Outside(engine)
    try:
        await until(server.lines)
        yield server
    finally:
        server.remove()


@pytest.fixture
def derive(engine):
    with DerivedImages(engine) as images:
        yield images.derive


@pytest.fixture
def mark(engine):
    """A label for a Dockerfile or its base. What the library builds with it is removed."""
    label = f"built-for-test={os.urandom(6).hex()}"
    yield label
    leaks.wait_for_removals()
    for image in engine.images.list(filters={"label": label}):
        for name in image.tags or [image.id]:
            if name.startswith(("anyruntime-build:", "sha256:")):  # A base is its maker's.
                engine.images.remove(name)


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
