"""Bulk data passes through the harness without staying in it."""

import pytest

from ..support.specs import on_channel_backends, source_of

pytestmark = on_channel_backends()

GIB = 1024**3
MEASURE = """
import resource
def peak_mib():
    # On Linux, getrusage would count the peak of the process that started us.
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            return int(status.read().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024**2
async def main():
    async with ar.create({spec}) as rt:
        before = peak_mib()
        print({work})
        print(peak_mib() - before)
asyncio.run(main())
"""


@pytest.fixture
def growth(spec, harness):
    async def measure(work, helpers=""):
        program = harness(helpers + MEASURE.format(spec=source_of(spec), work=work))
        outcome = await program.line(), float(await program.line())
        assert await program.wait() == 0
        return outcome

    return measure


@pytest.mark.slow("subprocess")
async def test_500_mb_of_output(growth):
    work = "(await rt.shell('head -c 500000000 /dev/zero; echo end')).stdout_bytes[-4:]"
    ending, mib = await growth(work)
    assert ending == r"b'end\n'"
    assert mib < 100


async def test_output_that_is_kept_is_measured(growth):
    work = "len((await rt.shell('head -c 150000000 /dev/zero', max_output=None)).stdout_bytes)"
    size, mib = await growth(work)
    assert size == "150000000"
    assert mib > 100


async def test_output_that_nobody_reads(growth):
    work = "((p := await rt.spawn(['cat', '/dev/zero'])), await asyncio.sleep(1), p.returncode)[2]"
    returncode, mib = await growth(work)
    assert returncode == "None"
    assert mib < 10


@pytest.mark.slow("subprocess")
async def test_1_gib_up_and_down(growth, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    with source.open("wb") as file:
        file.seek(GIB - 3)
        file.write(b"end")
    try:
        work = f"await rt.upload('{source}', 'big'), await rt.download('big', '{copy}')"
        _, mib = await growth(work)
        with copy.open("rb") as file:
            file.seek(GIB - 3)
            assert file.read() == b"end"
    finally:
        copy.unlink(missing_ok=True)
    assert mib < 100


SLOW_READERS = """
import socket
from contextlib import closing, suppress
clients = []
async def flood(reader, writer):
    with suppress(OSError, asyncio.CancelledError), closing(writer):
        while True:
            writer.write(bytes(65536))
            await writer.drain()
            await asyncio.sleep(0)
async def slow_readers(rt):
    server = await asyncio.start_server(flood, "127.0.0.1", 0)
    inside = await rt.reach_host(server.sockets[0].getsockname()[1])
    outside = await rt.expose(inside.port)
    clients[:] = [socket.create_connection((outside.host, outside.port)) for _ in range(10)]
    served = [await asyncio.to_thread(client.recv, 1) for client in clients]
    await asyncio.sleep(2)  # Time for a relay that does not hold back to fill its memory.
    server.close()
    return all(served) and (await rt.run(["true"])).ok
"""


@pytest.mark.lengthy
async def test_slow_readers_of_a_port(growth):
    all_served, mib = await growth("await slow_readers(rt)", SLOW_READERS)
    assert all_served == "True"
    assert mib < 30
