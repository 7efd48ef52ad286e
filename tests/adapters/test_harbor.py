"""Harbor's own command, in Harbor's own environment, with our adapter."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import docker
import pytest

from ..support import guestless, leaks
from ..support.capped import capped_source
from ..support.specs import DEBIAN
from ..support.waiting import until

ENV = ("--env", "anyruntime.adapters.harbor:Environment")
OFFLINE = ("--ek", f"guest_image={DEBIAN}", "--ek", "pull=never")
BASH = "anyruntime-test:bash"
PREBUILT = f'[environment]\ndocker_image = "{DEBIAN}"\n'
SHOP = """
services:
  main:
    entrypoint: [flock, /shared/main, sh, -c, 'echo "$$WORD" > /entered; exec "$$@"', entrypoint]
    depends_on: {shop: {condition: service_healthy}}
    healthcheck: {test: [CMD, test, -s, /entered], interval: 0.1s, retries: 600}
    volumes: [shared:/shared]
  shop:
    image: ${PREBUILT_IMAGE_NAME}
    command:
      - python3
      - -c
      - |
        import os, socket
        server = socket.create_server(("", 80))
        os.mkdir("/srv/$WORD")
        while True:
            with server.accept()[0] as client, open("/srv/$WORD/orders", "ab") as orders:
                orders.write(client.makefile("rb").readline())
    healthcheck: {test: [CMD, test, -d, /srv/$WORD], interval: 0.1s, retries: 600}
    volumes: [shared:/shared]
volumes: {shared: {}}
"""


@pytest.fixture
def harbor(framework):
    return framework("harbor")


def verifier_script(check):
    return f"#!/bin/bash\n{check}\necho $(($? == 0)) > /logs/verifier/reward.txt\n"


def write_task(folder, config, solve, check, **environment):
    files = {
        "task.toml": config,
        "instruction.md": "Do it.",
        "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
        "tests/test.sh": verifier_script(check),
    }
    (folder / "environment").mkdir(parents=True)
    for name, text in (files | {f"environment/{k}": v for k, v in environment.items()}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def job(*args):
    return "harbor", "run", "--path", "tasks", "--jobs-dir", "jobs", "--yes", *ENV, *args


def run_both_agents(harbor, engine, options=OFFLINE, **env):
    """Each trial's folder, by its task and agent. Checks the rewards, and that nothing is left."""
    config = harbor.folder / "job.json"
    config.write_text(json.dumps({"agents": [{"name": "oracle"}, {"name": "nop"}]}))
    process = harbor.start(*job(*options, "--config", config), **env)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    trials = {}
    for path in harbor.folder.glob("jobs/*/*/result.json"):
        result = json.loads(path.read_text())
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        agent = result["agent_info"]["name"]
        assert result["verifier_result"]["rewards"] == {"reward": agent == "oracle"}, path
        trials[result["task_name"], agent] = path.parent
    assert len(trials) == 2 * len(os.listdir(harbor.folder / "tasks")), output
    assert leaks.engine_resources(engine, process.pid) == []
    return trials


@pytest.mark.docker
def test_jobs_on_a_prebuilt_image_and_on_a_dockerfile(harbor, engine, mark):
    write_task(
        harbor.folder / "tasks/prebuilt",
        f'{PREBUILT}workdir = "/task"\nnetwork_mode = "no-network"\n[agent]\nuser = "nobody"',
        solve="echo $(id -un) $(cat question) | tee /logs/artifacts/answer",
        check='[ "$(cat /logs/artifacts/answer) $PWD" = "nobody 42 /task" ]',
        question="42",
    )
    write_task(
        harbor.folder / "tasks/built",
        '[environment]\nnetwork_mode = "no-network"\nenv = {WORD = "hello"}',
        solve="until [ -s entered ]; do sleep 0.01; done; cp entered answer",
        check='[ "$(cat /srv/answer)" = "hello sh -c sleep infinity" ]',
        Dockerfile=f"""FROM {BASH}
            LABEL {mark}
            WORKDIR /srv
            ENTRYPOINT ["sh", "-c", "echo $WORD $* > entered; exec \\"$@\\"", "entrypoint"]
        """,
    )

    trials = run_both_agents(harbor, engine)

    solved = trials["prebuilt", "oracle"]
    assert (solved / "agent/oracle.txt").read_text() == "nobody 42\n"
    assert (solved / "artifacts/logs/artifacts/answer").read_text() == "nobody 42\n"


