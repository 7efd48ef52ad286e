"""The probe believes no flag, and the checks can fail."""

import asyncio
from dataclasses import replace

import pytest

import anyruntime as ar
from anyruntime.testing import CHECKS, CheckFailed, _check, _probe, probe
from anyruntime.testing._checks import killing

from ..support import backends
from ..support.backends import PlainRuntime, SpawnOnlyRuntime


class Boastful(PlainRuntime):
    """Declares everything, and ignores what it is asked for."""

    capabilities = frozenset(ar.Capability)
    _can_reconnect = True

    def _user(self, user):
        return None

    async def _expose(self, request):
        """Nothing is relayed, so it cannot be closed either."""
        return ar.Endpoint("127.0.0.1", request.port, lambda: asyncio.sleep(0))

    _reach_host = _expose

    async def _spawn(self, request):
        return await super()._spawn(replace(request, pty=False))


class Secretive(PlainRuntime):
    """Accepts a feature that it does not declare."""

    async def expose(self, port):
        return None

    async def set_lifetime(self, duration):
        return None


class KillsOnlyTheLeader(SpawnOnlyRuntime):
    async def _spawn(self, request):
        argv = ("sh", "-c", 'echo $$ > .leader; exec "$@"', "sh", *request.argv)
        process = await super()._spawn(replace(request, argv=argv))

        async def kill():
            script = ("sh", "-c", "kill -9 $(cat .leader)")
            await PlainRuntime._run(self, replace(request, argv=script, timeout=None))
            await process.wait()

        process.kill = kill
        return process


class FaultsAsExitCodes(PlainRuntime):
    async def _run(self, request):
        try:
            return await super()._run(request)
        except ar.SandboxGone:
            return ar.Result(137)


@pytest.mark.lengthy
async def test_every_false_flag_is_caught(monkeypatch):
    backends.register(monkeypatch, Boastful)
    report = await probe("plain")
    assert report.capabilities == dict.fromkeys(ar.Capability, "failed")
    assert not report.ok
    failures = {check.name: check.detail for check in report.checks if check.status == "failed"}
    assert failures["sandboxes_have_their_own_file_system"] == "the host's files are visible"
    assert failures["limits_reach_the_kernel"] == "the memory limit is not in force"
    assert "commands_run_as_the_user" in failures
    assert "a_detached_sandbox_passes_to_the_next_owner" in failures
    skipped = {check.name: check.detail for check in report.checks if check.status == "skipped"}
    assert "does not promise" in skipped["sandboxes_cannot_reach_one_another"]


@pytest.mark.parametrize(
    ("backend", "name", "failure"),
    [
        (Secretive, "exposing_is_refused", "did not raise Unsupported"),
        (Secretive, "reconnecting_is_refused", "did not raise Unsupported"),
        (KillsOnlyTheLeader, "timeout_kills_children", "the survivors"),
        (FaultsAsExitCodes, "lifetime_ends_a_busy_sandbox", "did not raise SandboxGone"),
    ],
)
async def test_a_broken_contract_is_caught(monkeypatch, backend, name, failure):
    backends.register(monkeypatch, backend)
    with pytest.raises(CheckFailed, match=failure):
        await next(check for check in CHECKS if check.name == name).run("plain")


class KeepsDeadlinesNaively(SpawnOnlyRuntime):
    """It is slow to start the check's command, as a remote service may be."""

    async def _run(self, request):
        await asyncio.sleep(2.5 if request.timeout == 8 else 0)
        running = asyncio.create_task(super()._run(replace(request, timeout=None)))
        is_late = not (await asyncio.wait([running], timeout=request.timeout))[0]
        result = await running
        if is_late:
            raise ar.CommandTimeout("It is late.", result)
        return result


@pytest.mark.lengthy
async def test_a_deadline_that_a_blocked_loop_falsifies_is_caught(monkeypatch):
    backends.register(monkeypatch, KeepsDeadlinesNaively)
    monkeypatch.setattr(killing, "_TIMEOUTS", (8,))
    with pytest.raises(CheckFailed, match="ended in time was reported as timed out"):
        await killing.a_blocked_harness_makes_no_command_late.run("plain")


async def test_the_probe_runs_a_check_that_blocks_the_loop_alone(monkeypatch):
    seen = []

    @_check.check(blocks_loop=True)
    async def blocking(s):
        seen.append("blocking")

    @_check.check()
    async def other(s):
        await asyncio.sleep(0.2)
        seen.append("other")

    monkeypatch.setattr(_probe, "CHECKS", (blocking, other))
    await probe("subprocess")
    assert seen == ["other", "blocking"]
