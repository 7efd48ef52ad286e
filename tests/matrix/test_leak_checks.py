"""The checks of `ls`, `gc` and a killed harness catch a backend that leaks, and harm nothing."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime.backends import Provider, owner_labels
from anyruntime.testing import CHECKS, CheckFailed, _probe, cells, probe
from anyruntime.testing._checks import leaks as leak_checks

from ..support import backends, leaks
from ..support.backends import PlainRuntime
from ..support.specs import DEBIAN, DOCKER, PRIME
from ..support.waiting import until

pytestmark = pytest.mark.lengthy

LS = leak_checks.a_sandbox_is_listed_until_it_stops
KILL = leak_checks.a_killed_harness_leaves_nothing
GC = leak_checks.gc_takes_a_sandbox_once_its_owner_is_dead
ALL_PASS = [("passed", None)] * 3
OWNER = "anyruntime.owner"
CANNOT_LOAD = "another process cannot load it. Move its classes to the top level of a module"


def records():
    return list(Path(tempfile.gettempdir()).glob("anyruntime-*.record"))


class Sound(ar.SubprocessRuntime):
    """Each backend below breaks one thing in this one."""


class ListsOnlyItsOwnProcess(Sound):
    async def _list(self):
        return [s for s in await super()._list() if s.owner.startswith(f"{os.getpid()}@")]


class DropsLabels(Sound):
    async def _list(self):
        return [replace(s, labels={OWNER: s.labels[OWNER]}) for s in await super()._list()]


class DropsTheOwner(Sound):
    async def _list(self):
        return [replace(s, labels={**s.labels, OWNER: ""}) for s in await super()._list()]


class NamesADeadOwner(Sound):
    async def _list(self):
        return [replace(s, labels={**s.labels, OWNER: dead_owner()}) for s in await super()._list()]


class NamesWhoeverLists(Sound):
    async def _list(self):
        return [replace(s, labels=owner_labels(s.name)) for s in await super()._list()]


class HidesOrphans(Sound):
    async def _list(self):
        return [s for s in await super()._list() if s.owner_state != "dead"]


class RemovesNothing(Sound):
    async def _remove(self, sandbox):
        pass


class CannotRemove(Sound):
    async def _remove(self, sandbox):
        await Provider(self.config).remove_sandbox(sandbox)


class CleansUpOnlyInStop(Sound):
    """A record stands for a billed machine, which only a call from a harness removes."""

    def _record(self, name):
        return Path(tempfile.gettempdir(), f"{name}.record")

    async def _connect(self, request):
        labels = {**self.config.labels, **owner_labels(self.name)}
        self._record(self.name).write_text(json.dumps(labels))
        return await super()._connect(request)

    async def _destroy(self):
        await super()._destroy()
        self._record(self.name).unlink(missing_ok=True)

    async def _list(self):
        labels = {path.stem: json.loads(path.read_text()) for path in records()}
        return [
            ar.SandboxInfo(type="plain", id=name, name=name, created=0, labels=labels[name])
            for name in labels
        ]

    async def _remove(self, sandbox):
        self._record(sandbox.name).unlink(missing_ok=True)
        await super()._remove(sandbox)


class StopLeavesTheMachine(CleansUpOnlyInStop):
    async def _destroy(self):
        await Sound._destroy(self)
        if not self.config.labels:  # The check's shared sandbox is not the one under test.
            self._record(self.name).unlink()


class JobsOutliveTheHarness(PlainRuntime):
    """It lists nothing, and runs its jobs where no guest can end them."""

    async def _start_job(self, request):
        self._job = subprocess.Popen(request.argv, start_new_session=True)
        return await super()._start_job(replace(request, argv=("true",)))


class Elsewhere(PlainRuntime):
    """It lists nothing, and its commands cannot see the harness's files."""

    async def _run(self, request):
        argv = tuple(word.replace("/pipe", "/absent") for word in request.argv)
        return await super()._run(replace(request, argv=argv))

    async def _start_job(self, request):
        raise AssertionError("A sandbox was started that nothing could have cleaned up.")


