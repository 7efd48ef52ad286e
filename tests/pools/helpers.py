import asyncio


class Setup:
    """Writes the file "base", after raising each of `errors` once."""

    def __init__(self, *errors):
        self.errors, self.ran_in = list(errors), []

    async def __call__(self, rt):
        self.ran_in.append(rt)
        if self.errors:
            raise self.errors.pop(0)
        await rt.write_text("base", "ready")


async def borrow(pool, timeout=None):
    async with pool.acquire(timeout) as rt:
        assert (await rt.shell("echo hi")).stdout == "hi\n"
        return rt


async def queued(pool, count):
    """Tasks that have joined the queue, in this order."""
    tasks = [asyncio.create_task(borrow(pool)) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks
