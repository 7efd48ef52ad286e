"""The contestants' processes, which are told in turn what to measure."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager

from ..support.frameworks import ENVIRONMENTS, sealed_environment
from ..support.packages import ROOT
from .image import image_with_swe_rex
from .store import bubblewrap_on

DOCKER, BUBBLEWRAP, FLOOR = "Our Docker", "Our bubblewrap", "Floor"
OURS = (DOCKER, BUBBLEWRAP)
# Each peer's module under contestants/, and its package, after which its environment is named.
PEERS = {
    "docker SDK": ("sdk", "docker"),
    "verifiers": ("verifiers_docker", "verifiers"),
    "SWE-ReX": ("swe_rex", "swe-rex"),
}
REMOVAL_SECONDS = 60


def python_of(package):
    return ENVIRONMENTS / package / "bin" / "python"


def version_of(package, environment=None):
    program = f"from importlib.metadata import version; print(version({package!r}))"
    argv = [python_of(environment or package), "-c", program]
    return subprocess.check_output(argv, text=True).strip()


def peer_versions():
    return ", ".join(f"{name} {version_of(package)}" for name, (_, package) in PEERS.items())


class Arena:
    def __init__(self, engine, image, workers, bubblewrap):
        """`bubblewrap` is that backend's config, or None where it cannot run."""
        self._engine, self._image, self._workers = engine, image, workers
        self._bubblewrap = bubblewrap
        self._containers_of_others = self._containers()
        self.names = [*workers]
        self.ours = [name for name in OURS if name in workers]

    def sampler(self, name, workload, sandbox=None, **arguments):
        """`sandbox` holds options for the contestant, and `arguments` are for the workload."""
        sandbox = sandbox or {}
        if name == BUBBLEWRAP:
            image, store = self._bubblewrap.image, str(self._bubblewrap.store)
            sandbox = {"backend": "bubblewrap", "image": image, "store": store, **sandbox}
        request = {"workload": workload, "sandbox": sandbox, "arguments": arguments}

        async def sample():
            await asyncio.sleep(0)  # Asking blocks, so this is where Ctrl-C takes effect.
            return self._ask(name, request)

        return sample

    def then_empty(self, sampler):
        """A stop may return before the engine is done, which must not slow the next in turn."""

        async def sample():
            value = await sampler()
            await self._until_empty()
            return value

        return sample

    async def clear(self):
        for name in self._workers:
            self._ask(name, None)
        await self._until_empty()

    def _ask(self, name, request):
        worker = self._workers[name]
        print(json.dumps(request), file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            sys.exit(f"{name} failed at {request}. Its error is above.")
        return json.loads(answer)

    def _containers(self):
        listed = self._engine.api.containers(all=True, filters={"ancestor": self._image})
        return {container["Id"][:12] for container in listed}

    async def _until_empty(self):
        """Our own workers answer only once their removals in the background have ended."""
        if self._bubblewrap and (left := [*self._bubblewrap.store.glob("*/*/sandboxes/*")]):
            sys.exit(f"The folders of sandboxes were left: {' '.join(map(str, left))}")
        deadline = time.monotonic() + REMOVAL_SECONDS
        while left := self._containers() - self._containers_of_others:
            if time.monotonic() > deadline:
                sys.exit(f"Containers were left. To remove them: docker rm -f {' '.join(left)}")
            await asyncio.sleep(0.05)


@asynccontextmanager
async def open_arena(engine):
    image = image_with_swe_rex(engine)
    async with bubblewrap_on(image) as bubblewrap:
        with _workers(image, OURS if bubblewrap else [DOCKER]) as workers:
            yield Arena(engine, image, workers, bubblewrap)


@contextmanager
def _workers(image, ours):
    programs = {
        **dict.fromkeys(ours, (sys.executable, "ours")),
        **{name: (python_of(package), module) for name, (module, package) in PEERS.items()},
        FLOOR: (sys.executable, "floor"),
    }
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        workers = {}
        for name, (python, module) in programs.items():
            workers[name] = subprocess.Popen(
                [python, "-m", f"{__package__}.worker", module, image],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=ROOT,
                env=sealed_environment(home),
                start_new_session=True,  # Ctrl-C must not cut its cleaning up short.
            )
            stack.callback(workers[name].communicate)
        yield workers
