"""The gateway's command routes."""

import asyncio

from prime_sandboxes._proto.command_session import command_session_pb2 as messages

from .command import Command
from .errors import RpcError
from .stream import Stream

RETAINED_BYTES_PER_SANDBOX = 64 << 20


def _session(call):
    if command := call.sandbox.sessions.get(call.body.session.session_uuid):
        return command
    raise RpcError("not_found", "no such process")


def _forget_old_sessions(sandbox):
    total = 0
    for key, command in reversed(list(sandbox.sessions.items())):
        total += command.retained_bytes
        if total > RETAINED_BYTES_PER_SANDBOX and command.ended.is_set():
            del sandbox.sessions[key]


async def start(cloud, call):
    sandbox, key = call.sandbox, call.body.session_uuid
    if command := sandbox.sessions.get(key):
        if command.request.command != call.body.command:
            raise RpcError("failed_precondition", "that uuid belongs to another command")
        await command.applied["start"]
        return Stream(call, command, call.body.after_sequence)
    command = Command(sandbox, call.body)
    stream = Stream(call, command, 0)
    if key:
        _forget_old_sessions(sandbox)
        sandbox.sessions[key] = command
    timeout = int(call.request.headers.get("connect-timeout-ms", 10**10)) / 1000
    command.applied["start"] = asyncio.create_task(command.start(timeout))
    try:
        await command.applied["start"]
    except Exception:
        sandbox.sessions.pop(key, None)
        stream.close()
        raise
    if command.launch and call.fault:  # To have acted on a launch is to have started the job.
        await command.ended.wait()
    return stream


async def connect(cloud, call):
    return Stream(call, _session(call), call.body.after_sequence)


async def _once(command, key, act):
    if key not in command.applied:
        if command.ended.is_set():
            raise RpcError("not_found", "the process has exited")
        command.applied[key] = asyncio.create_task(act())
    await command.applied[key]
    return b""


async def send_input(cloud, call):
    command, data = _session(call), call.body.input.stdin
    if len(data) > cloud.settings.max_stdin_write:
        raise RpcError("resource_exhausted", "the message is too large")
    return await _once(command, call.body.input_uuid, lambda: command.process.write(data))


async def send_signal(cloud, call):
    command = _session(call)

    async def send():
        command.process.send_signal(call.body.signal)

    return await _once(command, call.body.signal_uuid, send)


ROUTES = {
    "Start": (start, messages.StartRequest),
    "Connect": (connect, messages.ConnectRequest),
    "SendInput": (send_input, messages.SendInputRequest),
    "SendSignal": (send_signal, messages.SendSignalRequest),
}
