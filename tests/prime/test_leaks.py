"""No sandbox is left to be paid for, and none of anyone else's is deleted."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from prime_sandboxes import APIClient, AsyncSandboxClient, CreateSandboxRequest, SandboxClient

import anyruntime as ar

from ..support import leaks
from ..support.waiting import allowing_for_load, cancel_after, growing_delays, until

HARNESS = """
async def main():
    async with ar.create("prime") as first, ar.create("prime") as second:
        await first.expose(80, public=True)
        print("ready")
        await asyncio.sleep(600)
try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""


async def test_cancelling_at_any_moment_of_start(cloud):
    cloud.configure(provision_seconds=0.02)
    async with ar.create("prime"):  # It keeps the client open.
        for delay in growing_delays(1.2):
            task = await cancel_after(delay, ar.create("prime").start(), repeatedly=True)
            if not task.cancelled():
                break
            assert len(cloud.sandboxes()) == 1, delay
        await task.result().stop()
    assert len(cloud.sandboxes(active=False)) > 2  # Some were cancelled after their create.


async def test_a_create_that_lands_after_its_deadline_is_found_by_its_label(cloud):
    cloud.inject("create", "late")
    starting = asyncio.create_task(ar.create("prime", start_timeout=allowing_for_load(0.3)).start())
    await until(lambda: cloud.requests("list"))
    cloud.release()
    with pytest.raises(ar.BackendUnavailable):
        await starting
    assert [sandbox["status"] for sandbox in cloud.sandboxes(active=False)] == ["TERMINATED"]


@pytest.mark.parametrize("status", [400, 402])
async def test_a_refused_create_stays_in_doubt_if_it_cannot_be_looked_for(cloud, status):
    cloud.inject("create", 400, times=None)
    cloud.inject("list", status, times=None)
    rt = ar.create("prime")
    with pytest.raises(ar.StartFailed):
        await rt.start()
    assert leaks.is_watched(rt.name)
    leaks.forget(rt.name)


async def test_a_create_that_was_cut_stays_watched_while_the_account_is_unpaid(cloud):
    cloud.inject("create", "cut")
    cloud.inject("create", 402)
    cloud.inject("list", 402, times=None)
    rt = ar.create("prime")
    with pytest.raises(ar.PaymentRequired):
        await rt.start()
    assert cloud.sandboxes() and leaks.is_watched(rt.name)
    leaks.forget(rt.name)
    cloud.reset()


async def test_a_failed_stop_says_so_and_can_be_repeated(cloud):
    rt = await ar.create("prime").start()
    cloud.inject("delete", 500, times=5)
    with pytest.raises(ar.BackendUnavailable, match="could not delete"):
        await rt.stop()
    assert cloud.sandboxes() and leaks.is_watched(rt.name)
    await rt.stop()


async def test_a_delete_that_failed_is_tried_again_at_the_end_of_another_sandbox(cloud):
    cloud.inject("delete", 400, times=2)
    expired = [await ar.create("prime", idle_timeout=0.1).start() for _ in range(2)]
    await until(lambda: [request["status"] for request in cloud.requests("delete")] == [400] * 2)
    await asyncio.sleep(0.2)
    assert len(cloud.sandboxes()) == 2
    await expired[0].stop()
    assert cloud.sandboxes() == []


def test_a_failed_stop_can_be_repeated_on_another_loop(cloud):
    async def fail_to_stop():
        await rt.start()
        cloud.inject("delete", 400)
        with pytest.raises(ar.BackendUnavailable):
            await rt.stop()

    rt = ar.create("prime")
    asyncio.run(fail_to_stop())
    assert cloud.sandboxes()
    asyncio.run(rt.stop())


def test_a_sandbox_is_deleted_when_its_event_loop_ends(cloud):
    rt = asyncio.run(ar.create("prime").start())
    assert [sandbox["status"] for sandbox in cloud.sandboxes(active=False)] == ["TERMINATED"]
    with pytest.raises(ar.SandboxGone, match="its event loop ended"):
        asyncio.run(rt.run(["true"]))
    asyncio.run(rt.stop())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=str)
