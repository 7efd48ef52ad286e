import json
import os
from pathlib import Path

import pytest

import anyruntime as ar


@pytest.mark.lengthy
async def test_ls_and_gc(runtime, no_engine, harness, scratch_root, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRUNTIME_STORE_DIR", str(tmp_path))  # Other workers use the usual one.
    program = harness("rt = ar.sync.create().start(); print(rt.name); input()")
    orphan = await program.line()
    await program.kill(helpers_too=True)
    async with ar.create(labels={"team": "a"}) as rt:
        done = runtime("ls")
        assert b"Skipped docker" in done.stderr
        rows = [line.split() for line in done.stdout.decode().splitlines()[1:]]
        assert [(row[1], row[4]) for row in rows] == [(orphan, "dead"), (rt.name, "alive")]
        assert b"Would remove 1" in runtime("gc", "--dry-run").stdout
        assert Path(scratch_root, orphan).exists()
        removed = json.loads(runtime("gc", "subprocess", "--json").stdout)["sandboxes"]
        assert [sandbox["name"] for sandbox in removed] == [orphan]
        (left,) = json.loads(runtime("ls", "--json").stdout)["sandboxes"]
    assert (left["owner"], left["labels"]["team"]) == (f"{os.getpid()}@{os.uname().nodename}", "a")


def test_a_named_backend_that_is_unavailable_fails(runtime, no_engine):
    assert b"cannot be used" in runtime("ls", "docker", code=1).stderr
