"""Mounts, limits and the other options, on images that may be hostile."""

import encodings
import os
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime.backends.bubblewrap import _mount

from ..support import leaks
from ..support.specs import BARE_BUBBLEWRAP, BUBBLEWRAP, DEBIAN

pytestmark = pytest.mark.bubblewrap

OFFLINE = ar.create(BUBBLEWRAP, network="none").config


@pytest.fixture
async def snapshot_after():
    """Makes an image of a script's changes, as a snapshot."""
    made = []

    async def snapshot_after(script):
        async with ar.create(OFFLINE) as rt:
            await rt.shell(script, check=True)
            made.append(await rt.snapshot())
        return made[-1].id

    yield snapshot_after
    for snapshot in made:
        await snapshot.delete()


async def test_mounts_are_read_only_unless_they_say_otherwise(tmp_path):
    for name in ("data", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "data/f").write_text("in a folder")
    (tmp_path / "one, file").write_text("alone")
    mounts = [f"{tmp_path}/data:/new/data", f"{tmp_path}/out:/out/:rw"]
    mounts.append(ar.Mount(tmp_path / "one, file", "/opt/a b/file"))
    async with ar.create(OFFLINE, mounts=mounts, tmpfs="/out/scratch") as rt:
        assert (await rt.shell("cat /new/data/f '/opt/a b/file'")).stdout == "in a folderalone"
        for path in ("/new/data/f", "/opt/a b/file"):
            with pytest.raises(OSError, match="Read-only"):
                await rt.write_text(path, "changed")
        await rt.shell("echo kept > /out/f; echo lost > /out/scratch/f", check=True)
    assert (tmp_path / "out/f").read_text() == "kept\n"
    assert [*(tmp_path / "out/scratch").iterdir()] == []


async def test_a_missing_source_fails_the_start(tmp_path):
    with pytest.raises(ar.StartFailed, match=f"{tmp_path}/none: No such file"):
        await ar.create(OFFLINE, mounts=f"{tmp_path}/none:/data").start()
    assert leaks.stored_sandboxes(os.getpid()) == []


async def test_a_mount_follows_the_images_links_inside_the_image(tmp_path, snapshot_after):
    (host := tmp_path / "host").mkdir()
    (source := tmp_path / "source").mkdir()
    (source / "f").write_text("mounted")
    links = f"ln -s {host} /plain; ln -s /oldroot{host} /old; ln -s ../../../../..{host} /up"
    mounts = [f"{source}:/{name}/{name}" for name in ("plain", "old", "up")]
    options = {"mounts": mounts, "tmpfs": "/old/t", "read_only": True, "workdir": "/old/work"}
    async with ar.create(OFFLINE, snapshot=await snapshot_after(links), **options) as rt:
        assert (await rt.shell("cat /plain/plain/f /old/old/f /up/up/f")).stdout == "mounted" * 3
    assert [*host.iterdir()] == []


async def test_a_link_cannot_put_a_mount_over_etc(tmp_path, snapshot_after):
    snapshot = await snapshot_after("ln -s /etc /data")
    with pytest.raises(ar.StartFailed, match="/data: it leads to /etc"):
        await ar.create(OFFLINE, snapshot=snapshot, mounts=f"{tmp_path}:/data").start()


async def test_links_at_the_systems_mount_points_lead_nowhere(image_with, tmp_path):
    """No command can replace those, so the links are written into a layer."""
    (host := tmp_path / "host").mkdir()
    (upper := tmp_path / "upper/etc").mkdir(parents=True)
    for name in ("dev", "proc", "sys", "etc/hosts", "etc/resolv.conf", ".anyruntime"):
        (upper.parent / name).symlink_to(f"/oldroot{host}/{name.replace('/', '-')}")
    async with ar.create(OFFLINE, snapshot=await image_with(upper.parent)) as rt:
        assert "localhost" in await rt.read_text("/etc/hosts")
    assert [*host.iterdir()] == []


async def test_a_read_only_root_has_its_workdir_and_its_tmpfs():
    tmpfs = ["/scratch:size=1m,noexec,mode=700", "/dev/shm:size=2m"]
    async with ar.create(OFFLINE, read_only=True, workdir="/new/work", tmpfs=tmpfs) as rt:
        assert (await rt.shell("pwd")).stdout == "/new/work\n"
        for path in ("f", "/etc/hosts"):
            with pytest.raises(OSError, match="Read-only"):
                await rt.write_text(path, "")
        sizes = await rt.shell("stat -c %a /scratch; df -k --output=size /scratch /dev/shm")
        assert sizes.stdout.split() == ["700", "1K-blocks", "1024", "2048"]
        assert (await rt.shell("cp /bin/true /scratch && /scratch/true")).exit_code == 126


async def test_shm_hosts_and_ulimits():
    options = {"shm_gb": 0.25, "extra_hosts": {"db": "192.0.2.7"}, "ulimits": {"nofile": 99}}
    async with ar.create(OFFLINE, **options) as rt:
        script = "df -k --output=size /dev/shm | tail -1; getent hosts db; ulimit -n"
        assert (await rt.shell(script)).stdout.split() == ["262144", "192.0.2.7", "db", "99"]


