"""The soak's episodes: each has a seeded fate, and knows every answer that it should get."""

import asyncio
import hashlib
import random
from collections import Counter
from contextlib import suppress

import anyruntime as ar

FATES = {
    "plain": 5,
    "cancelled from its start": 2,
    "cancelled from its work": 2,
    "cancelled from its stop": 1,
    "command cancelled": 2,
    "command timed out": 2,
    "ended from outside": 3,
}
BASE = "from setup"


class WrongResult(Exception):
    pass


def expect(what, got, wanted):
    if got != wanted:
        raise WrongResult(f"{what}: got {got!r:.200}, not {wanted!r:.200}")


async def set_up(rt):
    await rt.write_text("base", BASE)


async def work(rt, rng, turns):
    for _ in range(turns):
        data, code = rng.randbytes(rng.choice([0, 10, 1000, 300_000])), rng.randrange(126)
        digest = hashlib.sha256(data).hexdigest()
        await rt.write_bytes("data", data)
        result = await rt.shell(f"sha256sum data; echo {code} >&2; exit {code}")
        got = (result.exit_code, result.stdout, result.stderr)
        expect("a command", got, (code, f"{digest}  data\n", f"{code}\n"))
        expect("a read", await rt.read_bytes("data"), data)


async def _sleepers(rt):
    return (await rt.shell("cat /proc/[0-9]*/comm")).stdout.split().count("sleep")


async def _until_sleepers(rt, count, what):
    with suppress(TimeoutError):
        async with asyncio.timeout(60):
            while await _sleepers(rt) != count:
                await asyncio.sleep(0.02)
            return
    expect(what, await _sleepers(rt), count)


async def _time_out(rt, rng):
    try:
        result = await rt.shell("setsid sleep 999 & sleep 999", timeout=rng.uniform(0.01, 0.3))
    except ar.CommandTimeout:
        return await _until_sleepers(rt, 0, "processes after a timeout")
    raise WrongResult(f"a command outran its timeout: {result}")


async def _cancel_a_command(rt):
    command = asyncio.create_task(rt.shell("setsid sleep 999 & sleep 999"))
    try:
        await _until_sleepers(rt, 2, "processes of a command")
    finally:
        command.cancel()
        await asyncio.gather(command, return_exceptions=True)
    await _until_sleepers(rt, 0, "processes after a cancellation")


async def _lose_the_sandbox(rt, rng, witness):
    async def remove_soon(delay):
        await asyncio.sleep(delay)
        await asyncio.to_thread(witness.remove, rt.id)

    removal = asyncio.create_task(remove_soon(rng.uniform(0, 0.05)))
    try:
        await work(rt, rng, 3)
        result = await rt.run(["sleep", "999"])
    except ar.SandboxGone as error:
        return expect("why a removed sandbox is gone", error.reason, "lost")
    finally:
        await removal
    raise WrongResult(f"a removed sandbox gave a result: {result}")


class Episodes:
    def __init__(self, witness, pool, seed):
        self._witness, self._config, self._pool, self._seed = witness, witness.config, pool, seed
        self._fates = FATES | dict(witness.fates)
        self._used = set()
        self.outcomes, self.wrong = Counter(), []

    async def run(self, count, at_once):
        numbers = iter(range(count))

        async def worker():
            for number in numbers:
                await self._judge(number)

        await asyncio.gather(*(worker() for _ in range(at_once)))

    async def _judge(self, number):
        rng = random.Random(f"{self._seed} {number}")
        [fate] = rng.choices([*self._fates], [*self._fates.values()])
        try:
            async with asyncio.timeout(None) as cancellation:
                await self._episode(rng, fate, cancellation)
        except Exception as error:
            if not (cancellation.expired() and type(error) is TimeoutError):
                self.wrong.append(f"Episode {number} ({fate}): {type(error).__name__}: {error}")
        came_late = fate.startswith("cancelled") and not cancellation.expired()
        self.outcomes["over before its cancellation" if came_late else fate] += 1

    async def _episode(self, rng, fate, cancellation):
        def reach(stage, longest):
            """Short delays are likelier, so as to hit the stage on a fast machine too."""
            if fate == f"cancelled from its {stage}":
                delay = longest * 10 ** rng.uniform(-2.5, 0)
                cancellation.reschedule(asyncio.get_running_loop().time() + delay)

        is_pooled = rng.random() < 0.5
        reach("start", 2)
        async with self._pool.acquire() if is_pooled else ar.create(self._config) as rt:
            reach("work", 0.2)
            expect("a sandbox was used before", rt.id in self._used, False)
            self._used.add(rt.id)
            files = await rt.shell("cat base data 2> /dev/null")
            expect("a new sandbox's files", files.stdout, BASE * is_pooled)
            await work(rt, rng, 5)
            if fate == "ended from outside":
                await _lose_the_sandbox(rt, rng, self._witness)
                return
            if fate == "helpers killed":
                await asyncio.to_thread(self._witness.kill_helpers, rt.id)
            if fate == "command timed out":
                await _time_out(rt, rng)
            if fate == "command cancelled":
                await _cancel_a_command(rt)
            await work(rt, rng, 5)
            reach("stop", 0.1)
