"""A machine that lacks something narrows the capabilities, or is told what to install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._linux.id_mapping import IdMapping
from anyruntime.backends.bubblewrap import _machine, _network
from anyruntime.testing import CHECKS, probe

from ..support import leaks
from ..support.packages import ROOT
from ..support.specs import BUBBLEWRAP, DOCKER, source_of
from ..support.waiting import until

pytestmark = pytest.mark.bubblewrap

TOOLS = ("bwrap", "unshare", "mount", "newuidmap", "newgidmap", "slirp4netns", "rm", "true")


@pytest.fixture
def without(tmp_path, monkeypatch):
    def without(missing):
        for tool in {*TOOLS} - {missing}:
            if path := shutil.which(tool):
                (tmp_path / tool).symlink_to(path)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(_machine, "_found", {})

    return without


async def test_with_no_bwrap_the_start_and_the_probe_name_its_package(without):
    without("bwrap")
    with pytest.raises(ar.BackendUnavailable, match="Install the package bubblewrap"):
        await ar.create(BUBBLEWRAP).start()
    assert "Install the package bubblewrap" in (await probe(BUBBLEWRAP)).reason


async def test_with_no_network_program_only_an_open_network_is_refused(without):
    without("slirp4netns")
    with pytest.raises(ar.Unsupported, match=r"Install the package slirp4netns.*list of hosts"):
        await ar.create(BUBBLEWRAP).start()
    assert "Install the package slirp4netns" in (await probe(BUBBLEWRAP)).reason
    async with ar.create(BUBBLEWRAP, network=ar.Network(allow=["example.com"])) as rt:
        with pytest.raises(ar.Unsupported, match="slirp4netns"):
            await rt.set_network("open")
        assert "http://127.0.0.1" in (await rt.shell("echo $https_proxy")).stdout


async def test_a_device_that_cannot_be_opened_is_named(monkeypatch):
    monkeypatch.setattr(_network, "_TUN", "/dev/net/missing")
    with pytest.raises(ar.Unsupported, match="chmod 666 /dev/net/missing"):
        await ar.create(BUBBLEWRAP).start()


def test_a_user_with_no_subordinate_ids_cannot_switch_and_is_told_why(monkeypatch):
    monkeypatch.setattr(IdMapping, "current", lambda _: IdMapping(1000, 1000))
    for user in ("root", "0:0"):
        assert "user_switching" not in ar.create(BUBBLEWRAP, user=user).capabilities
    with pytest.raises(ar.Unsupported, match="/etc/subuid"):
        ar.create(BUBBLEWRAP, user="nobody")


def test_with_no_cgroup_each_limit_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr("anyruntime._linux.cgroups.why_unavailable", lambda: "Delegate one.")
    for option in ("cpus", "memory_gb", "pids_limit"):
        with pytest.raises(ar.Unsupported, match=f"{option}.*Delegate one"):
            ar.create(BUBBLEWRAP, **{option: 1})


async def test_the_probe_gives_the_remedy_for_a_capability_that_the_machine_lacks(monkeypatch):
    monkeypatch.setattr("anyruntime._linux.cgroups.why_unavailable", lambda: "Delegate one.")
    limited = [check for check in CHECKS if "resource_limits" in check.needs]
    monkeypatch.setattr("anyruntime.testing._probe.CHECKS", limited)
    report = await probe(BUBBLEWRAP)
    assert report.ok and report.capabilities["resource_limits"] == "unavailable"
    assert report.capabilities["compose"] == "unsupported"
    assert "Delegate one." in report.checks[1].detail


FAILING_UNSHARE = f"""#!/bin/sh
echo "unshare: unshare failed: No space left on device" >&2
sleep 600.{os.getpid()} &
exit 1
"""


@pytest.mark.parametrize("step", ["start", "probe", "pull"])
async def test_an_unshare_that_fails_and_leaves_a_child_is_explained(tmp_path, monkeypatch, step):
    """With subordinate ids, that of util-linux 2.38 leaves one that waits for ever."""
    async with ar.create(BUBBLEWRAP, network="none"):  # It makes the layers that a start needs.
        pass
    await leaks.removals()
    (tmp_path / "unshare").write_text(FAILING_UNSHARE)
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    options = {"image": f"docker-archive:{ROOT}/.tools/images/busybox.tar", "store": tmp_path}
    rt = ar.create(BUBBLEWRAP, **options if step == "pull" else {})
    with pytest.raises(ar.BackendUnavailable, match=r"unshare failed.*namespaces"):
        await (rt._check_available() if step == "probe" else rt.start())
    await until(lambda: not leaks.still_running(sleepers()))


def sleepers():
    table = leaks.process_table().items()
    return [pid for pid, row in table if f"sleep 600.{os.getpid()}" in row[-1]]


REFUSED = f"""
import asyncio, os, anyruntime as ar
from anyruntime.testing import probe
os.geteuid = lambda: 1000
config = ar.create({source_of(BUBBLEWRAP)}, subordinate_ids=False).config
print(asyncio.run(probe(config)).reason)
"""


def test_where_user_namespaces_are_off_the_probe_names_the_setting():
    """The setting is changed in a user namespace of the test's own, which has its own value."""
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    command = ["unshare", "--user", "--map-root-user", "sh", "-c", script, "sh"]
    said = subprocess.check_output([*command, sys.executable, "-c", REFUSED], text=True)
    assert "sysctl -w user.max_user_namespaces=" in said


