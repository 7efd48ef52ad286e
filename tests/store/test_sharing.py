"""Who keeps a layer, and what happens when processes meet or die."""

import asyncio
import gc
import os
import pickle
import subprocess
import sys

import pytest

import anyruntime as ar
from anyruntime._store.store import LayerGone, Store

from ..support import leaks
from ..support.packages import ROOT
from ..support.waiting import cancel_after, growing_delays, until
from .making import Image, digest, tar
from .using import kept, layers_in, load, names_on, new_sandbox, obtain, run_in, running, state_of

PULLER = """
from anyruntime._linux.id_mapping import IdMapping
from anyruntime._store.store import Store
store = Store(IdMapping.current())
options = dict(platform=None, pull="missing", pull_timeout=200, response_timeout=200)
print(asyncio.run(store.obtain(os.environ["NAME"], **options)).id)
"""


async def test_a_store_is_private_and_made_only_when_it_is_written(store):
    again = pickle.loads(pickle.dumps(store))
    assert await again.find("python") is None
    assert (await again.list_snapshots(), await again.prune()) == ([], (0, 0))
    assert not await again.remove_snapshot("anyruntime-snapshot:1")
    assert not store.root.parents[1].exists()
    await load(again, tar("a"))
    assert store.root.stat().st_mode & 0o777 == 0o700


async def test_a_store_that_cannot_be_made_is_named(store, outside):
    with pytest.raises(ar.StartFailed, match=r"secret.*ANYRUNTIME_STORE_DIR"):
        await obtain(Store(store.ids, outside / "secret"), "oci:/nowhere")


@pytest.mark.lengthy
async def test_a_stored_image_takes_no_slow_import(store, harness):
    image = await load(store, tar("a"))
    slow = "{'httpx', 'tarfile', 'anyruntime._engine.client', 'anyruntime._store.pull'}"
    child = harness(f"{PULLER}print({slow} & set(sys.modules))", NAME=image.name)
    assert [await child.line(), await child.line()] == [image.id, "set()"]


async def test_a_layer_goes_with_its_last_user(store):
    first, second = [await load(store, tar("base"), tar(name)) for name in "ab"]
    assert first.layers[0] == second.layers[0]
    one, other = new_sandbox(store, first), new_sandbox(store, first)
    assert [record.image for record in await store.remove_image(first.name)] == [first]
    assert await store.prune() == (0, 0)
    await store.release(one)
    assert await run_in(store, other, "ls") == ["a", "base"]
    for _ in range(2):
        await store.release(other)
        assert layers_in(store) == set(second.layers)
    with pytest.raises(LayerGone):
        store.hold(first.layers, one)
    await store.remove_image(second.id[7:19])
    assert kept(store) == []


async def test_a_derived_layer_is_made_once_and_stays_until_it_is_pruned(store):
    calls = []

    async def fill(root):
        calls.append(os.listdir(root))
        (root / "python").write_text("four")
        if len(calls) == 1:
            raise ValueError

    with pytest.raises(ValueError):
        await store.make_layer("a/key", fill)
    assert kept(store) == []
    (layer,) = set(await asyncio.gather(*(store.make_layer("a/key", fill) for _ in range(3))))
    assert calls == [[], []]
    folder = new_sandbox(store, await load(store, tar("a")))
    store.hold([layer], folder)
    assert await store.prune() == (0, 0)
    assert await run_in(store, folder, "ls") == ["a", "python"]
    await store.release(folder)
    store.hold([layer], folder)
    await store.remove_tree(folder)
    assert await store.prune() == (1, 4)


@pytest.mark.parametrize("depth", [2, 3000])
async def test_any_tree_is_removed_and_no_link_is_followed(store, outside, depth):
    before, folder = state_of(outside), new_sandbox(store, await load(store, tar("a")))
    program = f"""import os
for _ in range({depth}): os.mkdir("d"); os.chdir("d")
os.symlink("{outside}", "link"); os.chmod(".", 0)
os.chown("..", {1000 if store.ids.has_other_users else 0}, 0)"""
    await run_in(store, folder, f"cd ../upper; {sys.executable} -Ic '{program}'")
    (link := store.sandboxes / "link").symlink_to(outside)
    for path in (folder, folder, link):
        await store.remove_tree(path)
    assert (os.listdir(store.sandboxes), state_of(outside)) == ([], before)


