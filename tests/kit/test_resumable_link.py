"""Seeded properties of the resumable link, against a real guest."""

import asyncio
import json
import random
import sys
import tempfile

import pytest

import anyruntime as ar
from anyruntime._guest import framing
from anyruntime._kit.record import owned_here

from ..support.backends import register
from ..support.cuts import resumes_of, work_through_cuts
from ..support.waiting import allowing_for_load, until
from .doors import DoorConfig, DoorRuntime, dial

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its streams are Linux's")

seeded = pytest.mark.parametrize("seed", range(3))
MIB = 2**20


@pytest.fixture
def spec(monkeypatch):
    register(monkeypatch, DoorRuntime)
    with tempfile.TemporaryDirectory() as root:  # The path of a socket must be short.
        yield DoorConfig(root=root, response_timeout=120)


@pytest.fixture
async def rt(spec):
    async with ar.create(spec) as rt:
        yield rt


def cut(rt):
    rt.streams[-1].close()


async def check_exact(rt, rng, rounds, largest):
    for number in range(rounds):
        data = rng.randbytes(rng.randrange(largest))
        result = await rt.shell("echo >> counted; wc -l < counted >&2; cat", input=data)
        assert (result.stdout_bytes == data, int(result.stderr)) == (True, number + 1)


async def knock(rt, **message):
    """Return the guest's answer to a caller that has the key."""
    reader, writer = await asyncio.open_unix_connection(sock=dial(rt.folder.name))
    writer.write(f"{rt._secret.door_key} {json.dumps(message)}\n".encode())
    answer = json.loads(await reader.readline())
    writer.close()
    await writer.wait_closed()
    return answer


@seeded
@pytest.mark.parametrize("direction", ["reads", "writes"])
@pytest.mark.parametrize(("most", "largest"), [(150, 200), (300_000, 900_000)])
async def test_a_cut_may_fall_at_any_byte(rt, seed, direction, most, largest):
    rng = random.Random(seed)

    async def damage(link):  # A knock takes about 130 bytes, and its answer 35.
        setattr(link, direction, {"reads": 45, "writes": 130}[direction] + rng.randrange(most))

    rt.on_dial = damage
    cut(rt)
    await check_exact(rt, rng, rounds=6, largest=largest)
    assert len(rt.streams) > 3


@seeded
async def test_a_cut_may_fall_in_the_knock_or_in_its_answer(rt, seed):
    rng, plan = random.Random(seed), []

    async def damage(link):
        if plan:
            setattr(link, *plan.pop())

    rt.on_dial = damage
    async with await rt.spawn(["cat"]) as cat:
        for number in range(4):
            plan += [("reads", rng.randrange(25)), ("writes", rng.randrange(110))]
            cut(rt)
            await cat.write(b"%d" % number)
            assert (await anext(cat.stdout), plan) == (b"%d" % number, [])


async def test_all_work_is_exact_through_cuts(rt, tmp_path):
    rt.capabilities |= {ar.Capability.PORT_EXPOSURE, ar.Capability.HOST_ACCESS}
    await work_through_cuts(rt, lambda: cut(rt), tmp_path, cuts=20)


async def test_a_stale_attempt_does_not_take_the_stream(rt):
    with resumes_of(rt) as resumes:
        for _ in range(2):
            await resumes.after(lambda: cut(rt))
        for attempt in (1, 2):
            assert await knock(rt, resume=0, attempt=attempt, received=0) == {"is_dismissed": True}
        assert await knock(rt, resume=7, attempt=9, received=0) == {"is_dismissed": True}
        assert (await rt.run(["true"])).ok
        assert resumes.count == 2


@pytest.mark.parametrize("is_cut_again", [False, True])
async def test_a_slow_stream_may_deliver_while_it_is_being_replaced(rt, is_cut_again):
    """The knock's count is then stale, and the receipts that follow it run ahead of the replay."""
    await rt.write_bytes("file", data := random.Random(0).randbytes(250_000))
    slow, link = rt.streams[-1], rt._link
    slow.may_read.clear()
    reading = asyncio.gather(*(rt.read_bytes("file") for _ in range(24)))
    await until(lambda: len(rt._channel._calls) >= 24)
    before, slow.is_mute = link._received, True

    async def deliver_first(new):
        if len(rt.streams) == 2:
            slow.may_read.set()
            await until(lambda: link._received - before > 4 * MIB)
            if is_cut_again:
                new.reads, new.writes = 100, 10**9

    rt.on_dial = deliver_first
    link._suspect_cut()
    assert await reading == [data] * 24
    await check_exact(rt, random.Random(0), rounds=2, largest=6 * MIB)


