import argparse
import asyncio
import contextlib
import os
import resource
import signal
import socket

from aiohttp import web

from .cloud import Cloud
from .server import make_app
from .simulated import SimulatedGuest


async def serve(listener, make_guest, until_eof):
    cloud = Cloud(make_guest)
    cloud.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    def read_stdin():
        if not os.read(0, 4096):
            loop.remove_reader(0)
            stop.set()

    if until_eof:
        loop.add_reader(0, read_stdin)
    runner = web.AppRunner(
        make_app(cloud),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=0.1,
        max_line_size=1 << 16,
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=4096).start()
    cloud.detach(cloud.keep_time())
    print(cloud.url, flush=True)
    await stop.wait()
    await runner.cleanup()
    await cloud.reset()


def main():
    parser = argparse.ArgumentParser(description="A stand-in for Prime's sandbox service.")
    parser.add_argument("--port", type=int, default=0, help="0 picks one")
    parser.add_argument("--simulated", action="store_true", help="no containers and no processes")
    parser.add_argument("--until-eof", action="store_true", help="end when stdin closes")
    options = parser.parse_args()
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", options.port)))
        make_guest = SimulatedGuest
        if not options.simulated:
            from .container_guest import ContainerGuest
            from .engine import Engine

            engine = stack.enter_context(contextlib.closing(Engine()))

            def make_guest(sandbox):
                return ContainerGuest(sandbox, engine, listener.getsockname()[1])

        asyncio.run(serve(listener, make_guest, options.until_eof))


main()