@pytest.mark.lengthy
async def test_pulls_at_once_fetch_each_layer_once(store, registry, harness):
    images = {tag: Image(tar("base"), tar(tag)) for tag in "ab"}
    names = [registry.push(image, tag) for tag, image in images.items()]
    base, go = images["a"].layers[0], asyncio.Event()

    async def hold_back(request):
        if request.path.endswith(digest(base)):
            await go.wait()

    registry.intercept = hold_back
    children = [harness(PULLER, NAME=name) for name in names]
    await until(lambda: all(registry.asked_for(image.layers[1]) for image in images.values()))
    ours = asyncio.gather(*(obtain(store, name) for name in names * 3))
    assert await store.prune() == (0, 0)
    go.set()
    ids = [image.id for image in images.values()]
    assert [image.id for image in await ours] == ids * 3
    assert [await child.line() for child in children] == ids
    assert [await child.wait() for child in children] == [0, 0]
    assert len([request for request in registry.requests if "/blobs/" in request.path]) == 5


async def test_a_pull_keeps_its_finished_layers_from_prune_and_for_the_next_try(store, registry):
    image = Image(tar("a"), tar("b"))
    registry.intercept = lambda r: r.path.endswith(digest(image.layers[1])) and asyncio.Future()
    async with running(obtain(store, name := registry.push(image))):
        await until(lambda: layers_in(store))
        assert await store.prune() == (0, 0)
    assert await store.find(name) is None
    registry.intercept = lambda request: None
    assert await names_on(store, await obtain(store, name)) == ["a", "b"]
    assert len(registry.asked_for(image.layers[0])) == 1


@pytest.mark.lengthy
async def test_a_pull_that_is_cancelled_at_any_moment_leaves_nothing(store, registry):
    name = registry.push(Image(tar("a"), tar("b")))
    for delay in growing_delays(1.5):
        task = await cancel_after(delay, obtain(store, name), repeatedly=True)
        assert leaks.descendants(os.getpid()) == {}
        assert not [path for path in kept(store) if path.startswith(("drafts", "locks"))]
        if not task.cancelled():
            break
        await store.prune()
        assert await store.find(name) or kept(store) == []
    assert await names_on(store, task.result()) == ["a", "b"]


@pytest.mark.lengthy
async def test_a_killed_pull_leaves_no_process_and_nothing_broken(store, tmp_path, harness):
    slow = tar("a")[:512] + tar("b")[:512] * 100_000 + tar("last")
    name = Image(slow, compress=bytes).save(path := tmp_path / "slow.tar")
    child = harness(PULLER, NAME=name)
    await until(lambda: [*store.root.glob("drafts/*/root/a")])
    (helper,) = leaks.descendants(child.pid)
    await child.kill()
    await until(lambda: not leaks.still_running([helper]))
    assert await store.find(name) is None
    assert kept(store) and not [*store.root.glob("*/*/root/last")]
    await store.prune()
    assert kept(store) == []
    Image(tar("b")).save(path)
    assert await names_on(store, await obtain(store, name)) == ["b"]


@pytest.mark.lengthy
@pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")
@pytest.mark.parametrize("options", [[], ["--no-ids"]], ids=["subordinate ids", "one id"])
def test_an_ordinary_user_gets_the_same(store, options):
    chosen = "owners or whiteouts or leaves_out or inside_the_layer or any_tree or snapshot_keeps"
    command = [ROOT / "tests/bubblewrap/as-user.sh", *options, "env"]
    command += [f"PYTHONPATH={ROOT / 'src'}", sys.executable, "-m", "pytest"]
    command += [f"tests/store/test_{name}.py" for name in ("layers", "sharing", "snapshots")]
    done = subprocess.run([*command, "-k", chosen], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


@pytest.mark.lengthy
async def test_a_pull_that_is_cancelled_at_any_turn_leaves_no_socket(store, registry):
    """A collection would close a lost socket, and so hide it."""
    name = registry.push(Image(tar("a"), tar("b")))
    gc.disable()
    try:
        for turns in [*range(60)] * 2:
            task = asyncio.create_task(obtain(store, name))
            for _ in range(turns):
                await asyncio.sleep(0.00001)
            while task.cancel():
                await asyncio.sleep(0)
            await asyncio.sleep(0.002)
            transports = asyncio.get_running_loop()._transports.values()
            assert all(each.is_closing() for each in transports), turns
            if not task.cancelled():
                await store.remove_image(name)
            await store.prune()
    finally:
        gc.enable()
