"""`ls` and `gc` ask a backend's provider, and a failed removal is reported in one way."""

import asyncio
import subprocess
import sys

import pytest

import anyruntime as ar
from anyruntime.backends import Provider
from anyruntime.backends.subprocess import _supervisor

from ..support import leaks
from ..support.backends import PlainRuntime, register
from ..support.specs import DEBIAN, DOCKER


class Account(Provider):
    async def list_sandboxes(self):
        return [ar.SandboxInfo(type="plain", id="a", name=self.config.name, created=0, labels={})]

    async def list_snapshots(self):
        return [ar.Snapshot(self, id="s", created=1, source="a")]


async def test_listing_makes_no_runtime(monkeypatch):
    class Unmakeable(PlainRuntime):
        provider_class = Account

        def __init__(self, config):
            raise AssertionError

    register(monkeypatch, Unmakeable)
    [found] = await ar.list_sandboxes("plain", name="mine", require=[])
    assert (found.name, [s.id for s in await ar.list_snapshots("plain")]) == ("mine", ["s"])
    with pytest.raises(ar.Unsupported, match="cannot remove a by id"):
        await ar.remove_sandbox("plain", found)


@pytest.mark.parametrize(
    ("required", "refusal"), [("snapshots", ar.Unsupported), ("nonsense", ar.ConfigError)]
)
async def test_listing_checks_what_is_required(required, refusal):
    with pytest.raises(refusal, match=required):
        await ar.list_sandboxes("subprocess", require=[required])


async def test_the_constructor_of_a_subclass_can_choose_the_account(monkeypatch):
    class Base(PlainRuntime):
        provider_class = Account

    class Mine(Base):
        def __init__(self, config):
            super().__init__(config.model_copy(update={"name": "chosen"}))

    register(monkeypatch, Mine)
    assert [found.name for found in await ar.list_sandboxes("plain")] == ["chosen"]


async def test_a_folder_that_stays_is_a_failed_removal(monkeypatch, scratch_root):
    rt = await ar.create().start()
    [found] = await ar.list_sandboxes("subprocess")
    rt._supervised.process.kill()  # The supervisor would have removed it.
    with monkeypatch.context() as patch:
        patch.setattr(_supervisor, "REMOVE_TREE", ("/bin/sh", "-c", "exit 1"))
        for removal in (rt.stop, lambda: ar.remove_sandbox("subprocess", found)):
            with pytest.raises(ar.RemovalFailed, match=f"{rt.name} is not confirmed"):
                await removal()
    await rt.stop()
    assert leaks.scratch_folders(scratch_root) == []


@pytest.mark.docker
@pytest.mark.parametrize("kind", ["container", pytest.param("project", marks=pytest.mark.compose)])
async def test_an_engine_that_refuses_a_delete_is_a_failed_removal(kind, proxy, tmp_path):
    (tmp_path / "compose.yaml").write_text(
        f"services: {{main: {{image: '{DEBIAN}', command: sleep infinity}}}}"
    )
    options = {"image": None, "compose": tmp_path} if kind == "project" else {}
    rt = await ar.create(DOCKER, docker_host=proxy.host, network="none", **options).start()
    [found] = [each for each in await ar.list_sandboxes(rt.config) if each.name == rt.name]
    proxy.fail("DELETE /containers/.*", 500, times=2)
    with pytest.raises(ar.RemovalFailed, match=f"{rt.name}.* is not confirmed: staged failure"):
        await rt.stop()
    assert leaks.is_watched(rt.name)
    if kind == "project":  # A plain container has removed itself by now.
        with pytest.raises(ar.RemovalFailed, match="staged failure"):
            await ar.remove_sandbox(rt.config, found)
    else:
        with pytest.raises(ar.RemovalFailed):
            await rt.stop()
    await rt.stop()
    assert not leaks.is_watched(rt.name)


@pytest.mark.parametrize("kind", [ar.RemovalFailed, ar.AuthError])
@pytest.mark.parametrize("how", ["block", "pool", "adapter"])
async def test_a_failed_removal_costs_no_finished_work(how, kind, monkeypatch, caplog):
    class Stuck(PlainRuntime):
        async def _destroy(self):
            await super()._destroy()
            raise kind("it is stuck")

    register(monkeypatch, Stuck)
    if how == "block":
        async with ar.create("plain"):
            pass
    elif how == "pool":
        async with ar.Pool("plain", size=0) as pool, pool.acquire():
            pass
    else:
        await (await ar.create("plain").start())._stop_or_warn()
    assert "it is stuck" in caplog.text


async def test_an_adapter_calls_the_stop_of_a_subclass(monkeypatch):
    class Careful(PlainRuntime):
        async def stop(self):
            stopped.append(self.name)
            await super().stop()

    stopped = []
    register(monkeypatch, Careful)
    await (rt := await ar.create("plain").start())._stop_or_warn()
    assert (stopped, await rt.alive()) == ([rt.name], False)


GC_OF_A_STUCK_SANDBOX = """
import anyruntime as ar
from anyruntime._cli.main import main
from anyruntime._core import inventory

async def gc(spec, dry_run):
    print(spec.type)
    raise ar.RemovalFailed("it is stuck")

inventory.gc = gc
main()
"""


@pytest.mark.lengthy
async def test_gc_does_not_take_a_failed_removal_for_an_absent_backend():
    command = [sys.executable, "-c", GC_OF_A_STUCK_SANDBOX, "gc"]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode and "it is stuck" in done.stderr and "Skipped" not in done.stderr
    assert {"subprocess", "docker", "podman"} <= {*done.stdout.split()}
