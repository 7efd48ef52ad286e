"""On a backend with no guest, each newer call works through the released hooks or is refused."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime.testing import _checks

from ..support.backends import register
from ..support.guestless import GuestlessRuntime
from ..support.specs import BARE_DOCKER

REFUSED = {
    "a_late_command_gets_its_last_words": "timeout_grace",
    "usage_follows_what_runs": "usage()",
    "copies_leave_out_what_is_excluded": "`exclude`",
    "a_restarted_session_keeps_its_folder_and_variables": "session(restart=True)",
}
NEWER = [
    check
    for check in ar.testing.CHECKS
    if check._body.__module__ in (_checks.output.__name__, _checks.entries.__name__)
    or check.name in REFUSED
]


class WithFiles(GuestlessRuntime):
    async def _read(self, request):
        data = Path(request.path).read_bytes()
        if request.max_bytes is not None and len(data) > request.max_bytes:
            raise ar.FileTooLarge(request.path)
        return data

    async def _write(self, request):
        os.makedirs(os.path.dirname(request.path), exist_ok=True)
        Path(request.path).write_bytes(request.data)
        os.chmod(request.path, request.mode or 0o644)

    async def _run(self, request):
        """It knows only the fields that a request had when it was written."""
        known = ("argv", "cwd", "env", "user", "script", "input", "timeout", "max_output")
        result = await super()._run(
            type(request)(**{name: getattr(request, name) for name in known})
        )
        return ar.Result(
            result.exit_code, result.stdout_bytes, result.stderr_bytes, result.truncated
        )


@pytest.mark.parametrize("check", NEWER, ids=lambda check: check.name)
async def test_it_works_or_is_refused_by_name(check, monkeypatch):
    register(monkeypatch, WithFiles)
    async with ar.create("plain") as rt:
        reason = await check._run_in(rt)
    assert (reason and reason.partition(" needs a guest")[0]) == REFUSED.get(check.name)


@pytest.mark.docker
async def test_the_file_calls_work_with_busybox_too(monkeypatch):
    monkeypatch.setattr(ar.DockerRuntime, "_file_operations", ar.Runtime._file_operations)
    async with ar.create(BARE_DOCKER) as rt:
        for check in NEWER:
            if check._body.__module__ == _checks.entries.__name__ and check.name not in REFUSED:
                assert await check._run_in(rt) is None


async def test_merged_output_needs_no_spawn(monkeypatch):
    class RunOnly(WithFiles):
        async def _run(self, request):
            done = subprocess.run(request.argv, capture_output=True)
            return ar.Result(done.returncode, done.stdout, done.stderr)

        async def _spawn(self, request):
            raise ar.Unsupported("It has no live processes.")

    register(monkeypatch, RunOnly)
    async with ar.create("plain") as rt:
        assert (await rt.shell("echo a >&2; echo b", merge_stderr=True)).stdout == "a\nb\n"


async def test_entries_that_come_and_go_do_not_fail_a_listing(monkeypatch):
    register(monkeypatch, WithFiles)
    async with ar.create("plain") as rt:
        await rt.write_text("stays", "")
        async with await rt.spawn(["bash", "-c", "while :; do touch {1..50}; rm {1..50}; done"]):
            for _ in range(30):
                assert "stays" in [entry.name for entry in await rt.list_dir()]


async def test_an_image_without_the_programs_is_named(tmp_path, monkeypatch):
    (tmp_path / "sh").symlink_to(shutil.which("sh"))

    class Bare(WithFiles):
        async def _spawn(self, request):
            request.env["PATH"] = str(tmp_path)
            return await super()._spawn(request)

    register(monkeypatch, Bare)
    async with ar.create("plain") as rt:
        with pytest.raises(ar.Unsupported, match=r"stat\(\) runs the image's programs"):
            await rt.exists("f")
