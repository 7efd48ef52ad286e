"""However a start or a stop ends, nothing remains."""

import asyncio
import gc
import weakref

import pytest

import anyruntime as ar

from ..support import leaks
from ..support.specs import on_channel_backends, source_of
from ..support.waiting import cancel_after, growing_delays, until

pytestmark = on_channel_backends()


@pytest.fixture
def leftovers(request, spec, scratch_root):
    engine = request.getfixturevalue("engine") if spec.type == "docker" else None

    async def find():
        await leaks.removals()
        return {item for item in leaks.snapshot(scratch_root, engine) if item[0] != "descriptor"}

    return find


async def test_cancelling_at_any_moment_of_start_leaks_nothing(spec, leftovers):
    for step, delay in enumerate(growing_delays(1.2)):
        task = await cancel_after(delay, ar.create(spec).start(), repeatedly=step % 2)
        if not task.cancelled():
            break
        assert await leftovers() == set(), delay
    assert step and await leftovers()
    await task.result().stop()


@pytest.mark.lengthy
async def test_cancelling_on_any_turn_of_the_loop_leaks_nothing(spec, leftovers):
    for turns in range(40):
        rt = ar.create(spec)
        task = asyncio.create_task(rt.start())
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == was_running
        if not was_running:
            await rt.stop()
        assert await leftovers() == set(), turns


async def test_cancelling_at_any_moment_of_stop_leaks_nothing(spec, leftovers):
    for step, delay in enumerate(growing_delays(1.7)):
        rt = await ar.create(spec).start()
        await rt.shell("sleep 60 &", check=True)
        task = await cancel_after(delay, rt.stop(), repeatedly=step % 2)
        assert await leftovers() == set(), delay
        if not task.cancelled():
            break
    assert (step > 0, task.result()) == (True, None)


async def test_a_failure_halfway_through_start_leaks_nothing(spec, leftovers):
    rt = ar.create(spec, workdir="/dev/null/work")
    with pytest.raises(ar.StartFailed, match="/dev/null/work could not be created"):
        await rt.start()
    assert await leftovers() == set()
    await rt.stop()
    assert not await rt.alive()


async def test_stop_during_start_ends_the_start(spec):
    rt = ar.create(spec)
    starting = asyncio.create_task(rt.start())
    await asyncio.sleep(0.01)
    await rt.stop()
    with pytest.raises(ar.SandboxGone) as caught:
        await starting
    assert caught.value.reason == "stopped"


async def test_many_callers_start_and_stop_one_sandbox(spec, leftovers):
    rt = ar.create(spec)
    await asyncio.gather(rt.start(), rt.start(), rt.start())
    assert len([item for item in await leftovers() if item[0] in ("container", "folder")]) == 1
    await asyncio.gather(rt.stop(), rt.stop(), rt.stop())
    assert await leftovers() == set()


async def test_an_expired_sandbox_is_removed_without_a_stop(spec, leftovers):
    rt = await ar.create(spec, idle_timeout=1).start()

    async def is_removed():
        return not await leftovers()

    await until(is_removed)
    with pytest.raises(ar.SandboxGone) as caught:
        await rt.run(["true"])
    assert caught.value.reason == "idle"


async def test_an_error_in_the_block_is_the_one_raised(spec):
    with pytest.raises(KeyError):
        async with ar.create(spec):
            raise KeyError


async def test_use_before_start_and_after_stop(spec):
    rt = ar.create(spec)
    with pytest.raises(ar.SandboxError, match="has not started"):
        await rt.run(["true"])
    await (await rt.start()).stop()
    with pytest.raises(ar.SandboxGone, match="was stopped"):
        await rt.start()


async def test_use_from_another_loop_is_explained(spec):
    async with ar.create(spec) as rt:
        with pytest.raises(ar.SandboxError, match="event loop that started it"):
            await asyncio.to_thread(asyncio.run, rt.run(["true"]))
        assert (await rt.run(["true"])).ok


async def test_a_stopped_runtime_leaves_its_channel_to_no_garbage_collection(spec):
    gc.disable()
    try:
        async with ar.create(spec) as rt:
            assert (await rt.run(["true"])).ok
            channel = weakref.ref(rt._channel)
        await until(lambda: channel() is None, 5)
    finally:
        gc.enable()


def test_a_sandbox_ends_with_its_event_loop(spec):
    rt = asyncio.run(ar.create(spec).start())
    with pytest.raises(ar.SandboxGone, match="its event loop ended"):
        asyncio.run(rt.run(["true"]))
    asyncio.run(rt.stop())


async def test_a_forked_child_has_sandboxes_of_its_own(spec, harness):
    program = harness(f"""
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        with ar.sync.create({source_of(spec)}) as rt:
            if (child := os.fork()) == 0:
                with ar.sync.create({source_of(spec)}) as own:
                    print(own.shell("echo child").stdout.strip())
                os._exit(0)
            os.waitpid(child, 0)
            print(rt.shell("echo parent").stdout.strip())
    """)
    assert [await program.line(), await program.line()] == ["child", "parent"]
    assert await program.wait() == 0


ENDS_AT_EACH_STEP = """
import itertools, logging
from anyruntime._core.watchdog import watchdog
from tests.support import leaks

spec = {spec}
# Beside other tests' sandboxes, an open network would add a trial of a hundred steps.
options = dict(network="none") if spec.type == "docker" else dict()

def is_news(record):
    # The answer to a create is lost with its loop. One that was never sent stays in doubt.
    if "not known whether" not in record.msg:
        return True
    leaks.forget(record.args[1])

async def episode():
    async with ar.create(spec, **options) as rt:
        await rt.shell("touch $(seq 100)", check=True)  # So many files take `rm`.
        if spec.type == "bubblewrap":  # Docker's would take minutes.
            await (await rt.snapshot(keep=False)).delete()
    await leaks.removals()

async def main(steps):
    playing = asyncio.create_task(episode())
    while steps and not playing.done():
        steps -= bool(asyncio.get_running_loop()._ready)
        await asyncio.sleep(0)
    return playing.done() and not playing.result()

logging.getLogger("anyruntime").addFilter(is_news)
logging.basicConfig()
for steps in itertools.count():
    signal.alarm(60)
    is_over = asyncio.run(main(steps))
    assert not leaks.stored_sandboxes(os.getpid()), steps
    assert not watchdog._orders, (steps, [*watchdog._orders])
    if is_over:
        break
print(steps > 20)
"""


@pytest.mark.timeout(600)
async def test_a_loop_that_ends_at_any_step_of_an_episode_leaves_nothing(
    spec, harness, capfd, request
):
    program = harness(ENDS_AT_EACH_STEP.format(spec=source_of(spec)))
    assert (await program.line(), await program.wait()) == ("True", 0)
    assert capfd.readouterr().err == ""
    if spec.type == "docker":  # Those in doubt were taken from the watchdog.
        assert leaks.containers_of(request.getfixturevalue("engine"), program.pid) == []
