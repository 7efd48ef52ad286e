"""`anyruntime.sync.mcp` and `anyruntime.sync.scripts`."""

import asyncio
import inspect
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from mcp import Client, MCPError, types
from mcp.shared.message import SessionMessage

import anyruntime as ar

from ..support import packages

PID = {"script": "echo $PPID"}


@pytest.fixture
def rt():
    with ar.sync.create("subprocess") as rt:
        yield rt


def is_running(rt, pid):
    return rt.shell(f"kill -0 {pid}").ok


@pytest.mark.parametrize("module", ["mcp", "scripts"])
def test_it_has_every_name_with_the_same_arguments(module):
    original, twin = getattr(ar, module), getattr(ar.sync, module)
    assert set(original.__all__) <= set(twin.__all__)
    for name in original.__all__:
        member, blocking = getattr(original, name), getattr(twin, name)
        assert pickle.loads(pickle.dumps(blocking)) is blocking
        if inspect.isfunction(member):
            assert not inspect.iscoroutinefunction(blocking)
            assert inspect.signature(blocking) == inspect.signature(member)


def test_they_load_on_first_use_and_need_no_mcp_package():
    program = """if True:
        import sys, anyruntime.sync as sync
        assert "anyruntime._install" not in sys.modules
        sync.mcp.install, sync.scripts.run_script
        assert "anyruntime._install" in sys.modules and "mcp" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_wrong_kind_of_argument_is_named():
    with pytest.raises(ar.ConfigError, match="blocking runtime"):
        ar.sync.scripts.run_script(ar.create(), "pass")
    with pytest.raises(ar.ConfigError, match="two streams"):
        ar.sync.mcp.ClientSession(None, None)


def test_a_script_with_a_dependency(rt, index):
    packages.make_wheel(index, "dep", "7")
    script = '# /// script\n# dependencies = ["dep"]\n# ///\nimport dep, sys\n'
    script += "print(dep.VERSION, *sys.argv[1:])"
    assert ar.sync.scripts.run_script(rt, script, ["a"], check=True).stdout == "7 a\n"
    assert rt.run(ar.sync.scripts.prepare_script(rt=rt, text=script)).stdout == "7\n"


def test_a_script_takes_the_options_of_run(rt, index):
    options = inspect.signature(ar.scripts.run_script).parameters
    assert set(inspect.signature(rt.run).parameters) - set(options) == {"argv"}
    heard, script = [], "import os; os.write(2, b'a'); os.write(1, b'b')"

    def hear(stream, data):
        rt.run(["true"])  # On the library's own thread, a blocking call would fail.
        heard.append(data)

    result = ar.sync.scripts.run_script(rt, script, merge_stderr=True, on_output=hear)
    assert result.stdout_bytes == b"".join(heard) == b"ab"
    with pytest.raises(ar.ConfigError, match="timeout_grace"):
        ar.sync.scripts.run_script(rt, script, timeout=60, timeout_grace="soon")


def test_a_source_may_be_under_the_harness_users_home(rt, index, tmp_path, monkeypatch):
    packages.make_project(tmp_path / "tool")
    packages.make_project(tmp_path / "named").rename(tmp_path / "odd[1]")
    wheel = packages.make_wheel(tmp_path, "dep", metadata="Provides-Extra: more\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    for source, argv, printed in [
        ("~/tool", ["tool"], "one\n"),
        (Path("~/odd[1]"), ["named"], "one\n"),
        (f"~/{wheel.name}[more]", ["python", "-c", "import dep; print(dep.VERSION)"], "1\n"),
    ]:
        assert rt.run(ar.sync.mcp.install(rt, source).command(argv)).stdout == printed


@pytest.mark.wheels
def test_a_session_over_stdio(rt, toolbox):
    with (
        ar.sync.mcp.stdio(rt, toolbox, ["toolbox"]) as (read, write),
        ar.sync.mcp.ClientSession(read, write) as session,
    ):
        session.initialize()
        assert "repeat" in [tool.name for tool in session.list_tools().tools]
        pid = session.call_tool("shell", PID).content[0].text
        assert is_running(rt, pid)
    assert not is_running(rt, pid)


@pytest.mark.wheels
def test_a_crash_leaves_the_block_as_server_failed(rt, toolbox):
    with (
        pytest.raises(ar.ServerFailed, match="last words") as caught,
        ar.sync.mcp.stdio(rt, toolbox, ["toolbox"]) as streams,
        ar.sync.mcp.ClientSession(*streams) as session,
    ):
        session.initialize()
        session.call_tool("crash", {})
    assert isinstance(caught.value.__cause__, MCPError)


@pytest.mark.wheels
def test_a_server_over_http(rt, toolbox):
    async def ask(url):
        async with Client(url) as client:
            return (await client.call_tool("shell", PID)).content[0].text

    installed = ar.sync.mcp.install(rt, toolbox)
    with ar.sync.mcp.serve(rt, installed, ["toolbox", "{port}"]) as server:
        assert is_running(rt, pid := asyncio.run(ask(server.url)))
        assert server.url_for(rt) == f"http://127.0.0.1:{server.port}/mcp"
    assert not is_running(rt, pid)
    with pytest.raises(ar.SandboxError, match="has stopped"):
        server.url_for(rt)


ANSWERS_WITH_ITS_PID = """
import json, os
while True:
    answer = {"jsonrpc": "2.0", "id": json.loads(input())["id"], "result": {"pid": os.getpid()}}
    print(json.dumps(answer), flush=True)
"""


@pytest.mark.parametrize("error", [ValueError(), StopIteration(), KeyboardInterrupt()], ids=repr)
def test_an_error_or_an_interrupt_ends_the_server_and_passes_through(rt, index, error):
    wheel, argv = packages.make_wheel(index, "dep"), ["python", "-c", ANSWERS_WITH_ITS_PID]
    with pytest.raises(type(error)) as caught, ar.sync.mcp.stdio(rt, wheel, argv) as (read, write):
        for number in (1, 2):
            request = types.JSONRPCRequest(jsonrpc="2.0", id=number, method="ping")
            write.send(SessionMessage(request))
        assert is_running(rt, pid := read.receive().message.result["pid"])
        assert next(iter(read)).message.id == 2
        raise error
    assert caught.value is error
    assert not is_running(rt, pid)


def test_reading_from_a_server_that_has_exited_raises(rt, index):
    wheel, argv = packages.make_wheel(index, "dep"), ["python", "-c", "exit('no luck')"]
    with (
        pytest.raises(ar.ServerFailed, match="no luck"),
        ar.sync.mcp.stdio(rt, wheel, argv) as (read, _),
    ):
        list(read)


def test_a_method_that_the_package_has_wrapped_blocks_too(rt, index):
    wheel, argv = packages.make_wheel(index, "dep"), ["python", "-c", ANSWERS_WITH_ITS_PID]
    with (
        warnings.catch_warnings(action="ignore"),  # The wrapper says that it is deprecated.
        ar.sync.mcp.stdio(rt, wheel, argv) as streams,
        ar.sync.mcp.ClientSession(*streams) as session,
    ):
        assert not inspect.isawaitable(session.set_logging_level("info"))


def test_a_server_that_cannot_start_raises_on_entry(rt, index):
    argv = ["python", "-c", "exit('no luck')", "{port}"]
    with (
        pytest.raises(ar.ServerFailed, match="no luck"),
        ar.sync.mcp.serve(rt, packages.make_wheel(index, "dep"), argv),
    ):
        pytest.fail("the block ran")
