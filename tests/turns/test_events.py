"""`on_event`, and which errors are worth a retry."""

import asyncio
import gc
import json
import logging
import pickle
import threading
import weakref
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._core import errors, listeners

from ..support.specs import BUBBLEWRAP, DEBIAN, DOCKER
from ..support.waiting import until


async def test_each_call_is_one_event_and_none_of_it_is_logged(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "anyruntime")
    events = []
    rt = ar.create("subprocess", env={"KEY": "of the harness"}, labels={"task": "7"})
    rt.on_event(events.append)
    async with rt:
        view, argv = rt.bind(cwd="sub"), ["echo", "secret"]
        await view.write_text(Path("f"), "secret")
        await view.run(argv, timeout=timedelta(minutes=1), on_output=lambda *_: None)
        argv.clear()
        await view.read_text("f"), await view.exists("f"), await view.list_dir()
        await view.download("f", tmp_path / "f")
        with pytest.raises(ar.CommandTimeout):
            await rt.shell("sleep 60", timeout=0.01)
        async with await rt.session() as session:
            await session.run("echo secret")
        await (await rt.start_job(["echo", "job"])).wait()
        await until(lambda: events[-1].kind == "job")
        await rt.spawn(["sleep", "60"])
    assert [event.kind for event in events] == [
        *("start", "write_bytes", "run", "read_bytes", "exists", "list_dir", "download"),
        *("shell", "session", "job", "end", "spawn", "stop"),
    ]
    rows = {event.kind: json.loads(json.dumps(event.to_dict())) for event in events}
    assert rows["run"]["arguments"] == {"cwd": "sub", "argv": ["echo", "secret"], "timeout": 60}
    assert rows["run"]["result"]["stdout"] == rows["session"]["result"]["stdout"] == "secret\n"
    assert rows["write_bytes"]["arguments"] == {"cwd": "sub", "path": "f", "data": "secret"}
    assert (rows["list_dir"]["result"][0]["name"], rows["exists"]["result"]) == ("f", True)
    assert (rows["shell"]["error"]["type"], rows["shell"]["result"]["exit_code"]) == (
        "CommandTimeout",
        137,
    )
    assert (rows["end"]["result"], rows["spawn"]["error"]["type"]) == ("stopped", "SandboxGone")
    assert {(e.sandbox, e.backend, e.labels["task"]) for e in events} == {
        (rt.name, "subprocess", "7")
    }
    assert events[0].time < events[2].time and events[7].duration >= 0.01
    assert "secret" not in caplog.text + repr(events) and "of the harness" not in str(rows)
    assert pickle.loads(pickle.dumps(events[2])) == events[2]


@pytest.mark.bubblewrap
async def test_the_other_events_of_a_lifecycle():
    events = []
    async with ar.create(BUBBLEWRAP) as rt:
        rt.on_event(events.append)
        await rt.set_network(ar.Network(allow=["example.com"]))
        await (snapshot := await rt.snapshot()).delete()
    changed, saved = (event.to_dict() for event in events[:2])
    assert changed["arguments"]["policy"]["allow"] == ["example.com"]
    assert (saved["kind"], saved["result"]) == ("snapshot", snapshot.id)


@pytest.mark.docker
@pytest.mark.compose
async def test_a_projects_callback_hears_of_each_service(tmp_path):
    service = {"image": DEBIAN, "command": "sleep 600"}
    (tmp_path / "compose.yaml").write_text(
        json.dumps({"services": {"main": service, "db": service}})
    )
    events = []
    async with ar.create(DOCKER, image=None, compose=tmp_path) as rt:
        rt.on_event(events.append)
        await rt.shell(":")
        await rt.service("db").shell(":")
        assert [event.sandbox for event in events] == [rt.name, rt.service("db").name]


async def test_callbacks_that_raise_or_lag_spoil_nothing(caplog):
    seen, gate = [], asyncio.Event()

    async def lagging(event):
        await gate.wait()
        await asyncio.sleep(0.01)
        seen.append(event.arguments.get("script", event.kind))

    async with ar.create("subprocess") as rt:
        stop_raising = rt.on_event(lambda _: 1 / 0)
        rt.on_event(lagging)
        for script in "true", "false", ":":
            assert (await rt.shell(script)).ok == (script != "false")
        assert (seen, len(caplog.records)) == ([], 1)
        stop_raising()
        stop_raising()
        gate.set()
    assert seen == ["true", "false", ":", "end", "stop"]


