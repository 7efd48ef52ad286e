"""A sandbox whose memory is used up can stall for long. A pause stands in for that, every time."""

import pytest

import anyruntime as ar
from anyruntime._linux.memory import is_used_up

from ..support.specs import DEBIAN, DOCKER
from ..support.waiting import impatient

pytestmark = pytest.mark.docker

# Pages of a file in memory cannot be given back, and belong to no process that could be killed.
FILL = """
import os
def usage():
    v1, v2 = "/sys/fs/cgroup/memory/memory.stat", "/sys/fs/cgroup/memory.stat"
    rows = dict(map(str.split, open(v1 if os.path.exists(v1) else v2)))
    return sum(int(rows.get(key, 0)) for key in ("rss", "anon", "shmem"))
with open("/dev/shm/ballast", "wb", 0) as file:
    while usage() < 240 * 2**20:
        file.write(bytes(2**20))
"""


@pytest.fixture(params=["plain", pytest.param("service", marks=pytest.mark.compose)])
async def rt(request, tmp_path):
    options = {"memory_gb": 0.25, "shm_gb": 1, "network": "none"}
    if request.param == "service":
        limits = "mem_limit: 256m, memswap_limit: 256m, shm_size: 1g, network_mode: none"
        main = f"{{image: '{DEBIAN}', command: sleep infinity, {limits}}}"
        (tmp_path / "compose.yaml").write_text(f"services: {{main: {main}}}")
        options = {"image": None, "compose": tmp_path / "compose.yaml"}
    async with ar.create(DOCKER, **options) as rt:
        yield rt


async def stall(rt, engine):
    async with impatient(rt, 0.5):
        engine.api.pause(rt.id)
        await rt.run(["true"])


async def test_silence_with_full_memory_is_running_out_of_memory(rt, engine):
    await rt.run(["python3", "-Sc", FILL], check=True)
    with pytest.raises(ar.SandboxGone, match=r"silent.*memory_gb") as caught:
        await stall(rt, engine)
    assert (caught.value.reason, await rt.alive()) == ("out_of_memory", False)


async def test_silence_with_memory_to_spare_is_lost_contact(rt, engine):
    with pytest.raises(ar.SandboxUnreachable, match="silent"):
        await stall(rt, engine)


@pytest.mark.parametrize(
    ("usage", "kinds", "expected"),
    [
        (100, {"active_file": 1, "inactive_file": 2}, True),
        (100, {"active_file": 30, "inactive_file": 2}, False),
        (100, {"active_file": 2, "inactive_file": 30}, False),
        (100, {"active_file": 0, "inactive_file": 0, "total_inactive_file": 30}, False),
        (50, {"active_file": 0, "inactive_file": 0}, False),
        (100, None, False),
    ],
)
def test_cached_files_do_not_count(usage, kinds, expected):
    assert is_used_up({"usage": usage, "limit": 100, "stats": kinds}) is expected
    assert not is_used_up({})
