"""When the harness dies, its sandboxes go, and only its own."""

import os
import signal

import pytest

import anyruntime as ar

from ..support import leaks
from ..support.specs import on_channel_backends, source_of
from ..support.waiting import allowing_for_load, until

pytestmark = on_channel_backends()

BUSY_SANDBOXES = """
async def main():
    async with ar.create({spec}) as first, ar.create({spec}) as second:
        for rt in (first, second):
            await rt.shell("mkdir -p locked/in; chmod 0 locked; trap '' TERM HUP; sleep 600 &")
            await rt.spawn(["sleep", "600"])
        {then}
        print("ready")
        await asyncio.sleep(600)
try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""


@pytest.fixture
def boxes_of(request, spec, scratch_root):
    if spec.type == "docker":
        return lambda pid: leaks.containers_of(request.getfixturevalue("engine"), pid)
    if spec.type == "bubblewrap":
        return leaks.stored_sandboxes
    return lambda pid: leaks.scratch_folders(scratch_root)


async def ready(harness, spec, then="pass"):
    program = harness(BUSY_SANDBOXES.format(spec=source_of(spec), then=then))
    assert await program.line() == "ready"
    return program


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=str)
@pytest.mark.alone
@pytest.mark.lengthy
async def test_nothing_remains_within_five_seconds(spec, harness, boxes_of, number):
    program = await ready(harness, spec)
    helpers = leaks.descendants(program.pid)
    assert len(boxes_of(program.pid)) == 2
    assert helpers
    os.killpg(program.pid, number)
    await until(
        lambda: not boxes_of(program.pid) and not leaks.still_running(helpers), allowing_for_load(5)
    )


async def test_a_forked_child_does_not_keep_them_alive(spec, harness, boxes_of):
    fork = "import warnings; warnings.simplefilter('ignore'); os.fork() or os._exit(len(input()))"
    program = await ready(harness, spec, then=fork)
    assert len(boxes_of(program.pid)) == 2
    await program.kill()
    await until(lambda: not boxes_of(program.pid))
    program.process.stdin.write("\n")  # The child was there all along, to read this.
    program.process.stdin.flush()


async def test_a_harness_that_forgets_to_stop_leaks_nothing(spec, harness, boxes_of):
    program = harness(f"rt = ar.sync.create({source_of(spec)}).start(); print('ready'); input()")
    await program.line()
    helpers = leaks.descendants(program.pid)
    assert boxes_of(program.pid)
    program.process.stdin.write("\n")
    program.process.stdin.flush()
    assert await program.wait() == 0
    await until(lambda: not boxes_of(program.pid) and not leaks.still_running(helpers))


async def test_another_harness_is_unharmed(spec, harness):
    async with ar.create(spec) as rt:
        program = await ready(harness, spec)
        await program.kill()
        await program.close()
        assert (await rt.shell("echo fine")).stdout == "fine\n"
