"""The calls on entries, beyond what the conformance checks may do on a user's machine."""

import asyncio
import errno
import os
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._channel import operations

from ..support.specs import DOCKER, on_channel_backends, on_containers
from ..support.waiting import until

DESCRIBE = "cd $0 && find . -printf '%p %y %m %u %l %T@\\n' | sort && cat sub/big | cksum"


@on_containers({"user_switching"})
async def test_each_call_has_the_users_rights(spec):
    async with ar.create(spec) as rt:
        await rt.shell("mkdir -m 700 /closed; mkdir /shut; touch /closed/f /shut/f", check=True)
        nobody = rt.bind(user="nobody")
        for call in (
            *(nobody.stat("/closed/f"), nobody.exists("/closed/f"), nobody.list_dir("/closed")),
            *(nobody.make_dir("/shut/d"), nobody.move("/shut/f", "/tmp/f")),
            *(nobody.remove("/shut/f"), nobody.remove("/shut", recursive=True)),
            nobody.read_bytes("/closed/f", length=1),
        ):
            with pytest.raises(PermissionError):
                await call
        assert await rt.exists("/shut/f")
        await nobody.make_dir("/tmp/a/b", mode=0o2775)
        owners = await rt.run(["stat", "-c", "%U %a", "/tmp/a", "/tmp/a/b"])
        assert owners.stdout == "nobody 755\nnobody 2775\n"


@on_containers({"user_switching"})
async def test_each_user_has_a_home_of_their_own(spec):
    async with ar.create(spec) as rt:
        await rt.shell(
            "echo ann:x:4000:4000::/home/ann:/bin/sh >>/etc/passwd; install -d -o ann /home/ann",
            check=True,
        )
        await rt.write_text("~/f", "ann's", user="ann")
        await rt.write_text("~/f", "root's")
        assert (await rt.run(["cat", "/home/ann/f", "/root/f"])).stdout == "ann'sroot's"
        assert (await rt.bind(cwd="~").run(["pwd"], user="ann")).stdout == "/home/ann\n"
        async with await rt.session(user="ann", cwd="~/") as session:
            assert (await session.run("pwd")).stdout == "/home/ann\n"
        assert not await rt.exists("./~")
        with pytest.raises(FileNotFoundError, match="HOME"):
            await rt.bind(env={"HOME": "relative"}).write_text("~/f", "")


async def test_a_local_tilde_is_the_harnesss_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text("text")
    async with ar.create("subprocess") as rt:
        await rt.upload("~/in", "~/f")
        await rt.download("~/f", "~/out")
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


@on_containers()
async def test_a_move_to_another_file_system_keeps_all(spec):
    async with ar.create(spec) as rt:
        await rt.shell(
            "mkdir -p t/sub t/closed; head -c 3000000 /dev/urandom >t/sub/big; mkfifo t/pipe; "
            "ln -s /etc t/link; touch t/closed/f; chmod 4751 t/sub/big; chmod 555 t/closed; "
            "chown -h nobody t/link t/sub 2>&-; ln -s t top",
        )
        before = await rt.run(["sh", "-c", DESCRIBE, "t"], check=True)
        await rt.move("t", "/dev/shm/new/t")
        await rt.move("top", "/dev/shm/new/top")
        assert (await rt.run(["sh", "-c", DESCRIBE, "/dev/shm/new/top"])).stdout == before.stdout
        assert await rt.list_dir() == []
        # An overlay cannot rename a folder of its image either.
        names = [entry.name for entry in await rt.list_dir("/etc/apt")]
        await rt.move("/etc/apt", "/etc/moved")
        assert [entry.name for entry in await rt.list_dir("/etc/moved")] == names != []
        assert not await rt.exists("/etc/apt")


@on_containers()
async def test_a_move_that_fails_halfway_loses_and_leaves_nothing(spec):
    async with ar.create(spec, shm_gb=0.001) as rt:
        await rt.shell("mkdir t; echo small >t/a; head -c 3000000 /dev/urandom >t/big", check=True)
        with pytest.raises(OSError) as full:
            await rt.move("t", "/dev/shm/t")
        assert full.value.errno == errno.ENOSPC
        assert await rt.list_dir("/dev/shm") == []
        assert [entry.size for entry in await rt.list_dir("t")] == [6, 3000000]