@pytest.mark.docker
@pytest.mark.compose
def test_a_compose_job_is_judged_apart_on_its_sidecars_evidence(harbor, engine, derive):
    check = "grep -x hello/ /srv/hello/orders"
    judge = derive(files={"/tests/test.sh": verifier_script(check)})
    config = f"""
        artifacts = [
            {{source = "/srv/hello", service = "shop"}}, {{source = "/main", service = "shop"}}
        ]
        {PREBUILT}
        network_mode = "no-network"
        env = {{WORD = "hello"}}
        [verifier.environment]
        docker_image = "{judge}"
        network_mode = "no-network"
        [[verifier.collect]]
        service = "shop"
        command = "flock -n /shared/main echo stopped in $PWD > /main"
    """
    write_task(
        harbor.folder / "tasks/shop",
        config,
        solve="exec 3<>/dev/tcp/shop/80; echo $(cat /entered)$PWD >&3; cat <&3",
        check=check,
        **{"docker-compose.yaml": SHOP},
    )

    trials = run_both_agents(harbor, engine)

    assert (trials["shop", "oracle"] / "artifacts/main").read_text() == "stopped in /\n"


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.compose
@pytest.mark.parametrize(("trust", "host"), [("false", "hidden"), ("true", "seen")])
def test_a_compose_job_builds_its_main_service(harbor, engine, mark, trust, host):
    overlay = """
        services:
          main:
            environment: {NAME: "${OF_THE_HOST:-hidden} $MAIN_IMAGE_NAME"}
            volumes: ["./question:/question:ro"]
    """
    write_task(
        harbor.folder / "tasks/built",
        "[environment]\ncpus = 1\nmemory_mb = 256",
        solve="echo $BUILT $(cat /question) $NAME > answer",
        check=f"grep '^yes 42 {host} hb__' /answer",
        Dockerfile=f"FROM {BASH}\nLABEL {mark}\nENV BUILT=yes",
        question="42",
        **{"docker-compose.yaml": overlay},
    )
    run_both_agents(harbor, engine, (*OFFLINE, "--ek", f"trust={trust}"), OF_THE_HOST="seen")


@pytest.mark.slow
def test_a_job_on_the_prime_standin(harbor, engine, prime):
    config = f"{PREBUILT}storage_mb = 2048"
    write_task(harbor.folder / "tasks/any", config, solve=": > /done", check="test -e /done")
    standin = prime.env(harbor.env["HOME"])
    run_both_agents(harbor, engine, ("--ek", "backend=prime"), **standin)


@pytest.mark.docker
@pytest.mark.compose
def test_commands_files_policies_and_refusals(harbor):
    program = Path(__file__).with_name("harbor_programs") / "contract.py"
    harbor.run("python", program, DEBIAN, guestless.__file__)


@pytest.mark.lengthy
def test_output_is_limited_and_a_blocked_loop_makes_no_command_late(harbor):
    program = """
        async def ignore(text, stream):
            pass

        async def block(text, stream):
            if text.startswith("first"):
                time.sleep(timeout + 0.2)

        async def main():
            global timeout
            async with ar.create() as rt:
                for emit in (None, ignore):
                    kept = len((await execute(rt, "sh", FLOOD, None, emit)).stdout)
                    assert 99 * 2**20 < kept < 100 * 2**20 + 100, kept  # A line marks the cut.
                for timeout in (1, 5, 25):
                    with suppress(RuntimeError):
                        script = "echo first; sleep 0.1; echo last"
                        return print((await execute(rt, "sh", script, timeout, block)).stdout)

        FLOOD = "head -c 700000000 /dev/zero"
        asyncio.run(main())
    """
    setup = """
        import logging
        from contextlib import suppress
        from anyruntime.adapters.harbor._commands import execute
        logging.basicConfig()
    """
    output = harbor.run("python", "-c", capped_source(program, setup, memory_mb=640))
    assert (output.count("wrote over 100 MiB"), "first\nlast\n" in output) == (2, True)


def test_subprocess_is_refused_with_the_reason(harbor):
    write_task(harbor.folder / "tasks/any", PREBUILT, solve="true", check="true")

    output = harbor.run(*job("--ek", "backend=subprocess"), code=1, COLUMNS="500")

    assert "writes to /logs, /tests and /solution as root" in output
    assert not list(harbor.folder.glob("jobs/*/*/result.json"))


@pytest.mark.docker
@pytest.mark.parametrize(
    "interruption", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
async def test_an_interrupted_job_leaves_no_container(harbor, engine, interruption):
    write_task(harbor.folder / "tasks/long", PREBUILT, solve="sleep 987", check="true")
    process = harbor.start(*job(*OFFLINE, "--agent", "oracle"))

    def is_solving():
        assert process.poll() is None, process.stdout.read()
        ours = {"id": leaks.containers_of(engine, process.pid) or "none", "status": "running"}
        tops = (engine.api.top(found["Id"]) for found in engine.api.containers(filters=ours))
        with suppress(docker.errors.APIError):  # One of them may be starting, or ending.
            return any("sleep 987" in row for top in tops for row in top["Processes"] or ())
        return False

    await until(is_solving, 120)
    process.send_signal(interruption)
    await asyncio.to_thread(process.wait)

    await until(lambda: not leaks.engine_resources(engine, process.pid))
