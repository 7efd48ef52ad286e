"""A guest that a command has taken over ends its own sandbox, and harms nothing else."""

import asyncio
import os
import random
import socket
import struct

import pytest

import anyruntime as ar
from anyruntime._channel.boot import _boot_input
from anyruntime._guest import framing as f
from anyruntime.backends import ChannelRuntime, Connection, StreamLink

SETUP, CALL = 1, 2


class ScriptedGuest(ChannelRuntime):
    """Starts well, then answers the first call with `reply`, and keeps answering pings."""

    config_class = ar.RuntimeConfig

    def __init__(self, reply, **options):
        super().__init__(ar.RuntimeConfig(type="scripted", **options))
        self.reply, self.destroyed = reply, False

    async def _connect(self, request):
        ours, theirs = socket.socketpair()
        self.guest = asyncio.create_task(
            self.play(*await asyncio.open_unix_connection(sock=theirs))
        )
        link = StreamLink(*await asyncio.open_unix_connection(sock=ours))
        return Connection(link=link, workdir="/")

    async def play(self, reader, writer):
        try:
            await reader.readexactly(len(_boot_input()))
            writer.write(f.frame(0, f.HELLO))
            decoder = f.Decoder(f.MAX_HARNESS_FRAME)
            while data := await reader.read(65536):
                for stream, kind, _, payload in decoder.feed(data):
                    if (stream, kind) == (CALL, f.OPEN):
                        writer.write(self.reply)
                    elif kind == f.OPEN and (stream == SETUP or b'"ping"' in bytes(payload)):
                        writer.write(f.message_frame(stream, f.RESULT, {}))
        except OSError:
            pass
        finally:
            writer.transport.abort()

    async def _destroy(self):
        await self.guest
        await asyncio.sleep(0)
        self.destroyed = True


def result(**message):
    return f.message_frame(CALL, f.RESULT, message)


def data(payload):
    return f.frame(CALL, f.DATA, f.STDOUT, payload)


VIOLATIONS = {
    "garbage": random.Random(0).randbytes(1000),
    "oversized_frame": struct.pack(">QBBI", CALL, f.DATA, f.STDOUT, 2**32 - 1),
    "oversized_message": result(exit_code=0, padding="x" * 100_000),
    "unknown_stream": f.frame(99, f.DATA, f.STDOUT, b"x"),
    "call_to_the_host": f.message_frame(CALL, f.OPEN, {"op": "read", "path": "/etc/passwd"}),
    "not_json": f.frame(CALL, f.RESULT, 0, b"\xff{"),
    "nested_json": f.frame(CALL, f.RESULT, 0, b"[" * 60_000),
    "not_an_object": f.frame(CALL, f.RESULT, 0, b"[0]"),
    "text_exit_code": result(exit_code="0"),
    "huge_exit_code": result(exit_code=10**30),
    "no_exit_code": result(),
    "endless_credit": f.credit_frame(CALL, f.STDIN, 2**32 - 1),
    "short_credit": f.frame(CALL, f.CREDIT, f.STDIN, b"x"),
    "escape_codes": f.message_frame(0, f.GOODBYE, {"reason": [], "detail": "\x1b[2J" * 999}),
}


async def expect_own_end(rt, call):
    async with ar.create() as neighbour, rt:
        with pytest.raises(ar.SandboxGone) as caught:
            await call(rt)
        assert caught.value.reason == "lost"
        assert str(caught.value).isprintable()
        assert len(str(caught.value)) < 500
        assert not await rt.alive()
        assert (await neighbour.shell("echo fine")).stdout == "fine\n"
    assert rt.destroyed


@pytest.mark.parametrize("name", VIOLATIONS)
async def test_a_violation_ends_the_sandbox(name):
    await expect_own_end(ScriptedGuest(VIOLATIONS[name]), lambda rt: rt.run(["true"]))


async def test_output_beyond_its_credit_is_not_buffered():
    async def wait_without_reading(rt):
        await (await rt.spawn(["true"])).wait()

    flood = f.frame(CALL, f.STARTED) + data(bytes(f.CHUNK)) * 40
    await expect_own_end(ScriptedGuest(flood), wait_without_reading)


