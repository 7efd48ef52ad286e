"""What docs/security.md says of the bubblewrap backend, seen from inside a sandbox."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import anyruntime as ar

from ..support.specs import BUBBLEWRAP, DOCKER, source_of

pytestmark = pytest.mark.bubblewrap

# These are Docker's defaults, less NET_RAW (bit 13) and MKNOD (bit 27).
CAPABILITIES = 0xA80425FB & ~(1 << 13 | 1 << 27)
DEVICES = {"null", "zero", "full", "random", "urandom", "tty"}


async def status_of(rt, user=None):
    text = (await rt.run(["cat", "/proc/self/status"], user=user)).stdout
    return dict(re.findall(r"(\w+):\s*(.*)", text))


async def python(rt, program, **options):
    return (await rt.run(["python3", "-c", program], check=True, **options)).stdout.strip()


async def test_it_has_namespaces_of_its_own(rt):
    for kind in ("mnt", "pid", "ipc", "uts", "net", "cgroup", "user"):
        inside = (await rt.run(["readlink", f"/proc/self/ns/{kind}"])).stdout.strip()
        is_shared = inside == os.readlink(f"/proc/self/ns/{kind}")
        assert is_shared == (kind == "user" and os.geteuid() == 0), kind
    assert (await rt.shell("echo /proc/[0-9]*")).stdout.count("/proc") == 2


async def test_root_has_dockers_capabilities_and_can_gain_no_more(rt):
    status = await status_of(rt)
    assert {int(status[key], 16) for key in ("CapEff", "CapPrm", "CapBnd")} == {CAPABILITIES}
    assert {int(status[key], 16) for key in ("CapInh", "CapAmb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


async def test_another_user_has_none_and_a_setuid_program_gives_none(rt, needs):
    needs("user_switching")
    status = await status_of(rt, "nobody")
    assert {int(status[key], 16) for key in ("CapEff", "CapPrm", "CapAmb")} == {0}
    await rt.shell("cp /usr/bin/id /usr/bin/root-id && chmod 4755 /usr/bin/root-id", check=True)
    assert (await rt.run(["root-id", "-u"], user="nobody")).stdout == "65534\n"


@pytest.mark.parametrize(
    "script", ["unshare --user true", "mount -t tmpfs x /tmp", "mknod /tmp/n c 1 3", "hostname x"]
)
async def test_what_could_lead_out_is_denied(rt, script):
    """Only the filter stops the first, and the missing capabilities would stop the others too."""
    result = await rt.shell(script)
    assert result.exit_code not in (0, 127), result


async def test_proc_is_masked_and_the_kernels_settings_are_read_only(rt):
    present = [
        n for n in ("kcore", "keys", "timer_list", "interrupts") if Path("/proc", n).exists()
    ]
    assert present
    for name in present:
        assert (await rt.shell(f"head -c 1 /proc/{name}")).stdout == ""
    for name in ("acpi", "scsi"):
        assert (await rt.shell(f"ls /proc/{name}")).stdout == ""
    paths = "/proc/sys/kernel/core_pattern /proc/sys/net/ipv4/ip_forward /proc/sysrq-trigger /sys"
    script = 'for path do [ ! -w "$path" ] || echo "$path"; done'
    assert (await rt.run(["sh", "-c", script, "sh", *paths.split(), "/tmp"])).stdout == "/tmp\n"


async def test_sys_shows_the_cpus_and_no_device(rt):
    assert (await rt.shell("ls /sys/devices/system/cpu/cpu0 && nproc")).ok
    assert (await rt.shell("echo /sys/* /sys/devices/*")).stdout.split() == [
        *("/sys/devices", *["/sys/kernel"] * Path("/sys/kernel/mm/transparent_hugepage").exists()),
        "/sys/devices/system",
    ]


async def test_dev_is_minimal_and_the_hosts_devices_cannot_be_changed(rt):
    found = (
        await rt.shell(
            "for f in /dev/* /dev/*/*; do [ -L $f ] || ! [ -b $f -o -c $f ] || echo $f; done"
        )
    ).stdout.split()
    assert {*found} == {"/dev/pts/ptmx", *(f"/dev/{name}" for name in DEVICES)}
    # The mode is the one that it has already, so a failure of this test changes nothing.
    mode = stat.S_IMODE(os.stat("/dev/full").st_mode)
    assert not (await rt.shell(f"chmod {mode:o} /dev/full")).ok
    assert (await rt.shell("echo x > /dev/null && head -c 1 /dev/zero")).stdout == "\0"


async def test_nothing_of_the_hosts_files_or_variables_is_there(monkeypatch, tmp_path):
    monkeypatch.setenv("PRIVATE", "hunter2")
    with (tmp_path / "open").open("w") as inherited:
        os.set_inheritable(inherited.fileno(), True)
        async with ar.create(BUBBLEWRAP) as rt:
            seen = await rt.shell(f"env; ls -l /proc/self/fd; ls -d {tmp_path} /oldroot /newroot")
            assert "hunter2" not in seen.stdout and str(tmp_path) not in seen.stdout
            assert seen.stderr.count("No such file") == 3
            names = await python(rt, "import os; print(*sorted(os.listdir('/proc/self/fd')))")
            assert names == "0 1 2 3"
            assert (await rt.shell("hostname")).stdout.strip() != os.uname().nodename


async def test_the_guest_is_out_of_a_commands_reach(rt):
    assert "denied" in (await rt.shell("cat /proc/1/fd/0")).stderr
    assert (await rt.shell("kill -KILL 1; echo alive")).stdout == "alive\n"


async def test_only_root_listens_on_a_low_port(rt, needs):
    needs("user_switching")
    bind = ["python3", "-c", "import socket; socket.socket().bind(('', 80))"]
    assert [(await rt.run(bind, user=user)).ok for user in ("root", "nobody")] == [True, False]


@pytest.mark.docker
async def test_it_has_no_capability_or_unmasked_file_that_docker_lacks(rt):
    async def covered(sandbox):
        points = [
            line.split()[1] for line in (await sandbox.read_text("/proc/mounts")).splitlines()
        ]
        return {point for point in points if point.startswith("/proc/")}

    async with ar.create(DOCKER, network="none") as docker:
        ours, theirs = [int((await status_of(each))["CapBnd"], 16) for each in (rt, docker)]
        assert theirs ^ ours == 1 << 27
        assert await covered(rt) >= await covered(docker) > set()


def test_no_later_mount_of_the_hosts_reaches_it(tmp_path):
    """It would arrive writable, even below a read-only one. The host is a namespace of ours."""
    program = f"""
import subprocess, anyruntime as ar
with ar.sync.create({source_of(BUBBLEWRAP)}, network="none", mounts="{tmp_path}:/data") as rt:
    subprocess.run("mount -t tmpfs late sub && : > sub/late", shell=True, check=True)
    print(rt.shell("echo /data/* /data/sub/*").stdout)
"""
    if os.geteuid():
        pytest.skip("it takes root")
    script = 'mount -t tmpfs own "$0" && mount --make-shared "$0" && cd "$0" && mkdir sub && "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path, sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True).split() == ["/data/sub", "/data/sub/*"]


def test_the_harnesss_groups_stay_out():
    if os.geteuid():
        pytest.skip("it takes root")
    program = f"""
import anyruntime as ar
with ar.sync.create({source_of(BUBBLEWRAP)}, network="none") as rt:
    print(rt.shell("id -G").stdout)
"""
    assert subprocess.check_output([sys.executable, "-c", program], extra_groups=[4]).split() == [
        b"0"
    ]
