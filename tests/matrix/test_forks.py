"""A forked child leaves its parent's sandboxes alone, however it ends."""

import pytest

from ..support.specs import on_channel_backends, on_every_backend, source_of

FORK = """
import gc, warnings
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
def fork(in_child=lambda: None):
    if (child := os.fork()) == 0:
        in_child()
        sys.exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


async def outcome(program):
    return [await program.line(), await program.line(), await program.wait()]


@on_every_backend()
@pytest.mark.slow("docker", "prime")
async def test_a_child_exits_from_within_every_kind_of_block(spec, harness, capfd):
    program = harness(f"""{FORK}
with ar.sync.create({source_of(spec)}) as rt:
    with rt.spawn(["cat"]) as process, rt.session() as session, rt.expose(8000):
        fork()
        process.write("x")
        print(next(process.stdout), session.run("echo y").stdout.strip())
""")
    assert await outcome(program) == ["0", "b'x' y", 0]
    assert capfd.readouterr().err == ""


async def test_a_child_exits_from_within_a_pool_s_loan(harness, capfd):
    program = harness(f"""{FORK}
with ar.sync.Pool() as pool, pool.acquire() as rt:
    fork()
    with pool.acquire() as other:
        print(rt.run(["true"]).ok, other.run(["true"]).ok)
""")
    assert await outcome(program) == ["0", "True True", 0]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("action", ["held[0].stop()", "held.clear(); gc.collect()"])
async def test_a_child_neither_stops_nor_uses_a_sandbox(harness, capfd, action):
    program = harness(f"""{FORK}
held = [ar.sync.create().start()]
def in_child():
    assert not held[0].alive()
    try:
        held[0].run(["true"])
    except ar.SandboxError as error:
        assert "is a fork" in str(error)
    else:
        sys.exit(1)
    {action}
fork(in_child)
print(held[0].run(["true"]).ok)
held[0].stop()
""")
    assert await outcome(program) == ["0", "True", 0]
    assert capfd.readouterr().err == ""


@on_channel_backends()
@pytest.mark.slow("docker")
async def test_a_child_exits_from_within_an_async_block(spec, harness, capfd):
    program = harness(f"""{FORK}
async def main():
    async with ar.create({source_of(spec)}) as rt:
        async with await rt.spawn(["cat"]) as process, await rt.session(), await rt.expose(8000):
            fork()
            await process.write("x")
            await asyncio.to_thread(os.getpid)
            print(await anext(process.stdout))
asyncio.run(main())
""")
    assert await outcome(program) == ["0", "b'x'", 0]
    assert capfd.readouterr().err == ""


async def test_a_child_exits_from_within_an_async_block_that_holds_nothing_else(harness, capfd):
    program = harness(f"""{FORK}
async def main():
    async with ar.create() as rt:
        fork()
        print((await rt.run(["true"])).ok)
asyncio.run(main())
""")
    assert await outcome(program) == ["0", "True", 0]
    assert capfd.readouterr().err == ""


async def test_a_child_exits_during_a_download_and_leaves_its_file_alone(harness, tmp_path):
    program = harness(f"""{FORK}
async def main():
    async with ar.create() as rt:
        await rt.shell("head -c 30000000 /dev/zero > big", check=True)
        download = asyncio.create_task(rt.download("big", "{tmp_path}/big"))
        while not os.listdir("{tmp_path}"):
            await asyncio.sleep(0)
        assert not download.done()
        fork()
        await download
        print(os.path.getsize("{tmp_path}/big"))
asyncio.run(main())
""")
    assert await outcome(program) == ["0", "30000000", 0]


async def test_a_child_that_is_forked_as_a_lock_is_taken_does_not_keep_it(harness, tmp_path):
    program = harness(f"""
from pathlib import Path
from anyruntime._core import locks
path, guard, (reader, writer) = Path("{tmp_path}/lock"), locks.keep_from_forks, os.pipe()

def fork_then_guard(fd):
    if not os.fork():
        os.close(writer)
        os._exit(len(os.read(reader, 1)))
    return guard(fd)

for locks.keep_from_forks in (fork_then_guard, guard):
    with locks.locked_now(path):
        print("locked")
os.close(writer)
os.wait()
""")
    assert await outcome(program) == ["locked", "locked", 0]


async def test_a_child_keeps_a_file_that_looks_like_a_former_lock(harness, tmp_path):
    program = harness(f"""{FORK}
from pathlib import Path
from anyruntime._core.locks import locked_now
with locked_now(path := Path("{tmp_path}/file")):
    path.write_text("text")
with path.open() as file:
    fork(lambda: print(file.read(), flush=True))
""")
    assert await outcome(program) == ["text", "0", 0]
