"""The watchdog process. It imports nothing until the harness is gone, to stay small."""

import _signal  # type: ignore[import-not-found]
import marshal
import sys


def main() -> None:
    # A service manager sends this to the harness and to all of its children at once.
    _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)
    orders: dict[str, bytes] = {}
    search_path: dict[str, None] = {}
    try:
        while True:
            key, path, pickled = marshal.load(sys.stdin.buffer)
            if pickled is None:
                del orders[key]
            else:
                orders[key], search_path = pickled, dict.fromkeys(path) | search_path
    except EOFError:  # The last order may have been cut short.
        if not orders:
            return

    import asyncio
    import pickle
    import site

    site.main()  # An editable install may be found only by the import hook of its .pth file.
    sys.path[:] = search_path

    async def carry_out(pickled: bytes, slots: asyncio.Semaphore) -> None:
        async with slots:
            await pickle.loads(pickled).remove_orphan()

    async def carry_out_all() -> None:
        slots = asyncio.Semaphore(128)
        work = (carry_out(pickled, slots) for pickled in orders.values())
        await asyncio.gather(*work, return_exceptions=True)

    asyncio.run(carry_out_all())


if __name__ == "__main__":
    main()
