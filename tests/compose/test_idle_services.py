"""A service that only idles is not watched for an early exit, once it is seen to idle."""

import pytest

import anyruntime as ar
from anyruntime._compose import startup

pytestmark = [pytest.mark.docker, pytest.mark.compose]


@pytest.fixture(autouse=True)
def endless_settling(monkeypatch):
    """So a project comes up only if it needs none."""
    monkeypatch.setattr(startup, "_SETTLING_TIME", 3600)


async def test_idle_services_are_up_at_once(project):
    text = """
    services:
      main: {command: tail -f /dev/null, init: true, network_mode: none}
      side: {command: [sh, -c, sleep infinity], network_mode: none}
    """
    async with project(text) as rt:
        assert (await rt.service("side").run(["pgrep", "-xf", "sleep infinity"])).ok


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ("init: true, environment: {PATH: /nowhere}", 127),
        ("entrypoint: [sh, -c, 'timeout 0.5 tail -f /dev/null']", 124),
    ],
)
async def test_one_that_only_seems_to_idle_still_fails_the_start(project, keys, code):
    service = "command: tail -f /dev/null, network_mode: none"
    with pytest.raises(ar.StartFailed, match=f"side exited with code {code}"):
        await project(f"services: {{main: {{{service}}}, side: {{{service}, {keys}}}}}").start()
