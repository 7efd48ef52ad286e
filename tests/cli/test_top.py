"""`runtime top`. Each test watches only its own sandboxes, by their label."""

import asyncio
import json
import os
import select
import signal
import termios
from contextlib import aclosing, contextmanager

import pyte
import pytest

import anyruntime as ar
from anyruntime._cli.monitor import Monitor
from anyruntime._engine.client import Engine, EngineError

from ..support.backends import PlainRuntime, register
from ..support.reconnecting import LONG, as_owner, left_running, listed, on_reconnecting_backends
from ..support.specs import DEBIAN, DOCKER, PRIME, on_containers, on_every_backend
from ..support.terminal import Terminal
from ..support.waiting import allowing_for_load, until

on_docker = pytest.mark.parametrize("spec", [pytest.param(DOCKER, marks=pytest.mark.docker)])
on_subprocess = pytest.mark.parametrize("spec", ["subprocess"])

BUSY = ["sh", "-c", "while :; do :; done"]
ODD_LABEL = "[bold]x[/no]\x1b[2J\n:smile:"
ESCAPED_LABEL = r"odd=[bold]x[/no]\x1b[2J\n:smile:"


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    """Python's readline exports a size, which would override that of the test's terminal."""
    for name, value in {"TERM": "xterm", "LINES": "", "COLUMNS": ""}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def by_visit(monkeypatch):
    """The engine has no figures, as a rootless one on cgroup v1 has none."""

    async def get(engine, path, *args, real=Engine.get, **options):
        if path.endswith("/stats"):
            raise EngineError(500, "it has no cgroup")
        return await real(engine, path, *args, **options)

    monkeypatch.setattr(Engine, "get", get)


def arguments(config):
    return "top", config.type, "--label", f"test={config.labels['test']}", "--interval", "0.2"


def monitoring(config):
    test = config.labels["test"]
    return aclosing(Monitor([config], lambda found: found.labels.get("test") == test))


async def refreshing_until(monitor, condition):
    """`condition` gets the meters by their sandboxes' names."""

    def look():
        monitor.refresh()
        return condition({meter.sandbox.name: meter for meter in monitor.meters})

    return await until(look)


async def with_figures(monitor, name):
    def find(meters):
        return name in meters and meters[name].cpu_percent is not None and meters[name]

    return await refreshing_until(monitor, find)


@contextmanager
def paused(engine, rt):
    engine.api.pause(rt.id)
    try:
        yield
    finally:
        engine.api.unpause(rt.id)


class Screen(Terminal):
    """It keeps all that the command has written, and what a user would see."""

    def __init__(self, *args):
        super().__init__(*args)
        self.written, self._screen = b"", pyte.Screen(100, 30)
        self._stream = pyte.ByteStream(self._screen)

    def lines(self):
        while select.select([self.ours], [], [], 0)[0]:
            self._stream.feed(data := os.read(self.ours, 65536))
            self.written += data
        return self._screen.display

    def row(self, name):
        """Its words are the type, the name, the age, CPU, memory in two, processes and labels."""
        return next((line.split() for line in self.lines() if name in line), [])

    def has_figures(self, name):
        return "MB" in (row := self.row(name)) and row[3].endswith("%")

    async def exit_code(self):
        await until(lambda: self.lines() and self.cli.poll() is not None)
        self.lines()
        assert b"Traceback" not in self.written
        # It has left the second screen, and the cursor shows.
        assert self.written.rfind(b"\x1b[?1049l") > self.written.rfind(b"\x1b[?1049h") >= 0
        assert self.written.rfind(b"\x1b[?25h") > self.written.rfind(b"\x1b[?25l")
        assert termios.tcgetattr(self.its) == self.modes
        return self.cli.returncode


