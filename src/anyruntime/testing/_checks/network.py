"""Ports, the egress policy and Compose. Every server here is the check's own."""

from __future__ import annotations

import asyncio
import json
import os
import random
import re
import resource
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from ..._core.capabilities import Capability
from ..._core.config import Compose, Network
from ..._core.errors import CommandTimeout, MachineLacks, SandboxGone
from ..._core.runtime import Runtime
from ..._kit.resources import OwnedResource
from .._check import (
    CheckFailed,
    MissingProgram,
    Subject,
    check,
    eventually,
    exists,
    expect,
    raises,
    same,
)

_LOOPBACK = "127.0.0.1"
# Each is given a host and a port, or a URL.
_PYTHON = {
    "serve": "import socket, sys\n"
    "s = socket.socket(); s.bind((sys.argv[1], int(sys.argv[2]))); s.listen()\n"
    "while True: c = s.accept()[0]; c.sendall(c.makefile('rb').read()); c.close()",
    "ask": "import socket, sys\n"
    "c = socket.create_connection((sys.argv[1], int(sys.argv[2])), 20)\n"
    "c.sendall(sys.stdin.buffer.read()); c.shutdown(1)\n"
    "sys.stdout.buffer.write(c.makefile('rb').read())",
    # It sends its argument on more connections than a proxy serves at once, and keeps them open.
    "flood": "import socket, sys\n"
    "held = [socket.create_connection((sys.argv[1], int(sys.argv[2]))) for _ in range(260)]\n"
    "for c in held: c.sendall(sys.argv[3].encode())\n"
    "print(flush=True); sys.stdin.read()",
    # Any answer will do, and a bare image has no certificates to check.
    "fetch": "import http.client as h, ssl, sys, urllib.parse as u\n"
    "url = u.urlsplit(sys.argv[1]); tls = {'context': ssl._create_unverified_context()}\n"
    "c = h.HTTPSConnection(url.netloc, timeout=10, **tls) if url.scheme == 'https' "
    "else h.HTTPConnection(url.netloc, timeout=10)\n"
    "try: c.request('HEAD', '/'); c.getresponse(); print('answered')\n"
    "except (OSError, h.HTTPException): pass",
}
_BUSYBOX = {"serve": 'exec busybox nc -ll -p "$1" -e cat', "ask": 'exec busybox nc "$0" "$1"'}


async def _program(rt: Runtime, job: str, host: str, port: int) -> list[str]:
    """An echo server, or a client that sends its stdin and prints the answer."""
    if (await rt.run(["python3", "-c", "import socket"])).ok:
        return ["python3", "-c", _PYTHON[job], host, str(port)]
    if (await rt.run(["sh", "-c", "busybox nc --help 2>&1 | grep -e -ll"])).ok:
        return ["sh", "-c", _BUSYBOX[job], host, str(port)]
    raise MissingProgram("the image has neither python3 nor BusyBox's nc")


async def _ask_inside(rt: Runtime, host: str, port: int, data: bytes) -> bytes:
    argv = await _program(rt, "ask", host, port)
    return (await rt.run(argv, input=data, timeout=60)).stdout_bytes


async def _answers(rt: Runtime, port: int, host: str) -> bool:
    return await _ask_inside(rt, host, port, b"ping") == b"ping"


async def _ask(host: str, port: int, data: bytes) -> bytes:
    """The answer comes only after our half of the stream has ended."""
    with suppress(OSError):
        reader, writer = await asyncio.open_connection(host, port)
        try:
            writer.write(data)
            writer.write_eof()
            return await reader.read()
        finally:
            writer.transport.abort()
    return b""