async def test_the_copy_of_python_is_read_only_and_stays_out_of_snapshots(store):
    async with ar.create(BARE_BUBBLEWRAP) as rt:
        assert (await rt.shell("ls /.anyruntime/loader && ! touch /.anyruntime/f")).ok
        snapshot = await rt.snapshot()
    try:
        assert store.size_of(await store.find_snapshot(snapshot.id)) < 10_000 + store.size_of(
            await store.find(BARE_BUBBLEWRAP.image)
        )
    finally:
        await snapshot.delete()


async def test_with_no_python_anywhere_the_start_says_so():
    with pytest.raises(ar.StartFailed, match=r"no usable Python.*none could be lent"):
        await ar.create(BARE_BUBBLEWRAP, guest_image=BARE_BUBBLEWRAP.image).start()


async def test_a_snapshot_refuses_to_lose_a_tmpfs(tmp_path):
    async with ar.create(OFFLINE, tmpfs="/scratch", mounts=f"{tmp_path}:/host:rw") as rt:
        await rt.shell("echo > /host/f; echo > /dev/shm/f", check=True)
        await (await rt.snapshot()).delete()
        await rt.write_text("/scratch/f", "")
        with pytest.raises(ar.Unsupported, match="has changed /scratch"):
            await rt.snapshot()


async def test_a_snapshot_has_deletions_and_no_proxy_settings():
    async with ar.create(OFFLINE, network=ar.Network(allow=["example.com"])) as rt:
        await rt.shell("rm -r /usr/share/doc /bin/ls; mkdir /usr/share/doc", check=True)
        assert (await rt.shell("cat /etc/profile.d/anyruntime-proxy.sh")).ok
        (copy,) = await rt.fork(1, network="none")
    async with copy:
        script = "echo /usr/share/doc/* /bin/l[s] /etc/profile.d/anyr*"
        assert (await copy.shell(script)).stdout == f"{script[5:]}\n"


async def test_a_command_over_the_memory_limit_is_killed_and_the_sandbox_lives(needs):
    needs("resource_limits")
    async with ar.create(OFFLINE, memory_gb=1 / 16, cpus=0.5, pids_limit=20) as rt:
        assert leaks.cgroups_of(rt.name)
        assert (await rt.run(["python3", "-c", "b'x' * 200_000_000"])).exit_code == 137
        many = await rt.shell("for n in $(seq 30); do sleep 1 & done; wait")
        assert "fork" in many.stderr.lower()
    await leaks.removals()
    assert leaks.cgroups_of(rt.name) == []


async def test_a_sandbox_whose_guest_is_killed_for_memory_says_so(needs):
    needs("resource_limits")
    async with ar.create(OFFLINE, memory_gb=1 / 32, shm_gb=1) as rt:
        with pytest.raises(ar.SandboxGone) as caught:
            await rt.write_bytes("/dev/shm/f", bytes(100_000_000))
    assert caught.value.reason == "out_of_memory"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mounts": "/tmp:/proc/x"}, "among the folders that it mounts itself"),
        ({"mounts": "/tmp://dev/../dev"}, "among the folders that it mounts itself"),
        ({"tmpfs": "/sys"}, "among the folders that it mounts itself"),
        ({"mounts": ["/tmp:/a", "/var:/a/"]}, "a target of its own"),
        ({"extra_hosts": "h:host-gateway"}, "reach_host"),
        ({"tmpfs": "/t:suid"}, "/t cannot have 'suid'"),
        ({"tmpfs": "/t:dev"}, "/t cannot have 'dev'"),
        ({"disk_gb": 1}, "cannot honour.*disk_gb"),
        ({"gpu": 1}, "cannot honour.*gpu"),
        ({"dockerfile": "Dockerfile"}, "dockerfile"),
        ({"image": "Upper/Case"}, "not an image name"),
    ],
)
def test_what_it_cannot_honour_is_refused_before_the_start(options, message):
    with pytest.raises(ar.ConfigError, match=message):
        ar.create(BUBBLEWRAP, **options)


def test_a_profiles_path_to_an_image_starts_from_its_folder(tmp_path):
    (profile := tmp_path / "p.toml").write_text('type = "bubblewrap"\nimage = " OCI:.my images:v1"')
    assert ar.create(profile).config.image == f"oci:{tmp_path}/.my images:v1"


@pytest.fixture
async def image_with(store):
    """Makes an image of the Debian one, with a folder's files on top and another config."""
    made = []

    async def image_with(upper, **changes):
        upper.mkdir(exist_ok=True)
        made.append(f"anyruntime-snapshot:{os.urandom(8).hex()}")
        image = replace(await store.find(DEBIAN), **changes)
        await store.save_snapshot(made[-1], image, upper, source="test")
        return made[-1]

    yield image_with
    for name in made:
        await store.remove_snapshot(name)