@on_every_backend()
@pytest.mark.slow("prime")
async def test_json_has_the_figures_of_each_sandbox(spec, plain, runtime):
    async with ar.create(plain) as busy, ar.create(plain) as quiet:
        for argv in (BUSY, *[["sleep", "600"]] * 4):
            await busy.start_job(argv)

        async def with_rates():  # A loaded machine may miss the first reading.
            done = await asyncio.to_thread(runtime, *arguments(plain), "--json")
            found = {row["name"]: row for row in json.loads(done.stdout)["sandboxes"]}
            return None not in (row["cpu_percent"] for row in found.values()) and found

        found = await until(with_rates)
        assert (await busy.run(["true"])).ok
    assert found.keys() == {busy.name, quiet.name}
    more, less = found[busy.name], found[quiet.name]
    assert more["processes"] - less["processes"] == 5
    assert min(more["cpu_percent"], more["cpu_seconds"], less["memory_bytes"]) > 0
    assert (more["problem"], more["owner_state"]) == (None, "alive")


@on_subprocess
async def test_a_pipe_gets_one_table_with_the_labels_escaped(plain, runtime):
    assert runtime(*arguments(plain)).stdout == b"No sandboxes.\n"
    async with ar.create(plain, labels={**plain.labels, "odd": ODD_LABEL}) as rt:
        header, row = runtime(*arguments(plain)).stdout.decode().splitlines()
    assert header.split() == ["type", "name", "age", "cpu", "memory", "procs", "labels"]
    assert row.split()[1] == rt.name
    assert row.split()[-3:] == ["MB", "0", f"{ESCAPED_LABEL},test={plain.labels['test']}"]


@on_subprocess
async def test_the_live_table_follows_sandboxes_until_ctrl_c(plain):
    with Screen(*arguments(plain)) as screen:
        await until(lambda: screen.row("0 sandboxes"))
        async with ar.create(plain, labels={**plain.labels, "odd": ODD_LABEL}) as first:
            async with ar.create(plain) as second:
                await second.start_job(BUSY)
                await until(lambda: second.name in screen.lines()[3])
                await until(lambda: any(ESCAPED_LABEL[:25] in w for w in screen.row(first.name)))
                screen.resize(4, 100)
                await until(lambda: screen.row("2 sandboxes, of which the 1 busiest fit"))
                screen.resize(30, 100)
            await until(lambda: screen.row("1 sandbox.") and screen.has_figures(first.name))
            os.write(screen.ours, b"\x03")
            assert await screen.exit_code() == 0
    assert b"\x1b[2J" not in screen.written


@on_subprocess
async def test_sigterm_restores_the_terminal(plain):
    with Screen(*arguments(plain)) as screen:
        await until(lambda: screen.row("0 sandboxes"))
        screen.cli.terminate()
        assert await screen.exit_code() == 128 + signal.SIGTERM


@on_docker
async def test_a_frozen_sandbox_holds_up_neither_the_table_nor_ctrl_c(plain, engine):
    async with ar.create(plain, response_timeout=LONG) as frozen:
        with Screen(*arguments(plain), "--set", f"response_timeout={LONG}") as screen:
            await until(lambda: screen.has_figures(frozen.name))
            with paused(engine, frozen):
                async with ar.create(plain) as other:
                    await until(lambda: screen.has_figures(other.name))
                    os.write(screen.ours, b"\x03")
                    assert await screen.exit_code() == 0
                    assert (await other.run(["true"])).ok
        assert (await frozen.run(["true"])).ok


@on_docker
async def test_a_frozen_sandbox_shows_no_old_figures_and_keeps_its_connection(
    plain, engine, monkeypatch, by_visit
):
    async with ar.create(plain) as rt, monitoring(plain) as monitor:
        meter = await with_figures(monitor, rt.name)
        await meter.task
        visitor = meter._visitor
        with paused(engine, rt), monkeypatch.context() as patch:
            patch.setattr("anyruntime._cli.monitor.PATIENCE", 0.1)
            await refreshing_until(monitor, lambda _: meter.problem)
            await monitor.refresh_and_wait()
            assert (meter.usage, meter.cpu_percent) == (ar.Usage(), None)
        await with_figures(monitor, rt.name)
        assert meter._visitor is visitor is not None


