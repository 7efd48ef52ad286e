"""A harness that runs out of file descriptors is told so, and leaks nothing."""

import json

from ..support import leaks
from ..support.specs import on_channel_backends, source_of

PROGRAM = """
import contextlib, json, resource
from anyruntime.backends import OwnedResource

def limit(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, 64))

limit(64)

@contextlib.contextmanager
def only_free(count):
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.dup(0))
    for _ in range(count):
        os.close(held.pop())
    yield
    for fd in held:
        os.close(fd)

async def start(free, at_once):
    runtimes = [ar.create(SPEC) for _ in range(at_once)]
    with only_free(free):
        outcomes = await asyncio.gather(*(rt.start() for rt in runtimes), return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    return errors, [rt for rt in runtimes if rt in outcomes]

async def main():
    before, errors, free, running = len(os.listdir("/dev/fd")), [], 0, []
    while not running:  # Each step of a first start is in turn the one that fails.
        failed, running = await start(free, 1)
        errors, free = errors + failed, free + 1
    for free, at_once in ((1, 1), (2, 3)):  # And these take descriptors from each other.
        failed, more = await start(free, at_once)
        errors, running = errors + failed, running + more
    with only_free(0):
        assert (await running[0].shell("echo hi")).stdout == "hi\\n"
        await running.pop().stop()
    running.append(await ar.create(SPEC).start())
    limit(3)  # For a while, as if others took each descriptor that a stop frees.
    asyncio.get_running_loop().call_later(0.1, limit, 64)
    await asyncio.gather(asyncio.sleep(0.1), *(rt.stop() for rt in running))
    while OwnedResource.names_in_background():
        await asyncio.sleep(0.02)
    print(json.dumps([[isinstance(e, ar.SandboxError), repr(e)] for e in errors]))
    print(len(os.listdir("/dev/fd")) - before)
    input()

asyncio.run(main())
"""


@on_channel_backends()
async def test_running_out_is_a_clear_error_and_leaks_nothing(spec, harness, request, scratch_root):
    program = harness(PROGRAM.replace("SPEC", source_of(spec)))
    errors = json.loads(await program.line())
    assert len(errors) > 3
    for is_ours, text in errors:
        assert is_ours and "out of file descriptors" in text and "ulimit -n" in text, text
    assert await program.line() == "0"
    assert leaks.descendants(program.pid) == {}
    assert leaks.scratch_folders(scratch_root) + leaks.socket_files(scratch_root) == []
    if spec.type == "docker":
        assert leaks.containers_of(request.getfixturevalue("engine"), program.pid) == []