async def test_the_harness_holds_back_what_it_cannot_replay(rt):
    may_resume = asyncio.Event()
    rt.on_dial = lambda link: may_resume.wait()
    cut(rt)
    data = random.Random(0).randbytes(MIB)
    writing = asyncio.gather(*(rt.write_bytes(f"file-{n}", data) for n in range(20)))
    await until(lambda: rt._link._replay.is_full)
    for _ in range(100):
        await asyncio.sleep(0)
    assert len(rt._link._replay.data) <= framing.REPLAY_BUFFER + 20 * framing.CHUNK
    may_resume.set()
    await writing
    assert await rt.read_bytes("file-19") == data
    assert len(rt._link._replay.data) < 2 * framing.CONFIRM_EVERY


async def test_the_guest_forgets_what_has_been_confirmed(rt):
    async def peak():
        status = await rt.read_text(f"/proc/{rt.child.process.pid}/status")
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    before = await peak()
    await rt.run(["head", "-c", str(100 * MIB), "/dev/zero"], max_output=1, check=True)
    assert await peak() - before < 30 * MIB


@pytest.mark.parametrize(
    "lie",
    [
        {"received": 10**12},
        {"received": -1},
        {"received": "1"},
        {"received": None},
        {"start": 10**12},
        {"start": -1},
        {"start": 0.0},
        {"start": True},
    ],
    ids=str,
)
async def test_a_guest_that_gives_impossible_counts_is_given_up(rt, lie):
    async def answer_falsely(link):
        async def read(real=link.read):
            line, _, rest = (await real()).partition(b"\n")
            return json.dumps(json.loads(line) | lie).encode() + b"\n" + rest

        link.read = read

    rt.on_dial = answer_falsely
    cut(rt)
    with pytest.raises(ar.SandboxUnreachable):
        await rt.run(["true"])
    assert len(rt.streams) == 2


async def test_a_receipt_for_more_than_was_sent_ends_the_sandbox(rt):
    rt._link._unread = framing.received_frame(10**12)
    with pytest.raises(ar.SandboxGone, match="a receipt for more than was sent"):
        for _ in range(2):
            await rt.run(["true"])


async def test_a_cut_that_does_not_heal_is_unreachable(spec):
    async def refuse(link):
        raise ar.BackendUnavailable("It is down.")

    async with ar.create(spec) as rt:
        rt.on_dial, rt._link._timeout = refuse, 0.2
        cut(rt)
        with pytest.raises(ar.SandboxUnreachable):
            await rt.run(["true"])


async def test_a_visitor_resumes_a_stream_of_its_own(spec, rt):
    async with await ar.connect(spec, rt.name) as visitor:
        assert (visitor.is_owner, visitor.facts) == (False, {"pid": rt.child.process.pid})
        with resumes_of(rt) as resumes:
            await resumes.after(lambda: cut(visitor))
        await check_exact(visitor, random.Random(0), rounds=2, largest=MIB)
    assert (await rt.read_text("counted"), len(rt.streams)) == ("\n\n", 1)


async def test_a_replaced_owner_whose_stream_is_silent_does_not_stop_the_sandbox(spec):
    async with ar.create(spec, linger=600, response_timeout=allowing_for_load(2)) as old:
        old.streams[-1].may_read.clear()
        owned_here.remove((old.name, 0))
        async with await ar.connect(spec, old.name) as new:
            await old.stop()
            assert (new.is_owner, (await new.run(["true"])).ok) == (True, True)
        await old.child.end()


async def test_a_replaced_owner_does_not_end_the_sandbox_at_its_own_deadline(spec):
    """A harness that wakes from a suspension runs its timers before it reads its stream."""
    async with ar.create(spec, linger=600, lifetime=600) as old:
        old.streams[-1].may_read.clear()
        owned_here.remove((old.name, 0))  # The next harness takes it for gone.
        async with await ar.connect(spec, old.name) as new:
            assert new.is_owner
            old._watch_lifetime(-10)
            await asyncio.sleep(0.01)
            old.streams[-1].may_read.set()
            await until(lambda: not old._lifecycle.running)
            await old.stop()
            assert (await new.run(["true"])).ok
            assert [found.name for found in await ar.list_sandboxes(spec)] == [new.name]
        await old.child.end()
