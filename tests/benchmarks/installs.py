"""From a fresh sandbox to the first result of an MCP tool."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from mcp import Client

import anyruntime as ar

from ..support.packages import WHEELS, offline_uv
from .measuring import IMAGE, Row, medians

SERVER = "mcp-server-time"
OUTER_PIP = "python3 -m pip --python /opt/venv/bin/python install"
LOCAL = "-q --no-index --find-links /wheels"
BARE_VENV = "python3 -m venv --without-pip /opt/venv"
BASELINES = {
    # Debian's Python has no ensurepip, so the step of `venv` that installs pip is spelled out.
    "A venv, then its pip": (
        f"{BARE_VENV} && {OUTER_PIP} {LOCAL} pip && /opt/venv/bin/pip install {LOCAL} {SERVER}",
        1 / 3,
    ),
    "A venv with no pip of its own": (f"{BARE_VENV} && {OUTER_PIP} {LOCAL} {SERVER}", None),
}


async def first_tool_result(engine, rounds):
    def sampler(prepare):
        async def sample():
            began = time.perf_counter()
            options = {"pull": "never", "network": "none", "mounts": f"{WHEELS}:/wheels"}
            async with (
                ar.create("docker", image=IMAGE, **options) as rt,
                Client(ar.mcp.stdio(rt, await prepare(rt), [SERVER])) as client,
            ):
                result = await client.call_tool("get_current_time", {"timezone": "UTC"})
                assert not result.is_error
                return time.perf_counter() - began

        return sample

    async def from_our_cache(rt):
        return SERVER

    async def with_pip(script, rt):
        await rt.shell(script, check=True)
        paths = {"python": "/opt/venv/bin/python", "bin_dir": "/opt/venv/bin"}
        return ar.mcp.Installed(
            **paths, cached=False, uploaded=False, _programs=frozenset([SERVER])
        )

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, offline_uv(Path(folder))),
    ):
        theirs = (sampler(partial(with_pip, script)) for script, _ in BASELINES.values())
        ours, *times = await medians(rounds, sampler(from_our_cache), *theirs)
    return [
        Row("First MCP tool result", name, ours, seconds, target)
        for (name, (_, target)), seconds in zip(BASELINES.items(), times, strict=True)
    ]
