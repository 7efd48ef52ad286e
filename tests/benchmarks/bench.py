"""`make bench`: anyruntime against its baselines, interleaved within one run."""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import docker

import anyruntime as ar

from .installs import first_tool_result
from .measuring import IMAGE, Row, medians, sampler
from .prime import prime_command, prime_polls

CONFIG = ar.DockerConfig(image=IMAGE, pull="never")
HTTP_PEER = Path(__file__).with_name("http_peer.py")
BULK = os.urandom(64 * 1024 * 1024)


async def command(engine, rounds):
    async with ar.create(CONFIG) as rt:
        container = engine.containers.get(rt.id)
        ours, theirs = await medians(
            rounds,
            sampler(lambda: rt.run(["true"]), lambda result: result.ok, repeat=50),
            sampler(lambda: container.exec_run(["true"]), lambda r: r.exit_code == 0, repeat=3),
        )
    return [Row("`true`", "the SDK's exec_run", ours, theirs, 1 / 25)]


async def start(engine, rounds):
    def ours(network):
        async def sample():
            began = time.perf_counter()
            async with ar.create(CONFIG, network=network) as rt:
                await rt.run(["true"], check=True)
                return time.perf_counter() - began

        return sample

    def bare(network):
        async def sample():
            host = engine.api.create_host_config(network_mode=network)
            began = time.perf_counter()
            container = engine.api.create_container(IMAGE, ["sleep", "60"], host_config=host)
            try:
                engine.api.start(container)
                return time.perf_counter() - began
            finally:
                engine.api.remove_container(container, force=True)

        return sample

    opened, closed, isolated, default, none = await medians(
        rounds, ours("open"), ours("none"), bare("anyruntime"), bare("bridge"), bare("none")
    )
    return [
        Row("start to first command", "create and start, same network", opened, isolated, 1.3),
        Row("start to first command", "create and start, default bridge", opened, default, 1.3),
        Row('the same, network="none"', "create and start, no network", closed, none, 1.3),
    ]


async def bulk(engine, rounds):
    async with ar.create(CONFIG) as rt:

        def cat(script, data=b""):
            argv = ["docker", "exec", "-i", rt.id, "sh", "-c", script]
            return subprocess.run(argv, input=data, stdout=subprocess.PIPE, check=True).stdout

        def on_a_new_file(sample):
            async def fresh():
                await rt.run(["rm", "-f", "/tmp/f"], check=True)
                seconds = await sample()
                assert (await rt.shell("wc -c < /tmp/f")).stdout == f"{len(BULK)}\n"
                return seconds

            return fresh

        writes = await medians(
            rounds,
            on_a_new_file(sampler(lambda: rt.write_bytes("/tmp/f", BULK), lambda _: True)),
            on_a_new_file(sampler(lambda: cat("cat > /tmp/f", BULK), lambda _: True)),
        )
        reads = await medians(
            rounds,
            sampler(lambda: rt.read_bytes("/tmp/f"), BULK.__eq__),
            sampler(lambda: cat("cat /tmp/f"), BULK.__eq__),
        )
    return [
        Row("64 MiB write", "docker exec cat", *writes, 1),
        Row("64 MiB read", "docker exec cat", *reads, 1),
    ]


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
        Row("HTTP through expose", "a published port (target: +1 ms)", ours, theirs, one_ms_more),
        Row("64 MiB through expose", "a published port", *downloads, None),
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
        Row("import anyruntime", "import docker", ours, theirs, 1),
        Row("the same, and create()", "import docker", with_backend, theirs, None),
    ]


BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        command,
        start,
        bulk,
        ports,
        imports,
        first_tool_result,
        prime_command,
        prime_polls,
    )
}


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, action="append")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    try:
        await ar.list_sandboxes(CONFIG)
    except ar.BackendUnavailable as error:
        sys.exit(f"The benchmark needs Docker. {error}")
    engine = docker.from_env()
    print(f"Engine {engine.version()['Version']}, {os.cpu_count()} CPUs, {options.rounds} rounds")
    print(f"{'':26} {'baseline':34} {'ours, ms':>9} {'its, ms':>9} {'ratio':>7}  target")
    for name in options.only or BENCHMARKS:
        for row in await BENCHMARKS[name](engine, options.rounds):
            print(row, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
