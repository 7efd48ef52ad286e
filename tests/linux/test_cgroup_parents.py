"""Folder trees stand in for the layouts that one machine cannot show."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyruntime._linux import cgroup_parents
from anyruntime._linux.cgroups import Cgroup, Limits, why_unavailable

SCOPE = "system.slice/job.scope"
LEAF = "anyruntime.harness"


class Machine:
    def __init__(self, folder, patch):
        self.folder, self.top = folder, folder / "cgroup"
        patch.setattr(cgroup_parents, "_PROC", folder / "proc")
        patch.setattr(cgroup_parents, "_RUN", folder / "run")
        patch.setattr(cgroup_parents, "find", cgroup_parents.find.__wrapped__)
        patch.delenv("ANYRUNTIME_CGROUP_PARENT", raising=False)
        self.mount(("/", self.top, "cgroup2 cgroup2 rw"))

    def write(self, path, text=""):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def mount(self, *mounts):
        def escaped(path):
            return "".join(f"\\{ord(c):03o}" if c in " \t\n\\" else c for c in str(path))

        lines = [f"2 1 0:3 {escaped(a)} {escaped(b)} rw shared:4 - {c}\n" for a, b, c in mounts]
        self.write("proc/mountinfo", "1 0 8:1 / / rw - ext4  rw\n" + "".join(lines))

    def add(self, path, processes="", controllers="cpu io memory pids"):
        """Make a cgroup of v2, and those above it."""
        for folder in (Path(path), *Path(path).parents):
            for name in ("procs", "subtree_control", "type"):
                self.write(self.top / folder / f"cgroup.{name}")
        self.write(self.top / path / "cgroup.procs", processes)
        self.write(self.top / path / "cgroup.controllers", controllers)
        return self.top / path

    def enter(self, path, **options):
        self.write("proc/cgroup", f"0::/{path}\n")
        return self.add(path, "77\n", **options)

    def delegate(self, manager="run"):
        self.write(f"{manager}/systemd/transient/job.scope", "[Scope]\nDelegate=yes\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_a_cgroup_that_systemd_manages_is_left_alone(machine):
    scope = machine.enter(SCOPE)
    assert "not delegated" in why_unavailable() and "Delegate=yes" in why_unavailable()
    with pytest.raises(PermissionError):
        cgroup_parents.enable_controllers(scope)
    assert not (scope / LEAF).exists()


@pytest.mark.parametrize("manager", ["system", "user"])
def test_a_delegated_cgroups_processes_move_to_a_leaf(machine, manager):
    if manager == "user":
        scope = machine.enter(f"user.slice/user@{os.geteuid()}.service/app.slice/job.scope")
        machine.delegate(f"run/user/{os.geteuid()}")
    else:
        scope = machine.enter(SCOPE)
        machine.delegate()
    assert why_unavailable() is None
    cgroup = Cgroup("a")
    assert not (scope / LEAF).exists()
    cgroup.create(Limits(cpus=1.5, memory_bytes=4096, pids=9))
    assert (scope / LEAF / "cgroup.procs").read_text() == "77"
    assert (scope / "cgroup.subtree_control").read_text() == "+cpu +memory +pids"
    folder = scope / "anyruntime-a"
    written = {file.name: file.read_text() for file in folder.iterdir()}
    assert written == {"cpu.max": "150000 100000", "memory.max": "4096", "pids.max": "9"}
    assert cgroup.procs_files() == [folder / "cgroup.procs"]
    assert cgroup.mounts() == [(folder, "/sys/fs/cgroup")]


def test_a_second_run_starts_in_the_leaf_and_goes_no_deeper(machine):
    machine.enter(f"{SCOPE}/{LEAF}")
    assert Cgroup("a").folders == []
    scope = machine.add(SCOPE)
    assert Cgroup("a").folders == [scope / "anyruntime-a"]


def test_a_containers_cgroup_is_ours_unless_systemd_runs_there(machine):
    machine.enter("")
    assert why_unavailable() is None
    machine.write("run/systemd/system/unit")
    assert "not delegated" in why_unavailable()


def test_the_machines_root_keeps_its_processes(machine):
    root = machine.enter("")
    (root / "cgroup.type").unlink()
    Cgroup("a").create(Limits(pids=9))
    assert (root / "anyruntime-a").exists() and not (root / LEAF).exists()


def test_a_missing_controller_stops_only_its_own_limit(machine):
    scope = machine.enter(SCOPE, controllers="memory pids")
    machine.delegate()
    assert why_unavailable().startswith("A cpu limit takes a cgroup, but that controller is not")
    Cgroup("a").create(Limits(pids=9))
    assert (scope / "cgroup.subtree_control").read_text() == "+memory +pids"


@pytest.mark.parametrize("name", ["/batch/job", "batch/job/", " /batch/job\r\n", "{top}/batch/job"])
def test_a_variable_names_the_parent(machine, monkeypatch, name):
    machine.enter(SCOPE)
    monkeypatch.setenv("ANYRUNTIME_CGROUP_PARENT", name.format(top=machine.top))
    assert f"there is none at {machine.top}/batch/job" in why_unavailable()
    parent = machine.add("batch/job", "5\n")
    assert "holds processes" in why_unavailable()
    machine.add("batch/job")
    assert Cgroup("a").folders == [parent / "anyruntime-a"]


def test_no_cgroups_at_all_are_explained(machine):
    assert "does not offer" in why_unavailable()
    machine.write("proc/cgroup", "0::/../outside\n")
    assert "not mounted here" in why_unavailable()


@settings(max_examples=25)
@given(st.text(" \t\\-:,0é", min_size=1, max_size=8))
def test_v1_is_found_in_a_container_whatever_the_names(name):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        machine = Machine(Path(folder), patch)
        hierarchies = ["cpuset", "cpu,cpuacct", "memory", "pids"]
        tops = {kind: machine.top / name / kind for kind in hierarchies}
        machine.mount(*((f"/{name}", tops[kind], f"cgroup none rw,{kind}") for kind in tops))
        machine.write("proc/cgroup", "".join(f"1:{kind}:/{name}/job\n" for kind in [*tops, ""]))
        for top in tops.values():
            machine.write(top / "job/cgroup.procs")
        assert Cgroup("a").folders == [tops[kind] / "job/anyruntime-a" for kind in hierarchies[1:]]
