"""A backend whose starts, stops and snapshots a test can count, hold up and fail."""

import asyncio
import shutil

import pytest

import anyruntime as ar

from ..support.backends import PlainRuntime, register


class Gate(asyncio.Event):
    """Open until it is cleared."""

    def __init__(self):
        super().__init__()
        self.set()
        self.waiting = 0

    async def passed(self):
        self.waiting += 1
        try:
            await self.wait()
        finally:
            self.waiting -= 1


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.made, self.existing, self.starting = [], set(), set()
        self.most_existing = self.most_starting = 0
        self.start_errors, self.stop_errors, self.snapshot_errors = [], [], []
        self.starts, self.stops, self.checks, self.saves = Gate(), Gate(), Gate(), Gate()

    def snapshots(self):
        return list(self.folder.iterdir())


def _raise_next(errors):
    if errors:
        raise errors.pop(0)


def _backend(site):
    class Watched(PlainRuntime):
        capabilities = frozenset({ar.Capability.SNAPSHOTS})

        async def _start(self):
            site.made.append(self)
            site.existing.add(self)
            site.starting.add(self)
            site.most_existing = max(site.most_existing, len(site.existing))
            site.most_starting = max(site.most_starting, len(site.starting))
            try:
                await site.starts.passed()
                _raise_next(site.start_errors)
                saved = self.config.snapshot and site.folder / self.config.snapshot
                if saved and not saved.exists():
                    raise ar.StartFailed("no such snapshot")
                await super()._start()
                if saved:
                    shutil.copytree(saved, self.workdir, dirs_exist_ok=True)
            finally:
                site.starting.remove(self)

        async def _stop(self):
            await site.stops.passed()
            _raise_next(site.stop_errors)
            await super()._stop()
            site.existing.discard(self)

        async def _alive(self):
            await site.checks.passed()
            return await super()._alive()

        async def _snapshot(self, request):
            await site.saves.passed()
            _raise_next(site.snapshot_errors)
            shutil.copytree(self.workdir, site.folder / self.name)
            return ar.Snapshot(self, id=self.name, created=0, source=self.name)

        async def _list_snapshots(self):
            return [ar.Snapshot(self, id=p.name, created=0, source="") for p in site.snapshots()]

        async def _remove_snapshot(self, snapshot_id):
            if any(snapshot_id in (rt.name, rt.config.snapshot) for rt in site.existing):
                raise ar.SandboxError("in use")
            shutil.rmtree(site.folder / snapshot_id, ignore_errors=True)

        def kill(self):
            self._process.kill()
            self._process.wait()

    return Watched


@pytest.fixture
def site(monkeypatch, tmp_path):
    """Registers it as "plain", and shortens the pool's waits."""
    site = Site(tmp_path)
    register(monkeypatch, _backend(site))
    monkeypatch.setattr("anyruntime.pool._factory._FIRST_RETRY_AFTER", 0.005)
    monkeypatch.setattr("anyruntime.pool._pool._SHORTEST_PAUSE", 0.05)
    yield site
    assert (site.existing, site.snapshots()) == (set(), [])
