import asyncio
import inspect
import time


async def until(condition, seconds=30):
    """Return the first true value of `condition()`, which may be a coroutine."""
    give_up_at = time.monotonic() + seconds
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < give_up_at, f"still not so after {seconds} s"
        await asyncio.sleep(0.02)


async def exists(rt, path):
    return (await rt.run(["test", "-e", path])).ok


async def started(rt, script):
    """A task that runs the script, returned once the script is running."""
    task = asyncio.create_task(rt.shell(f": > running; {script}"))
    await until(lambda: exists(rt, "running"))
    return task
