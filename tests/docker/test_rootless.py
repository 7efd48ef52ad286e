"""On a rootless engine, which has few ids and, on cgroup v1, no limits."""

import json

import pytest

import anyruntime as ar

from ..support.specs import DEBIAN, DOCKER

pytestmark = [pytest.mark.docker, pytest.mark.compose]


async def test_ids_that_are_not_mapped_and_limits_are_refused_by_name(start_engine, tmp_path):
    own = start_engine(rootless=True)
    spec = ar.create(DOCKER, docker_host=own.host, network="none").config
    own.docker("build", "--tag", "far", "-", input=f"FROM {DEBIAN}\nUSER 100000")
    for options in (
        {"user": "100000"},
        {"user": "1000:100000"},
        {"user": "100000", "workdir": "/tmp"},
        {"user": "100000", "workdir": "/tmp", "cap_drop": "ALL"},
        {"image": "far"},
    ):
        with pytest.raises(ar.Unsupported, match=r"100000'.* not mapped"):
            await ar.create(spec, **options).start()
    async with ar.create(spec, image="far", user="65000") as rt:
        assert (await rt.run(["id", "-u"])).stdout == "65000\n"
        far = rt.bind(user=100000)
        for attempt in (
            far.run(["id"]),
            far.write_text("/tmp/file", ""),
            far.read_text("/etc/passwd"),
            far.upload(tmp_path, "/tmp/tree"),
            far.download("/etc/passwd", tmp_path / "copy"),
            rt.run(["id"], user="0:100000"),
        ):
            with pytest.raises(ar.Unsupported, match=r"100000'.* not mapped"):
                await attempt

    for option in ("cpus", "memory_gb", "pids_limit"):
        with pytest.raises(ar.Unsupported, match=f"{option}.*rootless on cgroup v1"):
            await ar.create(spec, **{option: 1}).start()
    # The engine drops the first of these in silence, and the second with a warning.
    for setting, why in (({"memory": 2**26}, "cgroup v1"), ({"BlkioWeight": 100}, "discarded")):
        with pytest.raises(ar.Unsupported, match=f"container_overlay.*{why}"):
            await ar.create(spec, container_overlay={"HostConfig": setting}).start()
    service = {"image": DEBIAN, "command": "sleep 60", "mem_limit": "64m"}
    (file := tmp_path / "compose.yaml").write_text(json.dumps({"services": {"main": service}}))
    with pytest.raises(ar.Unsupported, match=r"services\.main\.mem_limit"):
        await ar.create(spec, image=None, compose=file).start()
