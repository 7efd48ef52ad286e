"""The checks again, with all that Prime leaves unknown reversed, and on the real service."""

import json
import os
import subprocess
import sys

import pytest

import anyruntime as ar
from anyruntime.testing import CHECKS

from ..prime_standin.client import CONTRARY
from ..support.specs import BARE_PRIME


def failures(checks):
    return [(check["name"], check["detail"]) for check in checks if check["status"] == "failed"]


@pytest.mark.compose
@pytest.mark.timeout(600)
def test_the_probe_verifies_every_flag_with_the_unknowns_reversed(prime):
    prime.configure(**CONTRARY)
    command = [sys.executable, "-m", "anyruntime", "probe", "prime", "--json"]
    done = subprocess.run(command, capture_output=True)
    (report,) = json.loads(done.stdout)["runtimes"]
    assert (failures(report["checks"]), done.returncode, done.stderr) == ([], 0, b"")
    verified = {flag for flag, status in report["capabilities"].items() if status == "verified"}
    assert (verified, report["endpoint"]) == (ar.PrimeRuntime.capabilities, prime.url)


async def test_bash_and_busybox_are_enough_for_commands_files_and_users(prime):
    chosen = ("timeout_kills_children", "trees_keep_modes_and_links", "commands_run_as_the_user")
    async with ar.create(BARE_PRIME) as rt:
        for name in chosen:
            await next(check for check in CHECKS if check.name == name)._run_in(rt)


@pytest.mark.prime_live
@pytest.mark.timeout(3600)
@pytest.mark.skipif("config.option.markexpr != 'prime_live'", reason="billed: pass -m prime_live")
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
async def test_on_the_real_service(check):
    if reason := check.skip_reason(ar.PrimeRuntime.capabilities):
        pytest.skip(reason)
    await check.run(ar.PrimeConfig(image=os.environ.get("ANYRUNTIME_TEST_IMAGE")))
