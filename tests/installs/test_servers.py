"""The official client, against a server of ours and a published one."""

import asyncio
import json
import random
import subprocess
import sys
from contextlib import suppress

import pytest
from mcp import Client, ClientSession, MCPError

import anyruntime as ar
from anyruntime.backends.utils import split_lines

from ..support import packages
from ..support.pieces import pieces
from ..support.specs import (
    BARE_BUBBLEWRAP,
    BARE_DOCKER,
    BUBBLEWRAP,
    DEBIAN,
    DOCKER,
    PRIME,
    on_standin,
)
from ..support.waiting import exists, growing_deadlines, have_ended, until

pytestmark = [pytest.mark.wheels, pytest.mark.usefixtures("toolbox")]

CLOSED = ar.create(DOCKER, network="none").config
SANDBOXES = [
    *ar.testing.matrix(specs=["subprocess", CLOSED, ar.create(BUBBLEWRAP, network="none").config]),
    *on_standin(ar.testing.matrix, specs=[PRIME]),
]
ASK = """
import json, sys, urllib.request
call = {"name": "shell", "arguments": {"script": "cat where"}}
def post(method, params, **headers):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    return urllib.request.urlopen(urllib.request.Request(sys.argv[1], body, headers))
client = {"name": "test", "version": "1"}
hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
session = post("initialize", hello).headers["mcp-session-id"]
print(post("tools/call", call, **{"mcp-session-id": session}).read().decode())
"""


@pytest.fixture
async def rt():
    async with ar.create("subprocess") as rt:
        yield rt


async def call(session, tool, **arguments):
    return (await session.call_tool(tool, arguments)).content[0].text


@pytest.mark.parametrize("spec", SANDBOXES)
async def test_our_server_over_stdio_and_http(spec, toolbox):
    who = 'id; echo "$HOME $PATH"'
    async with ar.create(spec) as sandbox:
        rt = sandbox.bind(user="nobody" if "user_switching" in sandbox.capabilities else None)
        async with (
            ar.mcp.stdio(rt, toolbox, ["toolbox"]) as streams,
            ClientSession(*streams) as session,
        ):
            await session.initialize()
            assert "repeat" in [tool.name for tool in (await session.list_tools()).tools]
            assert await call(session, "repeat", text="é", times=2**20) == "é" * 2**20
            assert await call(session, "repeat", text="small", times=1) == "small"
            assert await call(session, "shell", script=who) == (await rt.shell(who)).stdout
        async with (
            ar.mcp.serve(rt, toolbox, ["toolbox", "{port}"]) as server,
            Client(server.url) as client,
        ):
            assert await call(client, "shell", script=who) == (await rt.shell(who)).stdout
        with pytest.raises(ar.SandboxError, match="has stopped"):
            await server.url_for(rt)


@pytest.mark.parametrize(
    "spec",
    [
        *SANDBOXES,
        pytest.param(BARE_DOCKER, id="bare", marks=[pytest.mark.docker, pytest.mark.slow]),
        pytest.param(BARE_BUBBLEWRAP, id="bare-bubblewrap", marks=pytest.mark.bubblewrap),
    ],
)
async def test_a_published_server(spec):
    argv = ["mcp-server-time", "--local-timezone", "UTC"]
    async with ar.create(spec) as rt, Client(ar.mcp.stdio(rt, "mcp-server-time", argv)) as client:
        assert "convert_time" in [tool.name for tool in (await client.list_tools()).tools]
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
        answer = json.loads(await call(client, "convert_time", time="12:00", **zones))
    assert "T21:00" in answer["target"]["datetime"]


@pytest.mark.docker
@pytest.mark.compose
async def test_every_placement_reaches_every_sandbox(rt, toolbox, tmp_path):
    service = {"image": DEBIAN, "command": "sleep 600"}
    (tmp_path / "compose.yaml").write_text(
        json.dumps({"services": {"main": service, "tools": service}})
    )
    async with (
        ar.create(CLOSED) as agent,
        ar.create(DOCKER, image=None, compose=tmp_path, network=ar.Network(allow=[])) as project,
    ):
        places = {"host": rt, "agent": agent, "service": project.service("tools")}
        for name, place in places.items():
            await place.write_text("where", f"in the {name}")
            async with ar.mcp.serve(place, toolbox, ["toolbox", "{port}"]) as server:
                for caller in (agent, project, rt):
                    url = await server.url_for(caller)
                    assert (
                        f"in the {name}" in (await caller.run(["python3", "-c", ASK, url])).stdout
                    )
                    assert await server.url_for(caller) == url