async def test_a_dead_harness_leaves_only_the_sandboxes_of_others(cloud, harness, number):
    async with ar.create("prime") as other:
        program = harness(HARNESS, PRIME_TEAM_ID="team")
        assert await program.line() == "ready"
        program.helpers = leaks.descendants(program.pid)
        assert (len(cloud.sandboxes()), len(cloud.networks())) == (3, 1)
        os.killpg(program.pid, number)
        await until(lambda: [s["id"] for s in cloud.sandboxes()] == [other.id])
        await until(lambda: not cloud.networks())
        await program.wait()


async def test_a_harness_killed_before_its_create_is_answered(cloud, harness):
    cloud.inject("create", "late")
    program = harness(HARNESS)
    await until(lambda: cloud.requests("create"))
    await program.kill()
    await until(lambda: cloud.requests("list"))
    cloud.release()
    assert len(cloud.sandboxes(active=False)) == 1
    await until(lambda: not cloud.sandboxes())


def cli(*args):
    command = [sys.executable, "-m", "anyruntime", *args, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["sandboxes"]


async def test_ls_and_gc_follow_every_page_and_go_by_owner(cloud, harness):
    cloud.configure(max_per_page=1)
    sdk = SandboxClient(APIClient())
    with closing(sdk.client.client):
        foreign = sdk.create(CreateSandboxRequest(name="theirs", docker_image="x"))
        async with ar.create("prime", labels={"run": "7"}) as alive:
            program = harness(HARNESS)
            await program.line()
            await program.kill(helpers_too=True)
            listed = cli("ls", "prime")
            assert sorted(s["owner_state"] for s in listed) == ["alive", "dead", "dead"]
            assert (listed[0]["id"], listed[0]["labels"]["run"]) == (alive.id, "7")
            assert len(cli("gc", "prime")) == 2
            assert {sandbox["id"] for sandbox in cloud.sandboxes()} == {foreign.id, alive.id}
        sdk.delete(foreign.id)
    assert cloud.requests("bulk_delete") == []


async def test_nothing_can_reach_the_route_that_deletes_everything(cloud):
    source = Path(ar.__file__).parent
    assert not [path for path in source.rglob("*.py") if "bulk_delete" in path.read_text()]
    async with ar.create("prime") as rt:
        for bad in ("", "/", ".", "x/..", "?", "#"):
            nameless = ar.SandboxInfo(type="prime", id=bad, name="", created=0, labels={})
            with pytest.raises(ar.BackendUnavailable, match="no usable id"):
                await rt._remove(nameless)
        assert await rt.alive()


async def test_creates_are_paced_across_processes(cloud, harness):
    program = """
        async def one():
            async with ar.create("prime", creates_per_min=120):
                pass
        async def main():
            async with ar.create("prime"):  # It loads the SDK, which would hide a lack of pacing.
                print("ready"), input()
                await asyncio.gather(one(), one(), one())
        asyncio.run(main())
    """
    programs = [harness(program), harness(program)]
    assert [await each.line() for each in programs] == ["ready"] * 2
    began = time.time()
    for each in programs:
        print(file=each.process.stdin, flush=True)
    assert [await each.wait() for each in programs] == [0, 0]
    # A busy machine can delay any request, and so narrow a gap, but cannot make one early.
    times = sorted(request["time"] for request in cloud.requests("create"))[2:]
    assert [at - began >= 0.5 * turn for turn, at in enumerate(times)] == [True] * 6


async def test_a_forked_child_is_told_why_it_cannot_use_prime(cloud, harness):
    program = harness("""
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        with ar.sync.create("prime") as rt:
            if (child := os.fork()) == 0:
                try:
                    with ar.sync.create("prime", response_timeout=3, start_timeout=5) as own:
                        print(own.run(["true"]).ok)
                except ar.SandboxError as error:
                    print(repr(error))
                os._exit(0)
            os.waitpid(child, 0)
            print(rt.run(["true"]).ok)
    """)
    assert '"spawn"' in await program.line()
    assert (await program.line(), await program.wait()) == ("True", 0)


async def test_a_sandbox_whose_create_gave_no_id_is_found_by_name(cloud, monkeypatch):
    async def without_id(client, request, create=AsyncSandboxClient.create):
        made.append(await create(client, request))
        return made[-1].model_copy(update={"id": ""})

    made = []
    monkeypatch.setattr(AsyncSandboxClient, "create", without_id)
    with pytest.raises(ar.SandboxError):
        await ar.create("prime", start_timeout=allowing_for_load(2)).start()
    assert (len(made), cloud.sandboxes()) == (1, [])
