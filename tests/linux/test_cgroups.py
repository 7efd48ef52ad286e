"""These run on the machine's real cgroups, of either version."""

import errno
import json
import os
import pickle
import subprocess
import sys

import pytest
import tenacity

import anyruntime as ar
from anyruntime._core.errors import MachineLacks
from anyruntime._linux.cgroups import Cgroup, Limits, why_unavailable

from .sandbox import needs_bwrap, output_of, started

MIB = 2**20
ALL = Limits(cpus=0.5, memory_bytes=64 * MIB, pids=20)

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: error.errno == errno.EBUSY),
    stop=tenacity.stop_after_delay(90),
    wait=tenacity.wait_fixed(0.01),
)
def remove(cgroup):
    return cgroup.remove()


def existing(cgroup):
    return [folder for folder in cgroup.folders if folder.exists()]


@pytest.fixture
def cgroup():
    cgroup = Cgroup(f"test-{os.urandom(6).hex()}")
    yield cgroup
    remove(cgroup)
    assert existing(cgroup) == []


def test_only_what_is_needed_is_made(cgroup):
    cgroup.create(Limits())
    assert existing(cgroup) == cgroup.procs_files() == cgroup.mounts() == []
    assert not cgroup.remove()
    cgroup.create(Limits(pids=5))
    [folder] = existing(cgroup)
    assert [file.parent for file in cgroup.procs_files()] == [folder]
    assert (cgroup.oom_kills(), cgroup.memory_is_full()) == (0, False)
    assert [cgroup.remove(), cgroup.remove()] == [True, False]


@needs_bwrap
def test_a_sandbox_sees_its_limits_and_cannot_change_them(cgroup):
    cgroup.create(ALL)
    source = """
import json, os, pathlib
files = [*pathlib.Path("/sys/fs/cgroup").rglob("*.*")]
assert not any(os.access(file, os.W_OK) for file in files)
limits = [f for f in files if f.name.endswith((".max", "limit_in_bytes", "_us"))]
print(json.dumps({str(f)[len("/sys/fs/cgroup/"):]: f.read_text().strip() for f in limits}))
"""
    seen, size = json.loads(output_of(source, cgroup=cgroup)), str(64 * MIB)
    if "memory.max" in seen:
        wanted = {"memory.max": size, "cpu.max": "50000 100000", "pids.max": "20"}
        assert seen.get("memory.swap.max", "0") == "0"
    else:
        wanted = {"memory/memory.limit_in_bytes": size, "pids/pids.max": "20"}
        wanted |= {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}
        assert seen.get("memory/memory.memsw.limit_in_bytes", size) == size
    assert wanted.items() <= seen.items()


@needs_bwrap
def test_a_process_over_the_memory_limit_is_killed_and_counted(cgroup):
    cgroup.create(Limits(memory_bytes=64 * MIB))
    assert cgroup.oom_kills() == 0
    source = """
import subprocess, sys
print(subprocess.run([sys.executable, "-ISc", "b'x' * 2**27"]).returncode)
"""
    assert output_of(source, cgroup=cgroup) == "-9\n"
    assert cgroup.oom_kills() == 1


@needs_bwrap
def test_full_memory_is_noticed(cgroup):
    cgroup.create(Limits(memory_bytes=256 * MIB))
    source = "print(); input(); held = b'x' * (235 * 2**20); print(); input()"
    with started(source, cgroup=cgroup) as process:
        assert process.stdout.readline()
        assert not cgroup.memory_is_full()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline()
        assert cgroup.memory_is_full()


@needs_bwrap
def test_a_busy_process_is_throttled(cgroup):
    cgroup.create(Limits(cpus=0.25))
    source = """
import glob, time
[path] = glob.glob("/sys/fs/cgroup/**/cpu.stat", recursive=True)
while "nr_throttled 0" in open(path).read() and time.process_time() < 20:
    pass
print(open(path).read())
"""
    counters = dict(map(str.split, output_of(source, cgroup=cgroup).strip().splitlines()))
    assert int(counters["nr_throttled"]) > 0


@needs_bwrap
def test_processes_are_limited(cgroup):
    cgroup.create(Limits(pids=10))
    source = """
import os, signal
for count in range(20):
    try:
        os.fork() or signal.pause()
    except BlockingIOError:
        print(count)
        break
"""
    # Python and two processes of bwrap count too.
    assert output_of(source, cgroup=cgroup) == "7\n"


@needs_bwrap
@pytest.mark.parametrize("through", ["pickle", "json"])
def test_a_copy_kills_what_is_left_and_removes_it(cgroup, through):
    if through == "pickle":
        copy = pickle.loads(pickle.dumps(cgroup))
    else:
        copy = Cgroup.from_json(json.loads(json.dumps(cgroup.to_json())))
    cgroup.create(ALL)
    with started("print(); input()", cgroup=cgroup) as process:
        assert process.stdout.readline()
        assert remove(copy)
        assert process.wait() in (-9, 137)
    assert existing(cgroup) == []
    assert (cgroup.remove(), cgroup.oom_kills(), cgroup.memory_is_full()) == (False, 0, False)


def test_a_busy_folder_asks_for_another_try(cgroup):
    cgroup.create(ALL)
    (child := cgroup.folders[0] / "child").mkdir()
    try:
        with pytest.raises(OSError, match="busy") as caught:
            cgroup.remove()
    finally:
        child.rmdir()
    assert caught.value.errno == errno.EBUSY
    assert cgroup.remove()


@pytest.mark.parametrize(
    ("limits", "option"),
    [(Limits(cpus=0.001), "cpus"), (Limits(cpus=1, pids=2**40), "pids_limit")],
)
def test_a_limit_that_the_kernel_refuses_is_named_and_leaves_nothing(cgroup, limits, option):
    with pytest.raises(MachineLacks, match="in the kernel's range") as caught:
        cgroup.create(limits)
    assert caught.value.option == option
    assert existing(cgroup) == []


@pytest.mark.parametrize("name", ["", "a/../..", "a\n", "a b"])
def test_a_name_cannot_lead_elsewhere(cgroup, name):
    with pytest.raises(ar.ConfigError, match="cannot name a cgroup"):
        Cgroup(name)
    with pytest.raises(ar.ConfigError, match="cannot name a cgroup"):
        Cgroup.from_json({**cgroup.to_json(), "name": name})


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_an_ordinary_user_is_told_the_remedy():
    source = """
import os
from anyruntime._linux.cgroups import Cgroup, Limits, MachineLacks, why_unavailable
os.setuid(4242)
cgroup = Cgroup("refused")
try:
    cgroup.create(Limits(memory_bytes=2**26))
except MachineLacks as error:
    print(error.option, error, why_unavailable(), cgroup.remove(), sep="\\n")
"""
    output = subprocess.check_output([sys.executable, "-c", source], text=True)
    option, message, reason, found = output.splitlines()
    assert (option, found) == ("memory_gb", "False")
    for text in (message, reason):
        assert "this user cannot write to" in text and "ANYRUNTIME_CGROUP_PARENT" in text
