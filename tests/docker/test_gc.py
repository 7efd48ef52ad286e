"""A sweep takes the sandboxes of dead owners, and only those."""

import json
import os
from dataclasses import replace

import pytest

import anyruntime as ar
from anyruntime._core.owner import Owner

from ..support import leaks
from ..support.specs import DEBIAN, DOCKER, source_of
from ..support.waiting import until

pytestmark = pytest.mark.docker


@pytest.mark.alone
async def test_gc(rt, engine, proxy, harness):
    # Killed before it attaches, and with its watchdog, a harness leaves a container behind.
    proxy.on("POST .*/attach", lambda request: request.hang())
    program = harness(f"ar.sync.create({source_of(DOCKER)}, docker_host='{proxy.host}').start()")
    await until(lambda: proxy.seen("POST .*/attach"))
    await program.kill(helpers_too=True)
    (orphan,) = leaks.containers_of(engine, program.pid)
    labels = engine.api.inspect_container(orphan)["Config"]["Labels"]
    dead = Owner(**json.loads(labels["anyruntime.owner"]))

    def container(owner, inherited=False):
        name = f"anyruntime-test-{os.urandom(4).hex()}"
        ours = {"anyruntime.name": "other" if inherited else name, "anyruntime.owner": owner}
        return engine.api.create_container(DEBIAN, "true", name=name, labels=owner and ours)["Id"]

    spared = {
        "another host": container(replace(dead, host="elsewhere").label()),
        "another container": container(replace(dead, namespace="pid:[1]").label()),
        "another tool": container(None),
        "another tool, from an image of ours": container(dead.label(), inherited=True),
        "an unreadable owner": container('{"pid": 0}'),
    }
    try:
        states = {found.id: found.owner_state for found in await ar.list_sandboxes(DOCKER)}
        assert (states[orphan], states[rt.id]) == ("dead", "alive")
        assert [states.get(id) for id in spared.values()] == ["unknown"] * 2 + [None] * 2 + [
            "unknown"
        ]
        assert orphan in [found.id for found in await ar.gc(DOCKER, dry_run=True)]
        assert orphan in [found.id for found in await ar.gc(DOCKER)]
        left = {found["Id"] for found in engine.api.containers(all=True)}
        assert left & {orphan, rt.id, *spared.values()} == {rt.id, *spared.values()}
        with pytest.raises(ar.ConfigError, match="list_sandboxes"):
            await ar.remove_sandbox(DOCKER, rt.id)
        (chosen,) = [s for s in await ar.list_sandboxes(DOCKER) if s.id == spared["another host"]]
        await ar.remove_sandbox(DOCKER, chosen)
        assert not engine.api.containers(all=True, filters={"id": chosen.id})
        del spared["another host"]
    finally:
        for id in spared.values():
            engine.api.remove_container(id)
