"""The watchdog process. It imports nothing until the harness is gone, to stay small.

With the argument `now`, it carries out each order as it comes.
"""

import _signal  # type: ignore[import-not-found]
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    Order = tuple[str, list[str], bytes]

_MOST_REMOVALS = 128


def _read_orders() -> "Iterator[Order]":
    try:
        while True:
            yield marshal.load(sys.stdin.buffer)
    except EOFError:  # The last order may have been cut short.
        pass


def _left_at_death() -> "list[Order]":
    orders = {}
    for order in _read_orders():
        orders[order[0]] = order
        if order[2] is None:
            del orders[order[0]]
    return [*orders.values()]


def _carry_out(orders: "Iterator[Order]", is_live: bool) -> None:
    import asyncio
    import pickle
    import site
    import socket
    from functools import partial

    site.main()  # An editable install may be found only by the import hook of its .pth file.
    slots = asyncio.Semaphore(_MOST_REMOVALS)
    search_path: dict[str, None] = {}
    running: set[asyncio.Task[None]] = set()

    async def carry_out(pickled: bytes) -> None:
        resource = pickle.loads(pickled)
        if await resource.outlast():
            async with slots:
                await resource.remove_orphan()

    def note_end(task: asyncio.Task[None]) -> None:
        running.remove(task)
        if is_live and not running:  # What has been sent is still read, and a later send fails.
            with socket.fromfd(0, socket.AF_UNIX, socket.SOCK_STREAM) as harness:
                harness.shutdown(socket.SHUT_RD)

    async def carry_out_all() -> None:
        read = partial(next, orders, None)
        while order := await asyncio.to_thread(read) if is_live else read():
            search_path.update(dict.fromkeys(order[1]))
            sys.path[:] = search_path
            running.add(task := asyncio.create_task(carry_out(order[2])))
            task.add_done_callback(note_end)
        await asyncio.gather(*running, return_exceptions=True)

    asyncio.run(carry_out_all())


def main() -> None:
    # A service manager sends this to the harness and to all of its children at once.
    _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)
    if sys.argv[1:] == ["now"]:
        _carry_out(_read_orders(), is_live=True)
    elif orders := _left_at_death():
        _carry_out(iter(orders), is_live=False)


if __name__ == "__main__":
    main()