@on_reconnecting_backends
@pytest.mark.slow("prime")
async def test_a_sandbox_with_no_owner_is_neither_claimed_nor_ended(spec, lingering, by_visit):
    name = await left_running(lingering)
    async with monitoring(lingering) as monitor:
        meter = await with_figures(monitor, name)
        await refreshing_until(monitor, lambda _: meter._visitor)
        rt = await ar.connect(spec, name)
        is_owner = rt.is_owner
        await rt.detach()
        assert is_owner
    async with await as_owner(spec, name) as rt:
        assert (await rt.run(["true"])).ok


@on_containers(needs=["reconnect"])
@pytest.mark.parametrize("option", ["linger", "idle_timeout"])
@pytest.mark.slow("docker")
async def test_watching_prolongs_no_deadline(plain, option, by_visit):
    deadline = {option: allowing_for_load(2)}
    async with monitoring(plain) as monitor, ar.create(plain, **deadline) as rt:
        async with await rt.spawn(["sleep", "600"]):
            meter = await with_figures(monitor, rt.name)
            await refreshing_until(monitor, lambda _: meter._visitor)
        if option == "linger":
            await rt.detach()
        await refreshing_until(monitor, lambda meters: not meters)
        assert await listed(plain) == []


@on_containers(needs=["reconnect"])
async def test_another_versions_sandbox_is_not_entered(spec, plain, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("anyruntime._kit.keys.guest_version", lambda: "0")
        rt = await ar.create(plain).start()
    async with rt, monitoring(plain) as monitor:
        await monitor.refresh_and_wait()
        [meter] = monitor.meters
        if spec.type == "docker":
            await with_figures(monitor, rt.name)
            assert meter.usage.memory_bytes > 0
        else:
            assert "another version" in meter.problem
        assert meter._visitor is None


@on_docker
async def test_watching_a_container_starts_nothing_in_it(plain):
    async with ar.create(plain) as rt, monitoring(plain) as monitor:
        await rt.start_job(["sleep", "600"])
        meter = await with_figures(monitor, rt.name)
        assert (meter.usage.processes, (await rt.usage()).processes) == (1, 1)


@on_docker
@pytest.mark.compose
async def test_a_compose_project_adds_up_its_services(plain, tmp_path):
    service = {"image": DEBIAN, "command": "sleep 600"}
    (file := tmp_path / "compose.yaml").write_text(
        json.dumps({"services": {"main": service, "other": service}})
    )
    project = ar.create(plain, image=None, compose=file)
    async with project as rt, monitoring(plain) as monitor:
        usage = (await with_figures(monitor, rt.name)).usage
    assert (usage.processes >= 2, usage.memory_bytes > 0) == (True, True)


@pytest.mark.parametrize("spec", [PRIME])
@pytest.mark.slow
async def test_a_vm_whose_harness_may_be_lost_is_left_alone(prime, plain, monkeypatch):
    async with ar.create(plain), monitoring(plain) as monitor:
        with monkeypatch.context() as patch:
            patch.setattr(ar.SandboxInfo, "owner_state", "unknown")
            await monitor.refresh_and_wait()
        assert "not known to be alive" in monitor.meters[0].problem


async def test_a_backend_that_hangs_holds_up_no_other(monkeypatch):
    class Hanging(PlainRuntime):
        async def _list(self):
            await asyncio.Event().wait()

    register(monkeypatch, Hanging)
    monkeypatch.setattr("anyruntime._cli.monitor.PATIENCE", 0.1)
    configs = [ar.create(name).config for name in ("plain", "subprocess")]
    async with ar.create() as rt, aclosing(Monitor(configs, lambda _: True)) as monitor:
        await monitor.refresh_and_wait()
        assert "no answer" in str(monitor.failures["plain"])
        await with_figures(monitor, rt.name)


@pytest.mark.lengthy
def test_bad_usage_and_backends_that_are_unavailable(runtime, no_engine, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYRUNTIME_STORE_DIR", str(tmp_path))  # Other workers use the usual one.
    assert b"at least 0.1 s" in runtime("top", "--interval", "0", code=2).stderr
    assert b"cannot be used" in runtime("top", "docker", code=1).stderr
    done = runtime("top", "--json")
    assert (b"Skipped docker" in done.stderr, json.loads(done.stdout)["sandboxes"]) == (True, [])
