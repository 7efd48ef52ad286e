"""The upper folder of a real overlay, saved as a layer."""

import os
import sys
import time

import pytest

import anyruntime as ar
from anyruntime._store import limits

from ..support.waiting import cancel_after, growing_delays, until
from .making import entry, tar
from .using import kept, layers_in, load, names_on, new_sandbox, run_in, run_on, running

ID, OTHER = "anyruntime-snapshot:a1", "anyruntime-snapshot:b2"
PYTHON = f"{sys.executable} -ISc"
DESCRIBE = f"""find . -mindepth 1 -printf '%P %y %m %U:%G %T@ %l\\n' | sort
stat -c '%n %s %h' file sparse; cksum file sparse
{PYTHON} 'import os; print(os.getxattr("file", "user.note"), os.getxattr("dir", "user.note"))'"""


async def save(store, image, folder, id=ID):
    await store.save_snapshot(id, image, folder / "upper", source="box")
    return await store.find_snapshot(id)


async def test_a_snapshot_keeps_all_that_the_sandbox_saw(store):
    image = await load(store, tar("gone", "gone2", "dir/old", entry("changed", b"1"), "same"))
    folder = new_sandbox(store, image)
    owner = "1000:1001" if store.ids.has_other_users else "0:0"
    script = f"""rm -r gone gone2 dir; mkdir dir closed; echo 2 >> changed; echo text > file
    ln file dir/again; ln file closed/third; ln -s /etc/passwd link; mkfifo pipe
    echo a > sparse; truncate -s 32M sparse; echo b >> sparse; truncate -s 64M sparse
    {PYTHON} 'import os; [os.setxattr(name, "user.note", b"1") for name in ("file", "dir")]'
    chown -h {owner} file link pipe dir; chmod 4751 file; chmod 0 closed
    """
    seen = await run_in(store, folder, script + DESCRIBE)
    snapshot = await save(store, image, folder)
    assert await run_on(store, snapshot, DESCRIBE) == seen
    assert (snapshot.id, snapshot.layers[:-1]) == (ID, image.layers)
    assert (store.root / "layers" / snapshot.layers[-1] / "root/sparse").stat().st_blocks < 1000
    assert sorted(os.listdir(store.root / "layers" / snapshot.layers[-1])) == ["ref", "root"]


async def test_a_snapshot_is_a_copy_and_outlives_what_it_rests_on(store):
    image = await load(store, tar("a"))
    folder, began = new_sandbox(store, image), time.time()
    await run_in(store, folder, "echo before > b")
    first = await save(store, image, folder)
    (folder / "upper/b").write_text("after")
    child = new_sandbox(store, first)
    await run_in(store, child, "rm a")
    second = await save(store, first, child, OTHER)
    listed = await store.list_snapshots()
    assert [(s.id, s.source, s.created >= began) for s in listed] == [
        (id, "box", True) for id in (ID, OTHER)
    ]
    with pytest.raises(ar.SandboxError, match="is taken"):
        await save(store, image, folder)
    await store.remove_image(image.name)
    assert [await store.remove_snapshot(ID) for _ in range(2)] == [True, False]
    await store.release(folder)
    await store.release(child)
    assert await store.prune() == (0, 0)
    last = new_sandbox(store, second)
    await store.remove_snapshot(OTHER)
    assert await run_in(store, last, "ls; cat b") == ["b", "before"]
    await store.release(last)
    assert kept(store) == []


async def test_a_malformed_id_names_no_snapshot(store):
    assert await store.find_snapshot("../images") is None
    with pytest.raises(ar.ConfigError, match="not a snapshot's id"):
        await store.remove_snapshot("../images")


async def test_a_failed_save_leaves_nothing(store, monkeypatch):
    image = await load(store, tar("a"))
    folder, before = new_sandbox(store, image), kept(store)
    dig = 'import os\nfor _ in range(2100): os.mkdir("d"); os.chdir("d")'
    await run_in(store, folder, f"cd ../upper; {PYTHON} '{dig}'")
    with pytest.raises(ar.SandboxError, match="nested more than 2048 deep"):
        await save(store, image, folder)
    monkeypatch.setattr(limits, "SNAPSHOT_LAYERS", 1)
    with pytest.raises(ar.SandboxError, match="more than 1 layers"):
        await save(store, image, folder)
    assert kept(store) == before


async def test_a_cancelled_save_is_whole_or_absent(store):
    image = await load(store, tar("a"))
    folder, before = new_sandbox(store, image), kept(store)
    (folder / "upper/b").touch()
    for delay in growing_delays(1.5):
        task = await cancel_after(delay, save(store, image, folder), repeatedly=True)
        if snapshot := await store.find_snapshot(ID):
            assert await names_on(store, snapshot) == ["a", "b"]
            await store.remove_snapshot(ID)
        assert kept(store) == before
        if not task.cancelled():
            break


@pytest.mark.lengthy
async def test_removal_clears_what_a_killed_save_left(store, harness):
    image = await load(store, tar("a"))
    folder, before = new_sandbox(store, image), kept(store)
    for step in ("store._layers.publish", "module.write_record"):
        program = f"""
            from anyruntime._linux.id_mapping import IdMapping
            from anyruntime._store import store as module
            from pathlib import Path
            store = module.Store(IdMapping.current())
            {step} = lambda *args: os._exit(9)
            image = asyncio.run(store.find("{image.name}"))
            asyncio.run(store.save_snapshot("{ID}", image, Path("{folder}/upper"), source="box"))
        """
        assert await harness(program).wait() == 9
        assert kept(store) != before
        assert not await store.remove_snapshot(ID)
        assert kept(store) == before


async def test_files_that_change_meanwhile_neither_fail_a_save_nor_lead_outside(store, outside):
    image = await load(store, tar("a"))
    folder = new_sandbox(store, image)
    churn = f"""import os
names = [str(number) for number in range(30)]
while True:
    for make in (os.mkdir, lambda n: os.symlink("{outside}", n), os.mkfifo, os.mknod,
                 lambda n: os.symlink("{outside}/secret", n)):
        for name in names:
            if os.path.lexists(name):
                (os.rmdir if os.path.isdir(name) and not os.path.islink(name) else os.unlink)(name)
            make(name)"""
    async with running(run_in(store, folder, f"exec {PYTHON} '{churn}'")) as task:
        await until(lambda: os.listdir(folder / "upper") or task.done())
        for _ in range(15):
            root = store.root / "layers" / (await save(store, image, folder)).layers[-1] / "root"
            real = [path for path in root.iterdir() if not path.is_symlink()]
            assert not any(os.listdir(p) if p.is_dir() else p.stat().st_size for p in real)
            await store.remove_snapshot(ID)
        assert not task.done()
    assert layers_in(store) == set(image.layers)