async def test_a_callback_that_is_removed_gets_no_more():
    seen, gate = [], asyncio.Event()

    async def lagging(event):
        seen.append(event)
        await gate.wait()

    async with ar.create("subprocess") as rt:
        remove = rt.on_event(lagging)
        for _ in range(3):
            await rt.shell(":", timeout=float("inf"))
        remove()
        gate.set()
    (event,) = seen
    json.dumps(event.to_dict(), allow_nan=False)


async def test_a_stuck_callback_does_not_keep_a_sandbox_from_stopping(monkeypatch, caplog):
    monkeypatch.setattr(listeners, "PATIENCE", 0.05)
    async with ar.create("subprocess") as rt:
        rt.on_event(lambda _: asyncio.Future())
        await rt.shell(":")
    assert "was cancelled" in caplog.text


@pytest.mark.parametrize("kind", ["start", "shell", "end"])
async def test_a_callback_may_stop_the_sandbox(kind, caplog):
    rt, kinds = ar.create("subprocess"), []

    async def stop(event):
        if event.kind == kind:
            await rt.stop()
        kinds.append(event.kind)

    rt.on_event(stop)
    with pytest.raises(ar.SandboxGone):
        async with rt:
            await rt.shell(":")
            await rt.shell("sleep 60" if kind != "end" else ":")
            await rt.stop()
            await rt.shell(":")
    await until(lambda: "stop" in kinds)
    assert not caplog.records


def test_a_blocking_call_returns_once_its_event_is_taken():
    events, threads = [], set()
    with ar.sync.create("subprocess") as rt:
        rt.on_event(
            lambda event: (threads.add(threading.current_thread().name), events.append(event))
        )
        for number in range(20):
            rt.shell(f"exit {number}")
            assert events[-1].result.exit_code == number
    assert (events[-1].kind, threads) == ("stop", {"anyruntime-callback"})


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_a_callbacks_own_calls_make_no_events(is_blocking):
    heard, all_events = [], []

    def blocking():
        with ar.sync.create("subprocess") as rt:
            rt.on_event(all_events.append)
            rt.on_event(lambda e: e.kind == "shell" and heard.append(rt.shell("echo diff").stdout))
            rt.shell(":")

    async def follow(event):
        if event.kind == "shell":
            saving = rt.shell("echo diff", on_output=lambda _, data: rt.write_bytes("diff", data))
            heard.append((await saving).stdout)

    if is_blocking:
        await asyncio.to_thread(blocking)
    else:
        async with ar.create("subprocess") as rt:
            rt.on_event(all_events.append)
            rt.on_event(follow)
            await rt.shell(":")
            await until(lambda: heard)
    assert heard == ["diff\n"]
    assert [event.kind for event in all_events] == ["shell", "end", "stop"]


async def test_a_listener_does_not_keep_a_dropped_runtime():
    events = []
    rt = await ar.create("subprocess").start()
    rt.on_event(events.append)
    await rt.spawn(["sleep", "600"])
    with pytest.warns(ResourceWarning, match="dropped"):
        del rt
        gc.collect()
    await until(lambda: events and events[-1].kind == "stop")


def test_an_error_of_a_blocking_call_does_not_keep_its_runtime():
    rt = ar.sync.create("subprocess").start()
    gc.disable()
    try:
        with suppress(ar.CommandTimeout):
            rt.shell("sleep 60", timeout=0.01)
        rt.stop()
        inner = weakref.ref(rt._inner)
        del rt
        asyncio.run(until(lambda: inner() is None, 10))
    finally:
        gc.enable()


def test_which_errors_are_retryable():
    members = {name: getattr(ar, name) for name in ar.__all__}
    classes = {n: m for n, m in members.items() if isinstance(m, type) and issubclass(m, Exception)}
    retryable = {name for name, error in classes.items() if error.retryable}
    assert retryable == {"BackendUnavailable", "StartFailed", "SandboxUnreachable", "PoolTimeout"}
    assert not errors.ToolMissing("text").retryable
    for reason in ("stopped", "lifetime", "idle", "out_of_memory", "lost"):
        copy = pickle.loads(pickle.dumps(ar.SandboxGone("text", reason)))
        assert copy.retryable == (reason in ("stopped", "idle", "lost"))
