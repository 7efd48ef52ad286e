"""A sandbox's folder, as a process that does not own it sees it."""

import json
import os
import subprocess
from contextlib import nullcontext

import pytest

import anyruntime as ar
from anyruntime._linux.id_mapping import IdMapping
from anyruntime._store.store import Store
from anyruntime.backends.bubblewrap import _folder
from anyruntime.backends.bubblewrap._folder import SandboxFolder

pytestmark = pytest.mark.bubblewrap

NO_SUCH_PID = 2**22 + 1


async def test_one_that_runs_in_another_pid_namespace_is_not_taken_for_dead(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRUNTIME_STORE_DIR", str(tmp_path))
    folder = SandboxFolder(Store(IdMapping.current()), "anyruntime-elsewhere", timeout=0)
    folder.own()
    folder.make({}, {})
    (folder.path / "launcher").write_text(json.dumps([NO_SUCH_PID, 1]))
    with os.fdopen(folder.open_status(), "w") as status:
        print(json.dumps({"child-pid": NO_SUCH_PID, "pid-namespace": 2}), file=status, flush=True)
        with pytest.raises(ar.RemovalFailed, match="another PID namespace"):
            await folder.delete()
        assert folder.upper.exists()
    await folder.remove()
    assert not folder.path.exists()


@pytest.mark.parametrize("is_reaped", [True, False])
async def test_a_namespace_that_cannot_be_read_is_a_fault_only_if_its_process_lives(
    monkeypatch, is_reaped
):
    def refuse(_):
        if is_reaped:
            process.communicate()
        raise PermissionError

    monkeypatch.setattr(_folder, "_pid_namespace", refuse)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        with nullcontext() if is_reaped else pytest.raises(PermissionError):
            await _folder._kill_namespace(process.pid, 1)
        assert process.poll() == (0 if is_reaped else None)
