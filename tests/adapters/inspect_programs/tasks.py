"""Tasks as their authors write them for Inspect's own provider. The tests copy this file."""

import os
from pathlib import Path

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session
from inspect_ai.util import ComposeConfig, ComposeService, sandbox
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

DEBIAN = "anyruntime-test:debian"


def scripted(*calls):
    outputs = [ModelOutput.for_tool_call("mockllm/model", *call) for call in calls]
    outputs.append(ModelOutput.from_content("mockllm/model", "done"))
    for output in outputs:
        output.usage = ModelUsage()  # Or the mock would download a tokenizer.
    return get_model("mockllm/model", custom_outputs=outputs)


@solver
def observe(look):
    async def solve(state, generate):
        state.metadata["seen"] = await look()
        return state

    return solve


async def shell(script, name=None):
    return (await sandbox(name).exec(["sh", "-c", script])).stdout


async def error_of(call):
    try:
        await call
    except Exception as error:
        return type(error).__name__
    return None


@task
def tools():
    model = scripted(
        ("bash", {"command": "pwd; cat /note.txt; echo $BUILT; ls /sys/class/net"}),
        ("bash", {"command": "until test -e /entered; do sleep .1; done; cat /entered /set-up"}),
        ("bash", {"command": "echo \0"}),
        ("bash_session", {"action": "type_submit", "input": "cd /etc; kept=$((6 * 7))"}),
        ("bash_session", {"action": "type_submit", "input": "echo $kept in $PWD"}),
    )
    sample = Sample("go", files={"note.txt": "a note\n"}, setup="echo ready > set-up")
    steps = [use_tools(bash(timeout=60), bash_session()), generate()]
    return Task([sample], solver=steps, model=model, sandbox=("docker", "image/Dockerfile"))


@task
def ready():
    model = scripted(
        ("bash", {"command": "pwd; cat /note.txt /set-up; grep -o '[a-z0-9]*:' /proc/net/dev"}),
        ("bash_session", {"action": "type_submit", "input": "cd /etc; echo $((6 * 7)) in $PWD"}),
    )
    sample = Sample("go", files={"note.txt": "a note\n"}, setup="echo ready > set-up")
    steps = [use_tools(bash(timeout=60), bash_session()), generate()]
    return Task([sample], solver=steps, model=model, sandbox=("docker", "ready/compose.yaml"))


@task
def one_service():
    keys = {"user": "nobody", "working_dir": "/srv", "environment": {"N": "7"}}
    service = ComposeService(image=DEBIAN, command="sleep infinity", **keys)
    sample = Sample("go", sandbox=("docker", ComposeConfig(services={"default": service})))
    return Task([sample], solver=observe(lambda: shell("echo $(id -un) $PWD $N")))


@task
def built():
    config = ("docker", "image/Dockerfile")
    return Task([Sample("go")], solver=observe(lambda: shell("cat /built")), sandbox=config)


@task
def services():
    async def look():
        return {
            "default": await shell("echo $WHO; pwd; cat a.txt"),
            "by name": await shell("echo $WHO", "agent"),
            "main": await shell("echo $WHO; pwd; cat b.txt", "main"),
        }

    files = {"a.txt": "for the agent", "main:b.txt": "for main"}
    sample = Sample("go", files=files, metadata={"first name": "Ada"})
    return Task([sample], solver=observe(look), sandbox=("docker", "project/compose.yaml"))


@task
def in_a_package(config):
    async def look():
        return await shell("echo $WHO; cat /data/*; touch /data/new 2>&1 | grep -o Read-only")

    return Task([Sample("go", sandbox=("docker", config))], solver=observe(look))


@task
def compose_object():
    def service(who):
        return ComposeService(
            image=DEBIAN, command="sleep 600", network_mode="none", environment={"WHO": who}
        )

    config = ComposeConfig(services={"main": service("main"), "default": service("default")})
    sample = Sample("go", sandbox=("docker", config))
    return Task([sample], solver=observe(lambda: shell("echo $WHO")))


@task
def no_config():
    async def look():
        box, seen = sandbox(), {}
        seen["network"] = await shell("ls /sys/class/net")
        seen["missing program"] = (await box.exec(["no-such-program"])).returncode
        seen["a script's own 126"] = (await box.exec(["sh", "-c", "/etc/passwd"])).returncode
        with override_max_exec_output_size(8):
            seen["tail"] = await shell("seq 1000")
        async with anyio.create_task_group() as group:
            group.start_soon(shell, "setsid sleep 601 & sleep 601")
            while await shell("pgrep -cxf 'sleep 601'") != "2\n":
                await anyio.sleep(0.02)
            group.cancel_scope.cancel()
        with anyio.move_on_after(30):  # A process that has had SIGKILL still needs a core to die.
            while await shell("pgrep -cxf 'sleep 601'") != "0\n":
                await anyio.sleep(0.02)
        seen["after a cancellation"] = await shell("pgrep -cxf 'sleep 601'")
        container = (await box.connection()).container
        await anyio.run_process(["docker", "kill", container])
        seen["dead"] = [await error_of(box.exec(["true"])), await error_of(box.read_file("a"))]
        return seen

    return Task([Sample("go")], solver=observe(look), sandbox="docker")


@task
def where():
    return Task([Sample("go")], solver=observe(lambda: shell("echo $MARK; pwd")), sandbox="docker")


@task
def bad_configs():
    async def look():
        refusals = {}
        for config in ("absent.yaml", "absent.toml", "tasks.py"):
            try:
                await AnyruntimeSandbox.task_init("bad", config)
            except ValueError as error:
                refusals[config] = str(error)
        assert await sandbox().as_type(AnyruntimeSandbox).runtime.alive()
        return refusals

    # Late, so that the other tasks find the provider by its entry point.
    from anyruntime.adapters.inspect import AnyruntimeSandbox

    return Task([Sample("go")], solver=observe(look), sandbox="docker")


@task
def endless():
    async def look():
        assert await shell("echo ran") == "ran\n"
        Path(os.environ["RUNNING"], (await sandbox().connection()).container).touch()
        await shell("sleep 600")

    return Task([Sample("go"), Sample("go")], solver=observe(look), sandbox="docker")