class CollectedBySomeoneElse(Sound):
    async def _list(self):
        for sandbox in await super()._list():
            if sandbox.owner_state == "dead":
                await self._remove(sandbox)
        return await super()._list()


class StallsInTheChild(Sound):
    async def _start_job(self, request):
        await self.write_bytes(self.config.env["STALLED"], b"")
        await asyncio.Event().wait()


class FailsInTheChild(Sound):
    async def _start_job(self, request):
        raise ar.SandboxError("No jobs today.")


class ExitsInTheChild(Sound):
    async def _start_job(self, request):
        os._exit(1)


class PrintsMuch(Sound):
    async def _start_job(self, request):
        for stream in (sys.stdout, sys.stderr):
            print("noise\n" * 100_000, file=stream, flush=True)
        return await super()._start_job(request)


class WritesItsKeyToAFile(Sound):
    """Kubernetes' client does the same, and removes the file at exit."""

    has_written = False

    async def _list(self):
        if not WritesItsKeyToAFile.has_written and self.config.env["PARENT"] != str(os.getpid()):
            WritesItsKeyToAFile.has_written = True
            os.close(tempfile.mkstemp(prefix="anyruntime-key")[0])
        return await super()._list()

    async def _connect(self, request):
        await self._list()
        return await super()._connect(request)


def dead_owner():
    owner = json.loads(owner_labels("")[OWNER])
    return json.dumps({**owner, "pid": 2**31 - 1})


@pytest.fixture
def outcomes(monkeypatch):
    """Probes with these checks alone, and returns the status and detail of each."""

    async def outcomes(spec, checks=(LS, KILL, GC), **options):
        monkeypatch.setattr(_probe, "CHECKS", checks)
        results = {check.name: check for check in (await probe(spec, **options)).checks}
        return [(results[check.name].status, results[check.name].detail) for check in checks]

    return outcomes


def test_the_checks_are_shipped():
    assert {LS, KILL, GC} <= set(CHECKS)


async def test_a_sound_subclass_in_a_test_module_passes(monkeypatch, outcomes):
    backends.register(monkeypatch, Sound)
    assert await outcomes("plain") == ALL_PASS


@pytest.mark.docker
async def test_docker_passes_and_no_check_is_skipped(outcomes):
    assert await outcomes(DOCKER) == ALL_PASS


@pytest.mark.docker
@pytest.mark.compose
async def test_a_compose_project_passes(outcomes, tmp_path):
    service = f"{{image: '{DEBIAN}', command: sleep 600}}"
    (tmp_path / "compose.yaml").write_text(f"services: {{main: {service}}}")
    options = {"compose": tmp_path, "guest_image": DEBIAN, "pull": "never"}
    assert await outcomes("docker", **options) == ALL_PASS


async def test_a_key_reaches_the_child_but_not_its_command_line(prime, monkeypatch, outcomes):
    key, started = os.environ["PRIME_API_KEY"], []
    monkeypatch.delenv("PRIME_API_KEY")

    class Popen(subprocess.Popen):
        def __init__(self, argv, **options):
            started.append(repr((argv, options.get("env"))))
            super().__init__(argv, **options)

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", Popen)
        assert await outcomes(PRIME, api_key=key) == ALL_PASS
    assert any("testing._harness" in line for line in started)
    assert not any(key in line for line in started)


