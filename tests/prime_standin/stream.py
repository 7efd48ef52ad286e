"""A command's events on their way to one client, in Connect's framing."""

import asyncio
import json
import struct

from aiohttp import web
from prime_sandboxes._proto.command_session import command_session_pb2 as messages

from .errors import RpcError

CONTENT_TYPE = "application/connect+proto"


def _frame(flag, payload):
    return struct.pack(">BI", flag, len(payload)) + payload


def _event(**event):
    # Start's and Connect's replies are alike on the wire.
    return _frame(0, messages.StartResponse(event=event).SerializeToString())


def last_frame(error=None):
    return _frame(2, json.dumps({"error": error.body} if error else {}).encode())


class Stream:
    def __init__(self, call, command, after_sequence):
        self.call, self.command = call, command
        self.unsent_bytes = 0
        self._queue = asyncio.Queue()
        if command.replays and after_sequence < command.sequence - len(command.retained):
            raise RpcError("out_of_range", "that output is no longer retained")
        for chunk in command.retained:
            if chunk.sequence > after_sequence:
                self.offer(chunk)
        if command.ended.is_set():
            self.offer(None)
        command.streams.add(self)
        command.sandbox.streams.add(self)

    def offer(self, chunk):
        """None marks the end."""
        if chunk and self.call.fault == "missing_output":
            return
        self.unsent_bytes += len(chunk.data) if chunk else 0
        self._queue.put_nowait(chunk)

    def cut(self):
        self.call.drop()
        self.close()

    def close(self):
        if self in self.command.streams:
            self.command.sandbox.streams.discard(self)
            self.command.leave(self)

    async def send(self):
        command = self.command
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})
        response.force_close()
        await response.prepare(self.call.request)
        await response.write(
            _event(start={"pid": command.process.pid, "output_replay": command.replays})
        )
        while chunk := await self._queue.get():
            sequence = chunk.sequence if command.replays else 0
            await response.write(_event(data={chunk.name: chunk.data, "sequence": sequence}))
            self.unsent_bytes -= len(chunk.data)
            command.process.resume()
        if command.timed_out and self.call.route != "connect":
            ending = last_frame(RpcError("deadline_exceeded", "the command ran out of time"))
        else:
            sequence = command.sequence if command.replays else 0
            end = {"exit_code": command.exit_code, "output_sequence": sequence}
            ending = _event(end=end) + last_frame()
        await response.write_eof(ending)
        return response
