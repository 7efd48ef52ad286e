"""Ports, listings and imports, each against the plain way to do it."""

import asyncio
import math
import subprocess
import sys
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import anyruntime as ar

from .measuring import IMAGE, Row, medians, sampler
from .store import bubblewrap_on

CONFIG = ar.DockerConfig(image=IMAGE, pull="never")
HTTP_PEER = Path(__file__).with_name("http_peer.py")


async def ports(engine, rounds):
    serve = ["python3", "-c", HTTP_PEER.read_text()]

    def fetch(port, mebibytes, repeat):
        async def sample():
            argv = [sys.executable, HTTP_PEER, *map(str, (port, mebibytes, repeat))]
            return float(await asyncio.to_thread(subprocess.check_output, argv))

        return sample

    published = engine.containers.run(IMAGE, serve, ports={8000: ("127.0.0.1", None)}, detach=True)
    try:
        async with bubblewrap_on(IMAGE) as bubblewrap, AsyncExitStack() as stack:
            ports = [engine.api.port(published.id, 8000)[0]["HostPort"]]
            for config in filter(None, (CONFIG, bubblewrap)):
                rt = await stack.enter_async_context(ar.create(config))
                await anext((await stack.enter_async_context(await rt.spawn(serve))).stdout)
                ports.append((await rt.expose(8000)).port)
            while not published.logs():
                await asyncio.sleep(0.05)
            request, *requests = await medians(rounds, *(fetch(port, 0, 200) for port in ports))
            download, *downloads = await medians(rounds, *(fetch(port, 64, 1) for port in ports))
    finally:
        published.remove(force=True)

    def rows(name, baseline_name, ours, theirs, target):
        for backend, seconds in zip(("Docker", "bubblewrap"), [*ours, math.nan], strict=False):
            yield Row(
                f"{name} through `expose`, on {backend}", baseline_name, seconds, theirs, target
            )

    one_ms_more = round(1 + 0.001 / request, 1)
    return [
        *rows("HTTP", "A published port, plus 1 ms at most", requests, request, one_ms_more),
        *rows("64 MiB", "A published port", downloads, download, 4),
    ]


async def listings(engine, rounds):
    async with ar.create(CONFIG, tmpfs={"/many": ""}) as rt:
        samplers = []
        for count in (100_000, 10_000):
            folder = f"/many/{count}"
            await rt.make_dir(folder)
            await rt.shell(f"seq {count} | xargs touch", cwd=folder, check=True)
            samplers.append(
                sampler(partial(rt.list_dir, folder), lambda got, n=count: len(got) == n)
            )

        async def ten_small():
            return [entry for _ in range(10) for entry in await rt.list_dir("/many/10000")]

        samplers.append(sampler(ten_small, lambda got: len(got) == 100_000))
        large, small, ten = await medians(rounds, *samplers)
    name = "`list_dir` of 100,000 entries"
    return [
        Row(name, "Ten times that of 10,000", large, 10 * small, 1.2),
        Row(name, "Ten listings of 10,000, all kept", large, ten, None),
    ]


async def imports(engine, rounds):
    def in_new_python(statement):
        program = (
            f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        )

        async def sample():
            return float(subprocess.check_output([sys.executable, "-c", program]))

        return sample

    ours, with_backend, theirs = await medians(
        rounds,
        in_new_python("import anyruntime"),
        in_new_python("import anyruntime; anyruntime.create('docker')"),
        in_new_python("import docker"),
    )
    return [
        Row("`import anyruntime`", "`import docker`", ours, theirs, 1),
        Row("The same, and `create`", "`import docker`", with_backend, theirs, None),
    ]
