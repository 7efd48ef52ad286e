"""The sandbox that an install borrows a Python from."""

import pytest

import anyruntime as ar

from ..support.packages import make_project
from ..support.specs import BARE_DOCKER

pytestmark = [pytest.mark.docker, pytest.mark.usefixtures("index")]


async def test_it_is_of_the_user_s_class_and_survives_the_task_s_options(engine, tmp_path):
    seen = []

    class Watched(ar.DockerRuntime):
        async def _start(self):
            await super()._start()
            host = engine.api.inspect_container(self.id)["HostConfig"]
            seen.append((host["CpuShares"], host["ReadonlyRootfs"], host["PidsLimit"] or 0))

    options = {
        "command": ["sleep", "600"],
        "read_only": True,
        "tmpfs": "/var/lib",
        "ulimits": {"nofile": 64},
        "container_overlay": {"HostConfig": {"CpuShares": 900, "PidsLimit": 50}},
    }
    async with Watched(ar.create(BARE_DOCKER, **options).config) as rt:
        installed = await ar.mcp.install(rt, make_project(tmp_path / "tool", "print(7)"))
        assert (await rt.run(installed.command(["tool"]))).stdout == "7\n"
    assert seen == [(900, True, 50), (900, True, 0)]
