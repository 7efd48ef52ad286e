"""One build for any number of callers, and no harm from one that does not finish."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

import anyruntime as ar
from anyruntime import _cache as cache

from ..support.packages import make_project, make_wheel
from ..support.waiting import cancel_after, growing_deadlines, growing_delays, until

# Each build leaves a line, then waits while `hold` exists.
BACKEND = """
import os, shutil, time
def build_wheel(folder, *_, **__):
    with open("{at}/builds", "a") as builds:
        builds.write(f"{{os.getpid()}}\\n")
    while os.path.exists("{at}/hold"):
        print(flush=True); time.sleep(0.05)
    return os.path.basename(shutil.copy("{wheel}", folder))
"""
INSTALL = """
async def main():
    async with ar.create("subprocess") as rt:
        print((await ar.mcp.install(rt, {source!r})).cached)
asyncio.run(main())
"""


@pytest.fixture
def counted(tmp_path):
    (project := tmp_path / "tool").mkdir()
    wheel = make_wheel(tmp_path, "tool")
    (project / "backend.py").write_text(BACKEND.format(at=tmp_path, wheel=wheel))
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    (tmp_path / "builds").touch()
    return project


def builds(project):
    return (project.parent / "builds").read_text().split()


async def works(rt, installed):
    return (await rt.run(installed.command(["python", "-c", "import tool"]))).ok


def leftovers(installed):
    return [name for name in os.listdir(f"{installed.bin_dir}/../..") if name.startswith(".")]


@pytest.mark.lengthy
async def test_20_sandboxes_and_2_processes_cause_one_build(index, counted, harness):
    (hold := counted.parent / "hold").touch()
    others = [harness(INSTALL.format(source=str(counted))) for _ in range(2)]
    async with AsyncExitStack() as stack:
        sandboxes = [await stack.enter_async_context(ar.create("subprocess")) for _ in range(20)]
        installing = asyncio.gather(*(ar.mcp.install(rt, counted) for rt in sandboxes))
        await until(lambda: builds(counted))
        await asyncio.sleep(1)
        hold.unlink()
        installs = await installing
        assert all(await asyncio.gather(*map(works, sandboxes, installs)))
    hits = [str(installed.cached) for installed in installs] + [await o.line() for o in others]
    assert (len(builds(counted)), hits.count("False")) == (1, 1)
    assert [await other.wait() for other in others] == [0, 0]


async def test_callers_and_views_of_one_sandbox_share_one_install_with_its_extras(
    rt, index, tmp_path
):
    make_wheel(index, "dep")
    more = '[project.optional-dependencies]\nmore = ["dep"]'
    project = make_project(tmp_path / "tool", "import dep", more=more)
    installs = await asyncio.gather(
        ar.mcp.install(rt, f"{project}[more]"),
        ar.mcp.install(rt.bind(cwd="absent", env={"A": "b"}), project, extras=["more"]),
    )
    assert sorted(installed.uploaded for installed in installs) == [False, True]
    assert installs[0].python == installs[1].python
    assert (await rt.run(installs[0].command(["tool"]))).ok


async def test_a_build_cut_short_by_a_killed_process_is_made_again(rt, counted, harness):
    (hold := counted.parent / "hold").touch()
    victim = harness(INSTALL.format(source=str(counted)))
    await until(lambda: builds(counted))
    await victim.kill()
    assert list(cache.root().glob("wheel/*.draft-*")) and cache.entries() == []
    hold.unlink()
    assert await works(rt, await ar.mcp.install(rt, counted))
    assert (len(builds(counted)), list(cache.root().glob("*/*.draft-*"))) == (2, [])


@pytest.mark.parametrize("file", ["environment/*/*.zip", "environment/*/entry.json"])
@pytest.mark.lengthy
async def test_an_entry_that_lost_its_end_is_never_used(rt, counted, file):
    await ar.mcp.install(rt, counted)
    os.truncate(next(cache.root().glob(file)), 40)
    async with ar.create("subprocess") as other:
        installed = await ar.mcp.install(other, counted)
        assert not installed.cached and await works(other, installed)


@pytest.mark.lengthy
async def test_the_deadline_ends_the_build_and_names_the_step(rt, counted):
    (hold := counted.parent / "hold").touch()
    for seconds in growing_deadlines(1):
        with pytest.raises(ar.InstallFailed, match=f"more than {seconds} s") as caught:
            await ar.mcp.install(rt, counted, timeout=seconds)
        if builds(counted):
            break
    assert "building tool" in str(caught.value)
    status = ["ps", "-o", "stat=", "-p", builds(counted)[0]]
    await until(lambda: subprocess.run(status, capture_output=True).stdout[:1] in (b"", b"Z"))
    hold.unlink()
    assert await works(rt, await ar.mcp.install(rt, counted))


@pytest.mark.lengthy
async def test_cancelling_at_any_moment_leaves_the_next_attempt_able(rt, tmp_path):
    for version, delay in enumerate(growing_delays(1.6)):
        wheel = make_wheel(tmp_path, "tool", str(version))
        task = await cancel_after(delay, ar.mcp.install(rt, wheel))
        assert await works(rt, installed := await ar.mcp.install(rt, wheel))
        assert (leftovers(installed), list(cache.root().glob("*/*.draft-*"))) == ([], [])
        if not task.cancelled():
            break
    assert version and task.result().uploaded


async def test_a_failure_in_the_sandbox_is_not_recorded(rt, counted):
    async with ar.create("subprocess") as first:
        await ar.mcp.install(first, counted)
    archive = next(cache.root().glob("environment/*/*.zip"))
    whole = archive.read_bytes()
    archive.write_bytes(whole[:60] + bytes(20) + whole[80:])
    with pytest.raises(ar.InstallFailed, match="could not be unpacked"):
        await ar.mcp.install(rt, counted)
    archive.write_bytes(whole)
    installed = await ar.mcp.install(rt, counted)
    assert installed.uploaded and await works(rt, installed) and leftovers(installed) == []


def cli(*args):
    command = [sys.executable, "-m", "anyruntime", "cache", *args]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def kinds(*args):
    return sorted(entry["kind"] for entry in json.loads(cli(*args, "--json"))["entries"])


@pytest.mark.lengthy
async def test_the_command_shows_and_prunes_and_keeps_pins(rt, index, tmp_path):
    make_wheel(index, "dep")
    await ar.mcp.install(rt, make_project(tmp_path / "tool", dependencies=["dep"]))
    assert json.loads(cli("--json"))["format"] == 1
    assert "tool for Python 3." in cli()
    os.utime(next(cache.root().glob("wheel/*/")), (0, 0))
    assert kinds("prune", "--dry-run") == kinds("prune") == ["wheel"]
    assert kinds("prune", "--older-than", "0") == ["environment"]
    assert kinds("prune", "--all") == ["pins"]
    assert cache.entries() == []
