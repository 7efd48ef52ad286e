import asyncio
import json
import os
import re
import signal
from pathlib import Path

import pytest

from ..support import guestless
from ..support.leaks import containers_of
from ..support.servers import serving, serving_files
from ..support.specs import DEBIAN
from ..support.waiting import until

PROGRAMS = Path(__file__).with_name("verifiers_programs")
DOCKER = "anyruntime.adapters.verifiers.Docker"
VALIDATE = (
    *("vf-validate", "sums", "--no-rich", "-o", "out"),
    *("--runtime.type", "custom", "--runtime.import-path", DOCKER),
    *("--runtime.options", '{"pull": "never"}'),
)
ROLLOUT = f"""
[env.agent.runtime]
type = "custom"
import_path = "{DOCKER}"
options = {{ pull = "never", lifetime = "1h" }}
"""


@pytest.fixture
def verifiers(framework):
    verifiers = framework("verifiers")
    paths = filter(None, (str(PROGRAMS), verifiers.env.get("PYTHONPATH")))
    verifiers.env["PYTHONPATH"] = os.pathsep.join(paths)
    return verifiers


@pytest.fixture
def host_port(tmp_path):
    (tmp_path / "page").write_text("from the host")
    with serving_files(tmp_path) as port:
        yield port


def use_features(verifiers, name, host_port, settings, **env):
    """Returns the sandbox's id."""
    profile = f'type = "{name.lower()}"\nenv = {{ FROM_PROFILE = "yes" }}'
    (verifiers.folder / "profile.toml").write_text(profile)
    settings = json.dumps({"profile": "profile.toml", **settings})
    url = f"http://localhost:{host_port}/page"
    return verifiers.run("python", PROGRAMS / "features.py", name, settings, url, **env).split()[-1]


def test_features_and_bad_settings_on_subprocess(verifiers, host_port):
    assert use_features(verifiers, "Subprocess", host_port, {}).startswith("anyruntime-")


@pytest.mark.docker
def test_features_on_docker(verifiers, host_port, engine):
    allow = [f"http://localhost:{host_port}"]
    settings = {"image": DEBIAN, "allow": allow, "options": {"pull": "never"}}
    container = use_features(verifiers, "Docker", host_port, settings)
    assert re.fullmatch("[0-9a-f]{64}", container)
    assert engine.api.containers(all=True, filters={"id": container}) == []


@pytest.mark.slow
def test_features_on_the_prime_standin(verifiers, host_port, prime):
    settings = {"image": DEBIAN, "cpu": 0.5, "allow": ["example.invalid"]}
    use_features(verifiers, "Prime", host_port, settings, **prime.env(verifiers.env["HOME"]))
    assert prime.sandboxes() == []
    assert len(prime.requests("set_egress")) == 2  # Opened for set-up, then restricted.
    [ended] = prime.sandboxes(active=False)
    assert ended["policy"]["allowlist"] == ["example.invalid"]


@pytest.mark.docker
def test_a_validation_gets_the_tasks_image_workdir_and_limits(verifiers):
    output = verifiers.run(*VALIDATE, "--only-gold")
    [results] = verifiers.folder.glob("out/*/results.jsonl")
    assert json.loads(results.read_text())["valid"] is True, output


async def roll_out(verifiers, name, **env):
    """Checks that the task is solved through a scripted model. Returns the output and the trace."""
    asked = []

    async def model(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"content-length: (\d+)", head.lower())[1])
        asked.append(json.loads(await reader.readexactly(length)))
        message = {"role": "assistant", "content": "echo $(($(cat question))) $(id -un) > answer"}
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted"}
        reply["choices"] = [{"index": 0, "finish_reason": "stop", "message": message}]
        reply["usage"] = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        body = json.dumps(reply).encode()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    (verifiers.folder / "run.toml").write_text(ROLLOUT.replace("Docker", name))
    async with serving(model) as port:
        output = await asyncio.to_thread(
            verifiers.run,
            *("vf-eval", "sums", "@", "run.toml", "--no-push", "--no-rich", "-o", "out"),
            *("--env.agent.harness.id", "one_turn", "--model", "scripted"),
            *("--client.base-url", f"http://127.0.0.1:{port}/v1", "--client.api-key-var", "DUMMY"),
            DUMMY="none",
            **env,
        )
    [episodes] = verifiers.folder.glob("out/*/traces.jsonl")
    [trace] = json.loads(episodes.read_text())["traces"]
    assert not trace["errors"], output
    assert trace["rewards"]["answered"]["score"] == 1
    assert "Write the answer." in json.dumps(asked)
    return output, trace


@pytest.mark.docker
async def test_a_rollout_reaches_the_model_from_a_closed_network(verifiers, outside):
    _, trace = await roll_out(
        verifiers, "Docker", OUTSIDE=f"{outside.address}:{outside.lines()[0]}"
    )
    assert (trace["info"]["open_in_setup"], trace["info"]["open_for_agent"]) == (True, False)
    assert outside.lines()[1:] == ["tcp"]


@pytest.mark.docker
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
async def test_an_interrupted_run_leaves_no_container(verifiers, engine, interrupt):
    process = verifiers.start(*VALIDATE, "--only-setup", HANG="1")
    assert "running\n" in process.stdout
    assert len(containers_of(engine, process.pid)) == 1
    os.killpg(process.pid, interrupt)
    process.communicate()
    if interrupt == signal.SIGINT:
        assert (process.returncode, containers_of(engine, process.pid)) == (130, [])
    await until(lambda: not containers_of(engine, process.pid))


def test_a_capped_read_works_with_no_guest(verifiers):
    verifiers.run("python", PROGRAMS / "no_guest.py", guestless.__file__)
