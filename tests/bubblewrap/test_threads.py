"""What can take long on a busy machine is done by threads, which a sandbox then outlives."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import anyruntime as ar
from anyruntime._core import threads

from ..support import leaks
from ..support.specs import BUBBLEWRAP, source_of

pytestmark = pytest.mark.bubblewrap

WRITES = """
import os, sys, threading
CHANGES = {{"os.mkdir", "os.rmdir", "os.remove", "os.rename", "os.link", "os.symlink", "os.chmod"}}
on_the_loop = []

def note(event, args):
    creates = event == "open" and args[2] & os.O_CREAT and type(args[0]) is not int
    starts = event == "subprocess.Popen" and "watchdog" not in str(args)
    if event in CHANGES or creates or starts:
        on_the_loop.append(threading.current_thread() is threading.main_thread() and str(args))

async def main():
    limited = "resource_limits" in ar.create({spec}).capabilities
    async with ar.create({spec}, tmpfs={{"/x": ""}}, cpus=1 if limited else None) as rt:
        await rt.run(["touch", "file"], check=True)

asyncio.run(main())  # It imports modules, and may make layers.
sys.addaudithook(note)
asyncio.run(main())
print(len(on_the_loop) > 20, [*filter(None, on_the_loop)])
"""


async def test_a_start_and_a_stop_leave_writes_and_new_processes_to_threads(harness):
    assert await harness(WRITES.format(spec=source_of(BUBBLEWRAP))).line() == "True []"


async def test_a_sandbox_and_its_network_outlive_the_threads_that_started_them():
    key = id(asyncio.get_running_loop()), True
    threads._pools[key] = pool = ThreadPoolExecutor()
    async with ar.create(BUBBLEWRAP) as rt:
        processes = leaks.descendants(os.getpid())
        assert pool._threads
        threads._pools.pop(key).shutdown()
        await rt.run(["sleep", "0.2"], check=True)
        assert {*leaks.still_running(processes)} == {*processes}


FORKS = """
import warnings
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

async def episode():
    async with ar.create({spec}) as rt:
        await rt.run(["sh", "-c", "echo once >>log"], check=True)
        assert await rt.read_text("log") == "once\\n"

async def main():
    async with ar.create({spec}, network="none"):
        playing, forks = asyncio.create_task(episode()), 0
        while not playing.done():
            if asyncio.get_running_loop()._ready:  # The child's copy of the loop will run these.
                if not (child := os.fork()):
                    signal.alarm(30)
                    return
                assert os.waitpid(child, 0)[1] == 0
                forks += 1
            await asyncio.sleep(0)
        await playing
        print(forks > 10)
asyncio.run(main())
"""


async def test_a_child_that_is_forked_at_any_step_of_an_episode_exits_and_spares_it(harness):
    program = harness(FORKS.format(spec=source_of(BUBBLEWRAP)))
    assert (await program.line(), await program.wait()) == ("True", 0)