@pytest.mark.parametrize(
    ("said", "apparmor", "remedy"),
    [
        ("unshare: write failed /proc/self/uid_map: Operation not permitted", 1, "Ubuntu 24.04"),
        ("unshare: unshare failed: Operation not permitted", 0, "seccomp=unconfined"),
        ("bwrap: Can't mount proc on /newroot/proc: Operation not permitted", 0, "systempaths"),
        ("mount: ../root: wrong fs type, bad option, bad superblock", 0, "local disk"),
        ("unshare: unrecognized option '--map-users=1,1,2'", 0, "subordinate_ids=False"),
        ("bwrap: Unknown option --size", 0, "0.7 or newer"),
    ],
)
def test_each_failure_of_the_launcher_has_its_remedy(tmp_path, monkeypatch, said, apparmor, remedy):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text(f"{apparmor}\n")
    monkeypatch.setattr("anyruntime._linux.user_namespaces._SYSCTL", tmp_path)
    failure = _machine.launch_failure(f"{said}\n", Path("/store"))
    assert isinstance(failure, ar.BackendUnavailable) and remedy in str(failure)


@pytest.mark.docker
async def test_in_a_default_container_the_error_names_the_flags():
    async with ar.create(DOCKER, network="none", user="nobody") as container:
        said = await container.run(["unshare", "--user", "--map-root-user", "--mount", "true"])
    assert "seccomp=unconfined" in str(_machine.launch_failure(said.stderr, Path(os.sep)))


UNDER_DEV = f"""
import os, stat, anyruntime as ar
for _ in range(5):
    with ar.sync.create({source_of(BUBBLEWRAP)}, store="/dev/shm", network="none") as rt:
        print(rt.shell(f"chmod {{stat.S_IMODE(os.stat('/dev/full').st_mode):o}} /dev/full").ok)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's sandboxes cover /dev")
def test_a_store_under_dev_works_and_the_devices_stay_guarded(store):
    """The store is mounted there in a namespace of the test's own."""
    script = 'mount --bind "$1" /dev/shm && shift && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", store.root.parents[1]]
    said = subprocess.check_output([*command, sys.executable, "-c", UNDER_DEV], text=True)
    assert said.split() == ["False"] * 5


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's sandboxes cover /dev")
@pytest.mark.parametrize("failing", ["--rbind", "overlay"])
async def test_no_sandbox_starts_if_either_first_mount_fails(tmp_path, monkeypatch, failing):
    (mount := tmp_path / "mount").write_text(
        f'#!/bin/sh\ncase "$*" in *{failing}*) echo "mount: staged" >&2; exit 32;; esac\n'
        f'sleep 0.1; exec {shutil.which("mount")} "$@"\n'
    )
    mount.chmod(0o755)
    monkeypatch.setitem(_machine._found, "mount", str(mount))
    with pytest.raises(ar.BackendUnavailable, match="mount: staged"):
        await ar.create(BUBBLEWRAP).start()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
async def test_a_store_that_another_user_has_made_is_not_used(tmp_path):
    archive = f"docker-archive:{ROOT / '.tools/images/debian.tar'}"
    rt = ar.create(BUBBLEWRAP, store=tmp_path, image=archive)
    (root := tmp_path / "store-v1" / IdMapping.current().key).mkdir(parents=True)
    os.chown(root, 12345, 12345)
    for use in (rt.start, lambda: ar.gc(rt.config), lambda: ar.list_snapshots(rt.config)):
        with pytest.raises(ar.BackendUnavailable, match="belongs to user 12345"):
            await use()
    assert not (await probe(rt.config)).available
    prune = [sys.executable, "-m", "anyruntime", "images", "--store", tmp_path, "prune"]
    pruning = subprocess.run(prune, capture_output=True, text=True)
    assert pruning.returncode
    assert "12345" in pruning.stderr
    assert "Traceback" not in pruning.stderr
    assert not os.listdir(root)
    assert not hasattr(rt, "_image")  # The start has read nothing there.