@on_containers()
async def test_a_cancelled_move_leaves_no_draft(spec):
    async with ar.create(spec) as rt:
        await rt.shell("truncate -s 1T big", check=True)  # Its holes take no room.
        moving = asyncio.create_task(rt.move("big", "/dev/shm/big"))
        await until(lambda: rt.list_dir("/dev/shm"))  # Other calls go on meanwhile.
        moving.cancel()
        await asyncio.wait([moving])
        assert moving.cancelled()
        assert (await rt.list_dir("/dev/shm"), await rt.exists("big")) == ([], True)


@on_channel_backends()
async def test_a_tree_of_any_depth_is_removed(spec):
    async with ar.create(spec) as rt:
        dig = (
            "import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d'); open('f', 'w').close()"
        )
        await rt.run(["python3", "-c", dig], check=True)
        await rt.remove("d", recursive=True)
        assert await rt.list_dir() == []


async def test_the_workdir_is_not_removed_by_a_slip(tmp_path):
    (tmp_path / "d").mkdir()
    async with ar.create("subprocess", workdir=str(tmp_path / "d")) as rt:
        await rt.write_text("f", "")
        for path in (".", "./", "..", "x/..", "", None, "~", "~/", Path("./~")):
            with pytest.raises((OSError, ar.ConfigError)):
                await rt.remove(path, recursive=True)
        with pytest.raises(TypeError, match="recursive"):
            await rt.remove("f", recursive="no")
        assert await rt.exists("f") and await rt.exists("~")


async def test_a_path_through_the_tree_that_goes():
    async with ar.create("subprocess") as rt:
        await rt.make_dir("d/sub")
        await rt.remove("d/sub/../../d", recursive=True)
        assert await rt.list_dir() == []


async def test_two_removals_of_one_tree_both_wait_for_its_end():
    async with ar.create("subprocess") as rt:
        await rt.shell(
            "for n in $(seq 40); do mkdir -p t/$n/a t/$n/b; touch $(seq -f t/$n/a/%g 30); done"
        )

        async def remove():
            await rt.remove("t", recursive=True)
            return await rt.exists("t")

        assert await asyncio.gather(remove(), remove()) == [False, False]


@pytest.mark.docker
async def test_a_move_between_two_views_of_one_folder_loses_nothing(tmp_path):
    (tmp_path / "d/sub").mkdir(parents=True)
    (tmp_path / "d/sub/f").write_text("kept")
    mounts = [f"{tmp_path}:/a:rw", f"{tmp_path}/d/sub:/b:rw"]
    async with ar.create(DOCKER, mounts=mounts) as rt:
        await rt.move("/a/d/sub/f", "/b/f")
        with pytest.raises(OSError) as inside:
            await rt.move("/a/d", "/b/d")
    assert inside.value.errno == errno.EINVAL
    assert [path.read_text() for path in (tmp_path / "d/sub").iterdir()] == ["kept"]


async def test_a_long_listing_is_whole_and_has_a_limit(tmp_path, monkeypatch):
    names = sorted(f"{number} {'x' * 200}" for number in range(3000))
    for name in names:
        (tmp_path / name).touch()
    async with ar.create("subprocess") as rt:
        assert [entry.name for entry in await rt.list_dir(tmp_path)] == names
        monkeypatch.setattr(operations, "MAX_ENTRIES", 1000)
        with pytest.raises(ar.FileTooLarge):
            await rt.list_dir(tmp_path)
        assert await rt.exists(tmp_path)


@pytest.mark.parametrize(
    "record", ["1 2 3 ../x", "1 2 3 ..", "1 2 3 ", "x 2 3 a", "1 2", "1 2 %s a" % ("9" * 400)]
)
def test_an_impossible_entry_from_the_guest_is_refused(record):
    with pytest.raises(operations.ProtocolError):
        operations._parse("/", record.encode(), has_name=True)
