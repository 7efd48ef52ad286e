"""A command in a pod against one exec for each, and what a pod costs the harness.

`make bench-cluster` runs it in the test cluster.
"""

import argparse
import asyncio
import gc
import os
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

from kubernetes_asyncio import client, config
from kubernetes_asyncio.stream import WsApiClient

import anyruntime as ar

from ..cluster.cluster import POD, STATE
from .measuring import medians, sampler

TARGET = 15
IDLE_SECONDS = 20  # One heartbeat of each pod, by default.


async def compare(rt):
    await config.load_kube_config(os.environ["KUBECONFIG"])
    async with WsApiClient() as streams:
        api = client.CoreV1Api(streams)

        async def by_exec():
            opening = await api.connect_get_namespaced_pod_exec(
                rt.name, "sandboxes", command=["true"], stdout=True, _preload_content=False
            )
            async with opening as websocket:
                return b"".join([message.data async for message in websocket])

        ours, theirs = await medians(
            50,
            sampler(lambda: rt.run(["true"]), lambda result: result.ok),
            sampler(by_exec, lambda said: b'"status":"Success"' in said),
        )
    verdict = "met" if theirs / ours >= TARGET else "MISSED"
    print(f"true: {ours * 1000:.2f} ms, one exec: {theirs * 1000:.1f} ms")
    print(f"{theirs / ours:.1f} times faster, target {TARGET}: {verdict}")
    return verdict == "met"


def usage():
    """KiB in memory, descriptors, and milliseconds of CPU."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1024, len(os.listdir("/dev/fd")), cpu()


def cpu():
    return time.process_time() * 1000


async def measure_cost(count):
    before, began = usage(), time.perf_counter()
    async with AsyncExitStack() as stack:
        starts = (stack.enter_async_context(ar.create(POD)) for _ in range(count))
        runtimes = await asyncio.gather(*starts)
        print(
            f"{count} pods started in {time.perf_counter() - began:.1f} s. For each, the harness:"
        )
        memory, descriptors, starting = (
            (after - earlier) / count for earlier, after in zip(before, usage(), strict=True)
        )
        print(f"  holds {memory:.0f} KiB and {descriptors:.1f} descriptors")
        print(f"  spends {starting:.1f} ms of CPU on the start")
        mark = cpu()
        for _ in range(20):
            await asyncio.gather(*(rt.run(["true"], check=True) for rt in runtimes))
        print(f"  {(cpu() - mark) / count / 20:.2f} ms on a command")
        mark = cpu()
        await asyncio.sleep(IDLE_SECONDS)
        print(f"  {(cpu() - mark) / count / IDLE_SECONDS * 60:.2f} ms on an idle minute")
        mark = cpu()
        await asyncio.gather(*(rt.stop() for rt in runtimes))
        print(f"  {(cpu() - mark) / count:.1f} ms on the stop")


async def main(count):
    async with ar.create(POD) as rt:  # It also pays for the imports and the client.
        is_met = await compare(rt)
        await measure_cost(count)
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=50)
    count = parser.parse_args().pods
    if not STATE:
        sys.exit("This runs only in the test cluster: make bench-cluster")
    sys.exit(not asyncio.run(main(count)))