@asynccontextmanager
async def _server_on_harness(
    answer: Callable[[asyncio.StreamReader], Awaitable[bytes]] = asyncio.StreamReader.read,
) -> AsyncIterator[int]:
    """Yield the port of a server that answers each client once, by default with an echo."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.CancelledError):
            writer.write(await answer(reader))
        writer.close()

    async with await asyncio.start_server(serve, _LOOPBACK, 0) as server:
        yield server.sockets[0].getsockname()[1]


def _unused_port() -> int:
    return random.SystemRandom().randrange(20_000, 30_000)  # Below the ephemeral ones.


@check(needs=[Capability.PORT_EXPOSURE])
async def exposed_port_reaches_a_server(s: Subject) -> None:
    port, token = _unused_port(), os.urandom(1000)
    argv = await _program(s.rt, "serve", _LOOPBACK, port)
    async with await s.rt.expose(port) as endpoint, await s.rt.spawn(argv):

        async def echoes() -> bool:
            return await _ask(endpoint.host, endpoint.port, token) == token

        same(endpoint.url, f"http://{_LOOPBACK}:{endpoint.port}", "the url")
        await eventually(echoes, "the server never answered through the exposed port")
        await endpoint.close()
        expect(not await echoes(), "the endpoint still answers after close()")


@check(needs=[Capability.HOST_ACCESS])
async def sandbox_reaches_a_harness_port(s: Subject) -> None:
    token = os.urandom(1000)
    async with _server_on_harness() as port, await s.rt.reach_host(port) as endpoint:
        ask = partial(_ask_inside, s.rt, endpoint.host, endpoint.port, token)
        expect(await ask() == token, "the harness's server did not answer")
        await endpoint.close()
        same(await ask(), b"", "the answer after close()")


@check(needs=[Capability.PORT_EXPOSURE, Capability.HOST_ACCESS])
async def ports_carry_large_half_closed_streams(s: Subject) -> None:
    """In through one endpoint and out through the other, which takes no program."""
    data = random.Random(0).randbytes(5_000_000)
    async with (
        _server_on_harness() as port,
        await s.rt.reach_host(port) as inside,
        await s.rt.expose(inside.port) as outside,
    ):
        answers = await asyncio.gather(*(_ask(outside.host, outside.port, data) for _ in range(3)))
    expect(answers == [data] * 3, "the echo differs")


async def _reaches(rt: Runtime, url: str) -> bool:
    result = await rt.run(["python3", "-c", _PYTHON["fetch"], url], timeout=60)
    if result.exit_code == 127:
        raise MissingProgram("the image has no python3")
    expect(result.ok, "the client failed")
    return result.stdout == "answered\n"


async def _has_route_out(rt: Runtime) -> bool:
    """A probe dials nobody else's address: it asks the platform, or the kernel's tables."""
    if url := rt._platform_url():
        return await _reaches(rt, url)
    routes = await rt.read_text("/proc/net/route")
    return bool(re.search(r"^\S+\t0{8}\t", routes, re.M))


async def _check_names(rt: Runtime, when: str, knows_itself: bool = True) -> None:
    """Programs such as sudo look up the hostname, and stall if the resolver is silent."""
    if knows_itself:
        port, name = _unused_port(), (await rt.run(["uname", "-n"])).stdout.strip()
        await rt.spawn(await _program(rt, "serve", "0.0.0.0", port))
        answers = partial(_answers, rt, port)
        await eventually(partial(answers, _LOOPBACK), "a sandbox cannot reach its own server")
        expect(await answers(name), f"the hostname does not lead to the sandbox {when}")
    argv = await _program(rt, "ask", "denied.invalid.", 1)
    # A silent resolver then takes minutes, which no busy machine explains.
    script = 'RES_OPTIONS="timeout:30 attempts:5 $RES_OPTIONS" exec "$@"'
    try:
        await rt.run(["sh", "-c", script, "sh", *argv], timeout=60)
    except CommandTimeout:
        raise CheckFailed(f"the lookup of a denied name got no answer {when}") from None


@check("sh uname", needs=[Capability.NETWORK_POLICY])
async def policies_take_the_route_away_and_give_it_back(s: Subject) -> None:
    async with s.fresh_plain(network="none") as rt:
        expect(not await _has_route_out(rt), 'there is a route under network="none"')
        blocked = urlsplit(rt._platform_url() or "").hostname or "example.com"
        for policy in ("none", Network(allow=("example.com",)), Network(block=(blocked,))):
            await rt.set_network("open")
            expect(await _has_route_out(rt), "there is no route after opening")
            await rt.set_network(policy)
            expect(not await _has_route_out(rt), f"there is a route under {policy!r}")
            if policy == "none" and not rt._platform_url():  # A platform has its own resolver.
                user = "0" if Capability.USER_SWITCHING in rt.capabilities else None
                can_be_told = (await rt.run(["sh", "-c", "true >> /etc/hosts"], user=user)).ok
                await _check_names(rt, "after tightening", knows_itself=can_be_told)


async def _platform_passes_only_what_is_allowed(s: Subject, url: str) -> None:
    async with s.fresh_plain(network=Network(allow=(urlsplit(url).hostname or "",))) as rt:
        expect(await _reaches(rt, url), "an allowed server was not reached")
        await rt.set_network(Network(allow=("example.com",)))
        expect(not await _reaches(rt, url), "an allowlist let another server through")
        await rt.set_network(Network(block=("example.com",)))
        expect(await _reaches(rt, url), "a blocklist kept out a server that it does not name")


async def _check_requests_arrive_as_sent(rt: Runtime, host: str, port: int) -> None:
    upgrade = "Connection: upgrade\r\nUpgrade: echo\r\n\r\n"

    async def switch(reader: asyncio.StreamReader) -> bytes:
        return f"HTTP/1.1 101 OK\r\n{upgrade}".encode() + await reader.readuntil(b"\r\n\r\n")

    async with _server_on_harness(switch) as server_port:
        target = f"{_LOOPBACK}:{server_port}"
        await rt.set_network(Network(allow=(target,)))
        rest = f"/?q=café HTTP/1.1\r\nHost: {target}\r\n{upgrade}"
        answer = await _ask_inside(rt, host, port, f"GET http://{target}{rest}".encode())
        expect(answer.endswith(f"GET {rest}".encode()), "the proxy changed or refused a request")


@asynccontextmanager
async def _stuck_requests(rt: Runtime, host: str, port: int, other: str) -> AsyncIterator[None]:
    """Allow a server that never answers beside `other`, and send it many requests by the proxy."""
    with socket.create_server((_LOOPBACK, 0), backlog=1024) as stuck:
        target = f"{_LOOPBACK}:{stuck.getsockname()[1]}"
        await rt.set_network(Network(allow=(target, other)))
        request = f"GET http://{target}/ HTTP/1.1\r\nHost: {target}\r\n\r\n"
        argv = ["python3", "-c", _PYTHON["flood"], host, str(port), request]
        async with await rt.spawn(argv) as flood:
            expect(await anext(flood.stdout, b""), "the proxy did not take many clients")
            yield


async def _can_flood(rt: Runtime) -> bool:
    """Each request takes one of the harness's descriptors, of which macOS gives only 256."""
    has_room = not 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1024
    return has_room and (await rt.run(["python3", "-c", "import socket"])).ok


@check("sh uname", needs=[Capability.NETWORK_POLICY])
async def the_proxy_passes_only_what_is_allowed(s: Subject) -> None:
    if url := s.rt._platform_url():
        await _platform_passes_only_what_is_allowed(s, url)
        return
    async with _server_on_harness() as port:
        target = f"{_LOOPBACK}:{port}"
        async with s.fresh_plain(network=Network(allow=(target,)), env={}) as rt:
            told = (await rt.shell("echo $https_proxy")).stdout
            if not (proxy := re.fullmatch(r"http://(.+):(\d+)\n", told)):
                raise CheckFailed("commands are not told of a proxy")
            request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\nping".encode()
            ask = partial(_ask_inside, rt, proxy[1], int(proxy[2]), request)
            expect((await ask()).endswith(b"\r\n\r\nping"), "an allowed server was not reached")
            await _check_names(rt, "under a list")
            if await _can_flood(rt):
                async with _stuck_requests(rt, proxy[1], int(proxy[2]), target):
                    expect((await ask()).endswith(b"ping"), "a stuck server held up another")
            for policy in (Network(allow=("*",)), Network(block=("example.com",)), "none"):
                await rt.set_network(policy)
                answer = await ask()
                expect(b" 403 " in answer and b"ping" not in answer, f"{policy!r} let it through")
                expect(target.encode() in answer, "the denial does not name the host")
            await _check_requests_arrive_as_sent(rt, proxy[1], int(proxy[2]))


