"""The watchdog process. It imports nothing until the harness is gone, to stay small."""

import sys


def main() -> None:
    path = sys.stdin.readline()
    orders: dict[str, str] = {}
    for line in sys.stdin:
        key, _, order = line.partition(" ")
        if order == "\n":
            del orders[key]
        elif order.endswith("\n"):  # The last line may have been cut short.
            orders[key] = order
    if not orders:
        return

    import asyncio
    import json
    from importlib import import_module

    sys.path[:] = json.loads(path)

    async def carry_out(order: str, slots: asyncio.Semaphore) -> None:
        module, function, arguments = json.loads(order)
        async with slots:
            await getattr(import_module(module), function)(**arguments)

    async def carry_out_all() -> None:
        slots = asyncio.Semaphore(128)
        work = (carry_out(order, slots) for order in orders.values())
        await asyncio.gather(*work, return_exceptions=True)

    asyncio.run(carry_out_all())


if __name__ == "__main__":
    main()