@pytest.mark.parametrize(
    ("backend", "check", "failure"),
    [
        (DropsLabels, LS, "the listed labels"),
        (DropsTheOwner, LS, "the listed owner"),
        (StopLeavesTheMachine, LS, "a stopped sandbox is still listed"),
        (ListsOnlyItsOwnProcess, KILL, "a running sandbox is not listed"),
        (NamesWhoeverLists, KILL, "the listed owner"),
        (ExitsInTheChild, KILL, "the second harness exited"),
        (FailsInTheChild, KILL, "start raised SandboxError: No jobs today"),
        (NamesADeadOwner, GC, "would take a living owner's sandbox"),
        (DropsTheOwner, GC, "would not take a dead owner's sandbox"),
        (HidesOrphans, GC, "would not take a dead owner's sandbox"),
        (RemovesNothing, GC, "a sandbox that gc removed is still alive"),
        (CannotRemove, GC, "gc cannot remove them"),
        (JobsOutliveTheHarness, KILL, "a command outlived its killed harness"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or getattr(value, "name", ""),
)
async def test_a_leak_is_caught_and_cleaned_up(monkeypatch, scratch_root, backend, check, failure):
    backends.register(monkeypatch, backend)
    monkeypatch.setattr(leak_checks, "_PATIENCE", 0)  # Nothing that these wait for comes late.
    with pytest.raises(CheckFailed, match=failure):
        await check.run("plain")
    await until(lambda: not any(scratch_root in row[-1] for row in leaks.process_table().values()))


async def test_a_sandbox_that_outlives_a_sigkill_is_caught_and_no_other_is_removed(monkeypatch):
    backends.register(monkeypatch, CleansUpOnlyInStop)
    orphan = Path(tempfile.gettempdir(), "anyruntime-not-ours.record")
    orphan.write_text(json.dumps({OWNER: dead_owner()}))
    assert [found.name for found in await ar.gc("plain", dry_run=True)] == [orphan.stem]
    await LS.run("plain")
    await GC.run("plain")

    async def without_patience(*args, expect_unlisted=leak_checks.expect_unlisted):
        monkeypatch.setattr(leak_checks, "_PATIENCE", 0)
        await expect_unlisted(*args)

    monkeypatch.setattr(leak_checks, "expect_unlisted", without_patience)
    with pytest.raises(CheckFailed, match="a sandbox outlived its killed harness"):
        await KILL.run("plain")
    assert records() == [orphan]
    orphan.unlink()


async def test_a_cancelled_check_ends_its_child_and_its_sandbox(monkeypatch, tmp_path):
    backends.register(monkeypatch, StallsInTheChild)
    config = ar.create("plain", env={"STALLED": str(tmp_path / "stalled")}).config
    running = asyncio.create_task(KILL.run(config))
    await until((tmp_path / "stalled").exists)
    assert len(await ar.list_sandboxes(config)) == 2
    while running.cancel():
        await asyncio.sleep(0.001)
    assert running.cancelled()
    assert await ar.list_sandboxes(config) == []


async def test_a_cancelled_check_of_gc_ends_the_owner_and_the_sandbox(monkeypatch):
    listing = asyncio.Event()

    class StallsOnce(CleansUpOnlyInStop):
        async def _list(self):
            if not listing.is_set():
                listing.set()
                await asyncio.Event().wait()
            return await super()._list()

        async def _destroy(self):
            if owner_of(self._record(self.name)) == os.getpid():
                self._record(self.name).unlink()
            await Sound._destroy(self)

    def owner_of(record):
        return json.loads(json.loads(record.read_text())[OWNER])["pid"]

    backends.register(monkeypatch, StallsOnce)
    running = asyncio.create_task(GC.run("plain"))
    await listing.wait()
    [owner] = {owner_of(record) for record in records()} - {os.getpid()}
    while running.cancel():
        await asyncio.sleep(0.001)
    assert running.cancelled()
    assert records() == []
    assert owner not in leaks.process_table()


async def test_the_kill_leaves_no_key_file(monkeypatch, outcomes, scratch_root):
    backends.register(monkeypatch, WritesItsKeyToAFile)
    assert await outcomes("plain", [KILL], env={"PARENT": str(os.getpid())}) == [("passed", None)]
    assert leaks.scratch_folders(scratch_root) == []


async def test_without_a_list_only_the_processes_are_watched(monkeypatch, outcomes):
    backends.register(monkeypatch, PlainRuntime)
    skip = ("skipped", "it does not list its sandboxes, so what they leave behind cannot be seen")
    assert await outcomes("plain") == [skip, ("passed", None), skip]
    skipped = {c.values[0] for c in cells(["plain"]) if any(m.name == "skip" for m in c.marks)}
    assert skipped & {LS, KILL, GC} == {LS, GC}
    backends.register(monkeypatch, Elsewhere)
    assert await outcomes("plain") == [skip] * 3


async def test_another_gc_at_the_same_time_is_no_failure(monkeypatch, caplog):
    backends.register(monkeypatch, CollectedBySomeoneElse)
    await GC.run("plain")
    assert "was skipped: something else removed the dead owner's sandbox first" in caplog.text


async def test_a_backend_that_cannot_be_given_another_owner_skips_gc(monkeypatch, outcomes):
    backends.register(monkeypatch, NamesWhoeverLists)
    reason = "its labels do not come from owner_labels(self.name) during the start"
    assert await outcomes("plain", [GC]) == [("skipped", reason)]


async def test_gc_s_check_gives_no_other_sandbox_a_false_owner(monkeypatch, outcomes):
    others = []

    class LabelsAnother(Sound):
        async def _connect(self, request):
            others.append(json.loads(owner_labels("another")[OWNER])["pid"])
            return await super()._connect(request)

    backends.register(monkeypatch, LabelsAnother)
    assert await outcomes("plain", [GC]) == [("passed", None)]
    assert set(others) == {os.getpid()}


async def test_what_the_child_prints_is_no_reply(monkeypatch, outcomes):
    backends.register(monkeypatch, PrintsMuch)
    assert await outcomes("plain", [KILL]) == [("passed", None)]


async def test_a_class_in_a_function_is_skipped_with_the_fix(monkeypatch, outcomes):
    class Local(Sound):
        pass

    backends.register(monkeypatch, Local)
    assert await outcomes("plain") == [("passed", None), ("skipped", CANNOT_LOAD), ("passed", None)]


BACKEND = """
import asyncio
import anyruntime as ar

class Config(ar.SubprocessConfig):
    type: str = "mine"

class Mine(ar.SubprocessRuntime):
    config_class = Config
"""
PROBE = """
from anyruntime.testing import _probe
_probe.CHECKS = [check for check in _probe.CHECKS if "killed_harness" in check.name]
ar.register_backend("mine", Mine)
with open("runs", "a") as file:
    file.write("x")
report = asyncio.run(ar.testing.probe("mine"))
print(report.checks[1].status, report.checks[1].detail)
"""


def python(folder, *args):
    return subprocess.check_output([sys.executable, "-W", "error", *args], cwd=folder, text=True)


def test_a_script_s_backend_is_skipped_with_the_fix_and_the_script_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(BACKEND + PROBE)
    assert python(tmp_path, "script.py") == f"skipped {CANNOT_LOAD}\n"
    assert (tmp_path / "runs").read_text() == "x"


def test_a_script_s_backend_gets_the_check_of_gc(tmp_path):
    assert python(tmp_path, "-c", BACKEND + PROBE.replace("killed_harness", "gc_takes")) == (
        "passed None\n"
    )


def test_a_module_that_probes_when_it_is_imported_starts_no_chain_of_children(tmp_path):
    (tmp_path / "mine.py").write_text(BACKEND + PROBE)
    assert python(tmp_path, "-c", "import mine") == "passed None\n"
    assert (tmp_path / "runs").read_text() == "xx"


def test_a_module_that_the_child_cannot_import_is_skipped_with_the_cause(tmp_path):
    (tmp_path / "mine.py").write_text(f"import os; os.remove(__file__)\n{BACKEND}{PROBE}")
    cause = "ModuleNotFoundError: No module named 'mine'"
    assert python(tmp_path, "-c", "import mine") == f"skipped {CANNOT_LOAD} ({cause})\n"
