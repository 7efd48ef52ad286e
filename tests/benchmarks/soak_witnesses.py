"""What the soak sees of its sandboxes, and does to them, behind the library's back.

A witness shares no code with its backend, and sees only this run's things. Its calls block.
"""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import anyruntime as ar

from ..support.packages import ROOT
from .measuring import IMAGE, describe_load, describe_machine
from .store import manage_images, own_store


class DockerWitness:
    fates = ()

    def __init__(self, network):
        import docker

        self._engine, self._not_found = docker.from_env(timeout=300), docker.errors.NotFound
        self._api, self._run = self._engine.api, os.urandom(8).hex()
        self.machine = describe_machine(self._engine)
        self._api.close()
        labels = {"soak": self._run}
        self.config = ar.DockerConfig(image=IMAGE, pull="never", labels=labels, network=network)

    def alive(self):
        """Each list has one entry for each sandbox."""
        found = self._api.containers(all=True, filters={"label": f"soak={self._run}"})
        self._api.close()  # Its connection would count as a sandbox's.
        return {"containers": [container["Id"] for container in found]}

    def left(self, originals):
        """`originals` names the sandboxes of which a snapshot was taken."""
        filters = [{"label": f"anyruntime.snapshot.source={name}"} for name in originals]
        snapshots = [image["Id"] for each in filters for image in self._api.images(filters=each)]
        return {**self.alive(), "snapshots": snapshots}

    def remove(self, container):
        with suppress(self._not_found):
            self._api.remove_container(container, force=True)


class BubblewrapWitness:
    fates = (("helpers killed", 1),)

    def __init__(self, config, network):
        # A sandbox has a cgroup only if it has a limit.
        self._is_limited = "resource_limits" in ar.create(config).capabilities
        limits = {"cpus": 1, "memory_gb": 1, "pids_limit": 256} if self._is_limited else {}
        self._run = f"soak{os.urandom(4).hex()}"  # It is part of each sandbox's name.
        self.config = ar.create(config, name=self._run, network=network, **limits).config
        [self._store] = config.store.glob("store-v*/*")
        version = subprocess.check_output(["bwrap", "--version"], text=True).strip()
        self.machine = (
            f"{version} on Linux {platform.release()}, {'with' if limits else 'without'} cgroups,"
            f" {os.cpu_count()} CPUs ({platform.machine()}), {describe_load()}"
        )

    def alive(self):
        """Each list has one entry for each sandbox."""
        found = {"folders": os.listdir(self._store / "sandboxes"), "mounts": self._mounted()}
        return {**found, "cgroups": self._cgroups()} if self._is_limited else found

    def left(self, originals):
        snapshots = [*self._store.glob("snapshots/*"), *self._store.glob("layers/snapshot-*")]
        unfinished = [*self._store.glob("drafts/*"), *self._store.glob("trash/*")]
        return {**self.alive(), "snapshots": snapshots, "parts of layers": unfinished}

    def _mounted(self):
        """Looks in every namespace, so it also finds a process that has lost its parent."""
        names = set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                mounts = Path(f"/proc/{pid}/mountinfo").read_text(errors="replace")
                names.update(re.findall(rf"anyruntime-{self._run}-\w+", mounts))
        return [*names]

    def _cgroups(self):
        folders = (name for _, names, _ in os.walk("/sys/fs/cgroup") for name in names)
        return [*{name for name in folders if self._run in name}]

    def _guest(self, name):
        with open(self._store / "sandboxes" / name / "status") as status:
            first = json.loads(status.readline())
        assert os.stat(f"/proc/{first['child-pid']}/ns/pid").st_ino == first["pid-namespace"]
        return first["child-pid"]

    def remove(self, name):
        """The kernel then kills all others in its namespace, as when a container is removed."""
        os.kill(self._guest(name), signal.SIGKILL)

    def kill_helpers(self, name):
        """The sandbox's bwrap and its slirp4netns or pasta. It must work on without them."""
        guest = self._guest(name)
        bwrap = _parent_of(guest)
        assert _parent_of(bwrap) == os.getpid()
        everyone = filter(str.isdigit, os.listdir("/proc"))
        routes = [int(pid) for pid in everyone if _is_route_of(pid, guest)]
        for pid in bwrap, *routes:
            os.kill(pid, signal.SIGKILL)


def _parent_of(pid):
    return int(re.search(r"PPid:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def _is_route_of(pid, guest):
    with suppress(OSError):  # It was another sandbox's, which has stopped.
        program, *args = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        is_named = {str(guest), f"/proc/{guest}/ns/net", f"/proc/{guest}/ns/user"} & {*args}
        return bool(is_named) and Path(program).name.startswith(("slirp4netns", "pasta"))
    return False


@contextmanager
def open_witness(backend, network):
    if backend == "docker":
        yield DockerWitness(network)
        return
    if not shutil.which("bwrap"):
        sys.exit("Install the package bubblewrap, or run: make soak BACKEND=docker")
    with own_store(f"docker-archive:{ROOT / '.tools/images/debian.tar'}") as config:
        if (pull := manage_images(config.store, "pull", config.image)).returncode:
            sys.exit(pull.stderr)
        yield BubblewrapWitness(config, network)
