"""A taskset whose one task brings its own image, user, resources and closed network."""

import os

import verifiers.v1 as vf
from verifiers.v1.runtimes import NetworkPolicyConfig
from verifiers.v1.task import TaskResources

__all__ = ["Sums"]

LIMITS = (
    "cd /sys/fs/cgroup; cat memory.max cpu.max || "
    "cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
)
DIAL = "import socket, sys; socket.create_connection(sys.argv[1:], 5)"


async def reaches_outside(runtime):
    address = os.environ["OUTSIDE"].split(":")
    return (await runtime.run(["python3", "-c", DIAL, *address], {})).exit_code == 0


class Sum(vf.Task[vf.TaskData]):
    async def setup(self, trace, runtime):
        await runtime.run(
            ["sh", "-c", "chmod 777 .; mkdir -m 777 ~nobody"], {}
        )  # verifiers wants a home.
        await runtime.write("question", b"6 * 7")
        limits = (await runtime.run(["sh", "-c", LIMITS], {})).stdout.split()
        trace.info["is_limited"] = limits[:2] == [str(2**29), "50000"]
        if "OUTSIDE" in os.environ:
            trace.info["open_in_setup"] = await reaches_outside(runtime)
        if "HANG" in os.environ:
            process = await runtime.exec(["sh", "-c", "echo running; sleep 600"], {})
            print((await anext(process.stdout)).decode(), end="", flush=True)
            await process.wait()

    async def validate(self, runtime):
        result = await runtime.run(["sh", "-c", f"echo $(($(cat question))); pwd; {LIMITS}"], {})
        return result.stdout.split()[:4] == ["42", "/srv/sums", str(2**29), "50000"]

    @vf.reward
    async def answered(self, trace, runtime):
        result = await runtime.run(["cat", "answer"], {})
        return float(result.stdout == "42 nobody\n")


class Sums(vf.Taskset[Sum]):
    def load(self):
        data = vf.TaskData(
            prompt="Write the answer.",
            image="anyruntime-test:debian",
            workdir="/srv/sums",
            agent_user="nobody",
            resources=TaskResources(cpu=0.5, memory=0.5, disk=1),
            network=NetworkPolicyConfig(allow=[]),
        )
        yield Sum(data, self.config.task)
