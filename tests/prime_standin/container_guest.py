"""A guest that is a container, spoken to through `daemon.py`."""

import asyncio
import contextlib
import itertools
import json
import os
import socket

from .container_process import ContainerProcess
from .errors import Gone, RpcError
from .sandbox import BootFailure


@contextlib.contextmanager
def _in_memory(data):
    with open(os.memfd_create("request"), "wb") as file:
        file.write(data)
        file.flush()
        yield file.fileno()


class ContainerGuest:
    commands_run = None  # Only a simulated sandbox can tell.

    def __init__(self, sandbox, engine, port):
        self._sandbox, self._engine, self._port = sandbox, engine, port
        self._loop = asyncio.get_running_loop()
        self.container = self._daemon = None
        self._saved = []
        self.processes, self._by_pid = set(), {}
        self._replies, self._ids = {}, itertools.count()
        self._room = asyncio.Semaphore(64)  # Keeps the socket's buffer from filling.

    @property
    def _settings(self):
        return self._sandbox.cloud.settings

    @property
    def _default_user(self):
        return (self._settings.honours_image_user and self._image.get("User")) or "0"

    async def boot(self):
        path = self._engine.folder / self._sandbox.id
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(path))
            listener.listen()
            listener.setblocking(False)
            try:
                self.container, self._image = await asyncio.to_thread(
                    self._engine.start, self._sandbox, path, self._port
                )
                self._daemon, _ = await asyncio.wait_for(self._loop.sock_accept(listener), 30)
            except TimeoutError:
                raise BootFailure("SANDBOX_UNRESPONSIVE", "The daemon did not start") from None
            finally:
                path.unlink()
        self._loop.add_reader(self._daemon, self._receive)
        await self.apply_egress()

    def catch_up(self):
        """Its processes keep the real time."""

    async def destroy(self):
        self._disconnect()
        if self.container:
            await asyncio.to_thread(self._engine.remove, self.container)

    async def save(self):
        self._saved.append(await asyncio.to_thread(self._engine.commit, self.container))
        return self._saved[-1]

    async def discard_saved(self):
        while self._saved:
            await asyncio.to_thread(self._engine.remove_image, self._saved.pop())

    def _disconnect(self):
        if self._daemon:
            self._loop.remove_reader(self._daemon)
            self._daemon.close()
            self._daemon = None
        self._sandbox.cut_streams()
        while self._replies:
            self._replies.popitem()[1][0].set_exception(Gone())
        for process in list(self.processes):
            process.close()

    def _receive(self):
        try:
            data, fds, _, _ = socket.recv_fds(self._daemon, 1 << 16, 1)
        except ConnectionError:
            data = None
        if not data:
            self._disconnect()
            self._sandbox.cloud.detach(self._sandbox.end("ERROR", "SANDBOX_UNRESPONSIVE"))
            return
        message = json.loads(data)
        if "exited" in message:
            self._by_pid.pop(message["exited"]).exited(message["code"])
            return
        reply, process = self._replies.pop(message["id"])
        if "error" in message:
            reply.set_exception(OSError(*message["error"]))
            return
        if process:  # Here and not in `spawn`, as the next packet may be its exit.
            process.pid = message["result"]
            self._by_pid[process.pid] = process
            process.resume()
        reply.set_result(fds[0] if fds else message["result"])

    async def _ask(self, action, *fds, process=None, **arguments):
        async with self._room:
            if not self._daemon:
                raise Gone
            request = {"id": next(self._ids), "action": action, **arguments}
            with _in_memory(json.dumps(request).encode()) as fd:
                try:
                    socket.send_fds(self._daemon, [b"."], [fd, *fds])
                except ConnectionError:
                    raise Gone from None
            reply = self._loop.create_future()
            self._replies[request["id"]] = reply, process
            return await reply

    async def spawn(self, command):
        spec, settings = command.request.command, self._settings
        user = spec.user if settings.honours_user else ""
        workdir = self._image.get("WorkingDir") if settings.honours_image_workdir else None
        image_env = dict(entry.partition("=")[::2] for entry in self._image.get("Env") or ())
        process = ContainerProcess(self, command)
        self.processes.add(process)
        try:
            await self._ask(
                "spawn",
                *process.child_ends,
                process=process,
                argv=[spec.cmd, *spec.args],
                image_env=image_env,
                env=self._sandbox.env | dict(spec.envs),
                cwd=spec.cwd or workdir,
                user=user or self._default_user,
                user_was_named=bool(user),
            )
        except OSError as error:
            process.close()
            raise RpcError("invalid_argument", f"cannot start: {error.strerror}") from None
        except Gone:
            process.close()
            raise
        finally:
            for fd in process.child_ends:
                os.close(fd)
        return process

    def send_signal(self, pid, number):
        async def send():
            with contextlib.suppress(Gone, OSError):
                group = self._settings.signals_reach_group
                await self._ask("send_signal", pid=pid, number=number, group=group)

        self._sandbox.cloud.detach(send())

    async def apply_egress(self):
        is_open = self._sandbox.egress.lets_loopback_through(self._port)
        await self._ask("set_egress", is_open=is_open)

    async def job_state(self, job_id):
        """Its exit code, or "running", or "lost"."""
        return await self._ask("job_state", job_id=job_id)

    async def jobs_last_ran_at(self):
        states = [await self.job_state(job_id) for job_id in list(self._sandbox.jobs)]
        return self._sandbox.cloud.now() if "running" in states else 0

    async def write_file(self, path, data):
        mode = self._settings.upload_mode
        with _in_memory(data) as fd:
            await self._ask("write_file", fd, path=path, mode=mode, user=self._default_user)

    async def read_file(self, path, limit):
        with open(await self._ask("open_file", path=path, user=self._default_user), "rb") as file:
            return file.read(limit)