async def _own_address(rt: Runtime) -> str | None:
    """None if it has no interface but loopback. gVisor shows the address only in /etc/hosts."""
    if re.findall(r"(\S+):", await rt.read_text("/proc/net/dev")) == ["lo"]:
        return None
    for path, pattern in (
        ("/proc/net/fib_trie", r"([\d.]+)\n\s+/32 host LOCAL"),
        ("/etc/hosts", r"(?m)^([\d.]+)\s"),
    ):
        with suppress(FileNotFoundError):
            found: list[str] = re.findall(pattern, await rt.read_text(path))
            if others := [address for address in found if not address.startswith("127.")]:
                return others[-1]
    raise CheckFailed("the sandbox has an interface, but its address was not found")


def _promises_no_isolation(rt: Runtime) -> str | None:
    if rt._keeps_sandboxes_apart:
        return None
    return "it does not promise that sandboxes cannot reach one another"


@check(needs=[Capability.NETWORK_POLICY], skip_if=_promises_no_isolation)
async def sandboxes_cannot_reach_one_another(s: Subject) -> None:
    """A third comes and goes, as an engine may take the others' firewall rules away with it."""
    port, clock = _unused_port(), asyncio.get_running_loop().time
    async with s.fresh_plain(network="open") as one, s.fresh_plain(network="open") as other:
        if (address := await _own_address(other)) is None:
            raise MachineLacks("an open sandbox has only loopback, so there is nothing to try")
        await other.spawn(await _program(other, "serve", "0.0.0.0", port))
        client = await _program(other, "ask", address, port)

        async def is_answered(rt: Runtime, timeout: float) -> bool:
            with suppress(CommandTimeout):
                return (await rt.run(client, input="ping", timeout=timeout)).stdout == "ping"
            return False

        await eventually(partial(is_answered, other, 20), "a sandbox cannot reach its own server")
        # How long an answer takes on this machine, at this moment.
        began = clock()
        await is_answered(other, 20)
        patience = 0.5 + 3 * (clock() - began)
        async with s.fresh_plain(network="open") as third:
            expect(not await is_answered(one, patience), "one sandbox reached another")

        async def is_removed() -> bool:
            return third.name not in OwnedResource.names_in_background()

        await eventually(is_removed, "a stopped sandbox is still being removed", seconds=60)
        failure = "one sandbox reached another after a third had stopped"
        expect(not await is_answered(one, patience), failure)


@check("sleep", needs=[Capability.COMPOSE])
async def services_are_apart_and_reach_one_another(s: Subject) -> None:
    port = _unused_port()
    service = {"image": s.rt._image_in_use() or "none", "entrypoint": "sleep 600"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "compose.yaml")
        file.write_text(json.dumps({"services": {"main": service, "side": service}}))
        options = {"image": None, "gpu": None, "disk_gb": None, "compose": Compose(file)}
        async with s.fresh_plain("compose_file", **options) as rt:
            same(sorted(rt.services), ["main", "side"], "the services")
            side = rt.service("side")
            await side.write_text("/dev/shm/side", "")
            expect(not await exists(rt, "/dev/shm/side"), "the services share their files")
            await side.spawn(await _program(side, "serve", "0.0.0.0", port))
            answers = partial(_answers, rt, port, "side")
            await eventually(answers, "one service cannot reach another by its name")
            await rt.service("main").stop()
            await raises(SandboxGone, rt.run(["sleep", "0"]), "a command in a stopped service")
            expect(await exists(side, "/dev/shm/side"), "stopping one service ended another")