async def test_a_call_that_is_never_answered_and_a_crash_show_stderr(rt, toolbox):
    async with (
        ar.mcp.stdio(rt, toolbox, ["toolbox"]) as streams,
        ClientSession(*streams) as session,
    ):
        await session.initialize()
        with pytest.raises(MCPError, match="cannot encode"):
            await call(session, "repeat", text="\ud83d", times=1)
        for _ in range(2):
            with pytest.raises(MCPError, match=r"(?s)exited with code 9.*last words"):
                await call(session, "crash")
    silent = ["sh", "-c", "echo thinking >&2; exec sleep 60"]
    for seconds in growing_deadlines(0.5):
        async with (
            ar.mcp.stdio(rt, toolbox, silent, call_timeout=seconds) as streams,
            ClientSession(*streams) as session,
        ):
            with pytest.raises(
                MCPError, match=f"did not answer initialize in {seconds} s"
            ) as caught:
                await session.initialize()
        if "thinking" in str(caught.value):
            break


async def test_a_crash_at_start_is_an_error_with_its_stderr_and_no_secret(rt, toolbox):
    argv, env = ["sh", "-c", "echo bad key $KEY >&2; exit 3", "{port}"], {"KEY": "s3cret-key"}
    reason = r"(?s)exited with code 3.*bad key <env>"
    with pytest.raises(ar.ServerFailed, match=reason):
        async with Client(ar.mcp.stdio(rt, toolbox, argv, env=env)):
            pytest.fail("it cannot have started")
    with pytest.raises(ar.ServerFailed, match=reason):
        await ar.mcp.serve(rt.bind(env=env), toolbox, argv, start_timeout=None).__aenter__()
    with pytest.raises(ar.ServerFailed, match="did not answer HTTP"):
        await ar.mcp.serve(rt, toolbox, ["sleep", "{port}"], start_timeout=1).__aenter__()
    with pytest.raises(ar.ConfigError, match="port"):
        await ar.mcp.serve(rt, toolbox, ["toolbox"]).__aenter__()


async def test_a_lost_sandbox_does_not_pass_for_a_failed_tool(rt, toolbox):
    with pytest.raises(ar.SandboxGone):
        async with Client(ar.mcp.stdio(rt, toolbox, ["toolbox"])) as client:
            hanging = asyncio.create_task(call(client, "hang"))
            await call(client, "repeat", text="", times=0)
            await rt.stop()
            with pytest.raises(MCPError):
                await hanging


async def test_nor_does_one_that_is_lost_under_an_http_server(rt, toolbox):
    with pytest.raises(ar.SandboxGone, match="was lost"):
        async with ar.mcp.serve(
            rt, toolbox, ["python", "-m", "http.server", "{port}", "-b", "127.0.0.1"]
        ):
            with suppress(ar.SandboxGone):
                await rt.shell("kill -9 $PPID; sleep 600")


async def test_a_server_ends_with_its_block_even_when_cancelled(rt, toolbox):
    argv = ["sh", "-c", "trap '' TERM; echo $$ > new; mv new pid; exec sleep 600"]

    async def hold():
        async with ar.mcp.stdio(rt, toolbox, argv):
            await asyncio.Event().wait()

    holding = asyncio.create_task(hold())
    await until(lambda: exists(rt, "pid"), seconds=200)
    pid = (await rt.read_text("pid")).strip()
    assert not await have_ended(rt, pid)
    holding.cancel()
    await asyncio.wait([holding])
    await until(lambda: have_ended(rt, pid))


async def test_lines_are_whole_however_they_are_cut():
    async def stream(chunks):
        for chunk in chunks:
            yield chunk

    rng = random.Random(0)
    for _ in range(200):
        expected = [rng.randbytes(rng.randrange(9)).replace(b"\n", b"") + b"." for _ in range(9)]
        chunks = pieces(rng, b"\n".join(expected) + rng.choice([b"", b"\n"]))
        assert [line async for line in split_lines(stream(chunks), 10)] == expected
    with pytest.raises(OverflowError):
        await anext(split_lines(stream([b"123456"] * 2), 10))


@pytest.mark.docker
def test_the_example_harness_earns_its_reward():
    command = [sys.executable, "-W", "error", packages.ROOT / "examples/harness.py", DEBIAN]
    assert subprocess.check_output(command, text=True) == "reward: 1.0\n"
