"""The server's ends of the pipes of a command in a container."""

import asyncio
import os

from .errors import RpcError


class ContainerProcess:
    def __init__(self, guest, command):
        self._guest, self._command = guest, command
        self._loop = asyncio.get_running_loop()
        self.pid = self._exit_code = None
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        self.child_ends = [stdin[0], stdout[1], stderr[1]]
        self._stdin, self._outputs = stdin[1], {stdout[0]: "stdout", stderr[0]: "stderr"}
        for fd in (self._stdin, *self._outputs):
            os.set_blocking(fd, False)
        self._writing, self._writable = asyncio.Lock(), asyncio.Event()
        self._paused = True
        if not command.request.stdin:
            self._close_stdin()

    def resume(self):
        if self._paused and not self._command.congested:
            self._paused = False
            for fd in self._outputs:
                self._loop.add_reader(fd, self._read, fd)

    def _read(self, fd, size=1 << 16):
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return
        if not data:
            self._close_output(fd)
            if not self._outputs and self._exit_code is not None:
                self.close()
            return
        self._command.emit(self._outputs[fd], data)
        if self._command.congested:
            self._paused = True
            for output in self._outputs:
                self._loop.remove_reader(output)

    def exited(self, code):
        settings = self._command.sandbox.cloud.settings
        if code < 0:
            code = -1 if settings.signal_exit_code == -1 else 128 - code
        if not settings.end_waits_for_pipes:
            for fd in list(self._outputs):
                self._read(fd, 1 << 20)  # No pipe holds more.
        self._exit_code = code
        if not (settings.end_waits_for_pipes and self._outputs):
            self.close()

    def close(self):
        self._close_stdin()
        for fd in list(self._outputs):
            self._close_output(fd)
        self._guest.processes.discard(self)
        self._command.finish(-1 if self._exit_code is None else self._exit_code)

    def _close_output(self, fd):
        self._loop.remove_reader(fd)
        del self._outputs[fd]
        os.close(fd)

    def _close_stdin(self):
        if self._stdin is not None:
            self._loop.remove_writer(self._stdin)
            os.close(self._stdin)
            self._stdin = None
            self._writable.set()

    async def write(self, data):
        data = memoryview(data)
        async with self._writing:
            while data:
                if self._stdin is None:
                    raise RpcError("failed_precondition", "stdin is closed")
                try:
                    data = data[os.write(self._stdin, data) :]
                except BrokenPipeError:
                    self._close_stdin()
                except BlockingIOError:
                    self._writable.clear()
                    self._loop.add_writer(self._stdin, self._writable.set)
                    await self._writable.wait()
                    if self._stdin is not None:
                        self._loop.remove_writer(self._stdin)

    def send_signal(self, number):
        self._guest.send_signal(self.pid, number)