async def test_no_code_of_an_image_runs_while_its_mounts_are_made(tmp_path, image_with):
    """A traceback would read our program's source in the image, and import the codec it names."""
    upper = tmp_path / "upper"
    codec = f"{Path(encodings.__file__).parent}/planted.py"
    planted = {_mount.__file__: "# coding: planted\n", codec: "open('/ran', 'w')"}
    for path, text in planted.items():
        (file := upper / path.lstrip("/")).parent.mkdir(parents=True)
        file.write_text(text)
    snapshot = await image_with(upper, config={"WorkingDir": "/a" * 1500})
    with pytest.raises(ar.StartFailed, match="nested too deeply"):
        await ar.create(OFFLINE, snapshot=snapshot, read_only=True).start()


async def test_an_images_variables_are_all_there_and_stay_out_of_ps(tmp_path, image_with):
    env = [f"V{number}=hunter2" for number in range(3100)]
    snapshot = await image_with(tmp_path / "upper", config={"Env": [*env, "UNSET"]})
    async with ar.create(OFFLINE, snapshot=snapshot) as rt:
        assert (await rt.shell("echo $V0 $V3099 ${UNSET-no}")).stdout == "hunter2 hunter2 no\n"
        assert not [row for row in leaks.process_table().values() if "V0 hunter2" in row[-1]]


async def test_a_python_that_speaks_like_the_launcher_is_only_unusable(snapshot_after):
    script = (
        "f=/usr/local/bin/python3; rm -f $f; printf '%s\\n' '#!/bin/sh' 'echo bwrap: no >&2' >$f"
    )
    snapshot = await snapshot_after(f"{script}; chmod +x $f")
    async with ar.create(OFFLINE, snapshot=snapshot) as rt:
        assert (await rt.shell("ls /.anyruntime/loader")).ok


async def test_an_image_for_another_cpu_fails_the_start(tmp_path, image_with):
    (folder := tmp_path / "upper/usr/bin").mkdir(parents=True)
    for name in ("sh", "python3"):  # No machine has a handler for this CPU.
        (folder / name).write_bytes(b"\x7fELF\2\1\1".ljust(16, b"\0") + b"\2\0\xff\xff" + bytes(99))
        (folder / name).chmod(0o755)
    snapshot = await image_with(
        tmp_path / "upper", platform="linux/vax", config={"Env": ["PATH=/x"]}
    )
    with pytest.raises(ar.Unsupported, match="which is for linux/vax"):
        await ar.create(OFFLINE, snapshot=snapshot).start()


async def test_a_snapshot_keeps_the_mode_of_etc(snapshot_after):
    async with ar.create(OFFLINE, snapshot=await snapshot_after("chmod 775 /etc")) as rt:
        assert (await rt.shell("stat -c %a /etc")).stdout == "775\n"


async def test_pids_limit_counts_only_the_sandboxs_processes(needs):
    needs("resource_limits")
    async with ar.create(OFFLINE, pids_limit=2) as rt:
        assert (await rt.run(["true"])).ok
        async with await rt.spawn(["sleep", "60"]):
            with pytest.raises(ar.SandboxFull):
                await rt.run(["true"])


@pytest.mark.parametrize("option", ["ro", "noexec", "suid", "uid=5", "nr_inodes=9"])
def test_an_option_that_dev_shm_would_not_get_is_refused(option):
    with pytest.raises(ar.Unsupported, match=f"/dev/shm cannot have '{option.partition('=')[0]}'"):
        ar.create(BUBBLEWRAP, tmpfs=[f"/dev/shm:size=1m,nosuid,{option}"])


async def test_a_tmpfs_of_another_user_takes_user_switching():
    options = {"tmpfs": "/t:uid=1000"}
    if "user_switching" in ar.create(OFFLINE).capabilities:
        async with ar.create(OFFLINE, **options) as rt:
            assert (await rt.shell("stat -c %u /t")).stdout == "1000\n"
    else:
        with pytest.raises(ar.Unsupported, match="subordinate ids"):
            ar.create(OFFLINE, **options)


@pytest.mark.parametrize("deleted", ["taken", "listed", "pickled"])
async def test_a_snapshot_stays_with_its_store_when_the_default_changes(
    rt, store, monkeypatch, deleted
):
    snapshot = await rt.snapshot()
    [listed] = [each for each in await ar.list_snapshots(OFFLINE) if each == snapshot]
    pickled = pickle.loads(pickle.dumps(snapshot))
    with monkeypatch.context() as changed:
        changed.setenv("ANYRUNTIME_STORE_DIR", "/nonexistent")
        for copy in (*await rt.fork(1), ar.create(snapshot=pickled)):
            async with copy:
                await copy.run(["true"], check=True)
        await {"taken": snapshot, "listed": listed, "pickled": pickled}[deleted].delete()
    assert rt.name not in [each.source for each in await store.list_snapshots()]


@pytest.mark.parametrize("options", [{"store": "/elsewhere"}, {"subordinate_ids": False}])
async def test_a_fork_cannot_leave_its_store(rt, options):
    with pytest.raises(ar.ConfigError, match=f"cannot take `{next(iter(options))}`"):
        await rt.fork(1, **options)