async def test_a_call_that_was_cancelled_is_not_kept_open():
    async def cancel_and_go_on(rt):
        async with rt._kept_awake():
            assert await rt.alive()
        await rt._channel.open({"op": "ping"}).result()

    await expect_own_end(ScriptedGuest(b""), cancel_and_go_on)


async def test_a_read_past_its_cap_is_not_buffered():
    guest = ScriptedGuest(data(bytes(2000)) + result())
    await expect_own_end(guest, lambda rt: rt.read_bytes("f", max_bytes=1000))


def entry(kind, name, target=""):
    header = {"kind": kind, "name": name, "mode": 0o777, "mtime": 0, "target": target}
    return f.message_frame(0, f.OPEN, header)


END = f.frame(0, f.END)
CONTENT = f.frame(0, f.DATA, 0, b"planted") + END


@pytest.mark.parametrize("name", ["..", "../planted", "{tmp}/planted", "link/planted", "", "a\0b"])
@pytest.mark.parametrize("kind", ["file", "folder", "link"])
async def test_a_tree_cannot_name_a_path_outside(tmp_path, kind, name):
    inside = {"file": CONTENT, "folder": entry("file", "planted") + CONTENT + END, "link": b""}
    tree = entry("folder", "top") + entry("link", "link", "..")
    tree += entry(kind, name.format(tmp=tmp_path), "x") + inside[kind] + END
    guest = ScriptedGuest(data(tree) + result())
    await expect_own_end(guest, lambda rt: rt.download("t", tmp_path / "target"))
    assert os.listdir(tmp_path) == ["target"]


async def test_a_tree_cannot_write_through_its_own_link(tmp_path):
    tree = entry("folder", "../top") + entry("link", "d", "..") + entry("link", "f", "../planted")
    tree += entry("folder", "d") + entry("file", "planted") + CONTENT + END
    tree += entry("file", "f") + CONTENT + END
    async with ScriptedGuest(data(tree) + result()) as rt:
        await rt.download("t", tmp_path / "target")
    assert os.listdir(tmp_path) == ["target"]
    assert (tmp_path / "target/d/planted").read_text() == "planted"


@pytest.mark.parametrize("port", [0, 2**16, "80/x", None])
async def test_an_impossible_port_is_not_passed_on(port):
    guest = ScriptedGuest(result(port=port))
    guest.capabilities = frozenset({ar.Capability.HOST_ACCESS})
    await expect_own_end(guest, lambda rt: rt.reach_host(1))


async def test_a_guest_cannot_outwait_a_timeout():
    async with ScriptedGuest(b"", response_timeout=0.5) as rt:
        with pytest.raises(ar.SandboxUnreachable, match="did not end a command"):
            await rt.run(["true"], timeout=0.1)


async def test_a_guest_cannot_outlive_its_lifetime():
    async with ScriptedGuest(b"", lifetime=0.1) as rt:
        with pytest.raises(ar.SandboxGone) as caught:
            await rt.run(["true"])
    assert caught.value.reason == "lifetime"


async def test_mutated_replies_give_a_result_or_a_typed_error():
    rng = random.Random(1)
    valid = data(b"output") + f.credit_frame(CALL, 0, 5) + result(exit_code=0, timed_out=False)
    refusal = f.message_frame(CALL, f.ERROR, {"code": "os", "errno": "ENOENT", "path": "/x"})
    outcomes = set()
    for _ in range(200):
        reply = bytearray(rng.choice([valid, refusal]))
        reply[rng.randrange(len(reply))] = rng.randrange(256)
        async with ScriptedGuest(bytes(reply), response_timeout=0.05) as rt:
            try:
                outcomes.add(type(await rt.run(["true"], timeout=0.01)))
            except (ar.SandboxError, OSError) as error:
                outcomes.add(type(error))
    assert {ar.Result, ar.SandboxGone} <= outcomes
