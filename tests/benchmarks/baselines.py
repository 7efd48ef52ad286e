"""Ports and imports, each against the plain way to do it."""

import asyncio
import subprocess
import sys
from pathlib import Path

import anyruntime as ar

from .measuring import IMAGE, Row, medians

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
        async with ar.create(CONFIG) as rt, await rt.spawn(serve) as server:
            await anext(server.stdout)
            while not published.logs():
                await asyncio.sleep(0.05)
            both = (await rt.expose(8000)).port, engine.api.port(published.id, 8000)[0]["HostPort"]
            ours, theirs = await medians(rounds, *(fetch(port, 0, 200) for port in both))
            downloads = await medians(rounds, *(fetch(port, 64, 1) for port in both))
    finally:
        published.remove(force=True)
    one_ms_more = round(1 + 0.001 / theirs, 1)
    return [
        Row(
            "HTTP through `expose`",
            "A published port, plus 1 ms at most",
            ours,
            theirs,
            one_ms_more,
        ),
        Row("64 MiB through `expose`", "A published port", *downloads, None),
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
