"""The public API calls the released hooks of a subclass of DockerRuntime.

These tests use only public and documented names, as a third party's code would.
"""

import json
import os
import pickle
from dataclasses import replace

import pytest

import anyruntime as ar

from ..support import backends
from ..support.specs import DEBIAN

pytestmark = pytest.mark.docker

calls = []


class Watched(ar.DockerRuntime):
    """Notes each call of a hook, and leaves the work to Docker's own."""

    async def _check_available(self):
        calls.append("_check_available")
        await super()._check_available()

    async def _start(self):
        calls.append("_start")
        await super()._start()

    async def _connect(self, request):
        calls.append("_connect")
        return replace(await super()._connect(request), workdir="/tmp/chosen")

    async def _run(self, request):
        calls.append("_run")
        return await super()._run(replace(request, env={**request.env, "ADDED": "yes"}))

    async def _set_route(self, request):
        calls.append(f"_set_route {request.is_open}")
        await super()._set_route(request)

    async def _stop(self):
        calls.append("_stop")
        await super()._stop()

    async def _destroy(self):
        calls.append("_destroy")
        await super()._destroy()

    async def _list(self):
        """It shows only this test's sandboxes, so that `gc` can take no others."""
        calls.append("_list")
        test = self.config.labels["test"]
        return [found for found in await super()._list() if found.labels.get("test") == test]

    async def _remove(self, sandbox):
        calls.append("_remove")
        await super()._remove(sandbox)

    async def _snapshot(self, request):
        calls.append("_snapshot")
        return await super()._snapshot(request)

    async def _list_snapshots(self):
        calls.append("_list_snapshots")
        return await super()._list_snapshots()

    async def _remove_snapshot(self, snapshot_id):
        calls.append("_remove_snapshot")
        await super()._remove_snapshot(snapshot_id)


class Orphaning(Watched):
    """It reports the owner of each of its sandboxes as a process that does not exist."""

    async def _list(self):
        return [replace(s, labels=with_dead_owner(s.labels)) for s in await super()._list()]


def with_dead_owner(labels):
    owner = {**json.loads(labels["anyruntime.owner"]), "pid": 2**31 - 1}
    return {**labels, "anyruntime.owner": json.dumps(owner)}


class NeedsItsVpn(Watched):
    async def _check_available(self):
        await super()._check_available()
        raise ar.BackendUnavailable("Connect to the VPN.")


@pytest.fixture
def register(monkeypatch):
    """Registers a subclass, and returns a config of it."""

    def register(subclass):
        calls.clear()
        backends.register(monkeypatch, subclass)
        options = {"image": DEBIAN, "guest_image": DEBIAN, "pull": "never"}
        return ar.create("plain", labels={"test": os.urandom(6).hex()}, **options).config

    return register


def taken():
    """Return the calls since the last time."""
    so_far = calls.copy()
    calls.clear()
    return so_far


@pytest.mark.parametrize("make", [ar.create, Watched], ids=["registered", "constructed"])
async def test_the_hooks_of_a_running_sandbox(register, make):
    async with make(register(Watched)) as rt:
        assert type(rt) is Watched
        assert taken()[:2] == ["_start", "_connect"]
        assert (await rt.shell("echo $ADDED $PWD")).stdout == "yes /tmp/chosen\n"
        assert taken() == ["_run"]
        await rt.set_network("none")
        await rt.set_network("open")
        routes = [call for call in taken() if call.startswith("_set_route")]
        assert routes == ["_set_route False", "_set_route True"]
    assert taken() == ["_stop", "_destroy"]


async def test_the_probe_asks_the_subclass_whether_it_is_available(register):
    report = await ar.testing.probe(register(NeedsItsVpn))
    assert (report.available, report.reason) == (False, "Connect to the VPN.")
    assert taken() == ["_check_available"]


async def test_listing_and_removing_go_through_the_subclass(register):
    config = register(Watched)
    async with ar.create(config) as rt:
        taken()
        (found,) = await ar.list_sandboxes(config)
        assert (found.id, found.type, taken()) == (rt.id, "plain", ["_list"])
        await ar.remove_sandbox(config, found)
        assert "_remove" in taken()
        assert await ar.list_sandboxes(config) == []


async def test_gc_goes_through_the_subclass(register):
    config = register(Orphaning)
    async with ar.create(config) as rt:
        taken()
        # The dry run shows first that the real one will take nobody else's sandbox.
        assert [found.id for found in await ar.gc(config, dry_run=True)] == [rt.id]
        assert taken() == ["_list"]
        assert [found.id for found in await ar.gc(config)] == [rt.id]
        assert taken()[:2] == ["_list", "_remove"]
        assert await ar.list_sandboxes(config) == []


async def test_snapshots_go_through_the_subclass(register):
    config = register(Watched)
    async with ar.create(config) as rt:
        snapshot = await rt.snapshot(keep=False)
    try:
        assert "_snapshot" in taken()
        (listed,) = [found for found in await ar.list_snapshots(config) if found == snapshot]
        assert taken() == ["_list_snapshots"]
        for same_snapshot in (snapshot, listed, pickle.loads(pickle.dumps(snapshot))):
            await same_snapshot.delete()
            assert taken() == ["_remove_snapshot"]
        assert snapshot not in await ar.list_snapshots(config)
    finally:
        await snapshot.delete()
