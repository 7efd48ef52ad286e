"""One set of namespaces on one folder: its start, its route, why it ended, and its removal.

Threads write to the folder and start the programs, as either can take long on a busy machine.
"""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from ..._linux import descriptors, seccomp
from ..._linux.cgroups import Cgroup, Limits
from ..._store.store import Store
from .. import GuestExit, ProcessLink, owner_labels
from ..errors import SandboxError, StartFailed
from ..options import GIB
from ..utils import AtLoopEnd, TaskSet, in_thread, keep_from_forks, poll, until_readable
from ._command import Launch, launcher, launcher_files, variables
from ._config import BubblewrapConfig
from ._folder import SandboxFolder, recorded_cgroup
from ._machine import launch_failure
from ._network import Route, etc_files

_KILLED = 128 + signal.SIGKILL
_TIME_TO_EXIT, _EXIT_POLL = 5.0, 0.25
_kills = TaskSet(quiet=True)
# A removal holds as many objects as a live sandbox, and the garbage collector visits each.
_MOST_REMOVING = 64
_removals: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()


class Sandbox:
    link: ProcessLink | None = None
    door_fd: int | None = None
    """This is the number under which the guest has its door, if it was given `labels` for one."""
    _route: Route | None = None
    _at_loop_end: AtLoopEnd | None = None
    _has_lost_route = _is_ending = False

    def __init__(self, store: Store, name: str, config: BubblewrapConfig) -> None:
        self._config = config
        self.folder = SandboxFolder(store, name, config.start_timeout)
        if _limits(config) != Limits():
            self.folder.cgroup = Cgroup(name)
        self._status: dict[str, int] = {}
        self._starting, self._pid = asyncio.Lock(), os.getpid()

    def adopt(self) -> None:
        """Stand for a sandbox that another harness has started."""
        self.folder.cgroup, self._status = recorded_cgroup(self.folder.path), self.folder.status()

    async def start(
        self,
        layers: Sequence[str],
        launch: Launch,
        bound: Sequence[str] = (),
        labels: Mapping[str, str] = {},
    ) -> ProcessLink:
        """Return the program's stdin and stdout. However this ends, `remove` must follow.

        The `bound` layers are held after the others, for `launch` to mount by themselves.
        """
        folder, config = self.folder, self._config
        has_door, labels = bool(labels), {**config.labels, **labels, **owner_labels(folder.name)}

        def prepare() -> None:
            etc = etc_files(folder.hostname, config.extra_hosts)
            folder.make(labels, etc | launcher_files(config, launch))
            folder.store.hold([*layers, *bound], folder.layers)
            if folder.cgroup:
                folder.cgroup.create(_limits(config))

        # No engine would remove what a sandbox leaves when its stream closes with its loop.
        self._at_loop_end = AtLoopEnd(self._remove_now)
        try:
            async with self._starting:
                folder.own()
                await in_thread(prepare, is_brief=True)
                return await self._launch(replace(launch, layer_count=len(layers)), has_door)
        except OSError as error:
            cause = str(error) or "its mounts took too long (`start_timeout`)"
            raise StartFailed(
                f"Sandbox {folder.name} could not start: {cause}. Check this process's limits "
                f"(`ulimit -a`), and the space in {folder.store.root}."
            ) from error

    async def _launch(self, launch: Launch, has_door: bool) -> ProcessLink:
        """Return once bwrap has set the sandbox up, as a route that came sooner would fail that."""
        ours, theirs = socket.socketpair()
        with ours, theirs, ExitStack() as passed:
            # bwrap reads the first to its end, and closes it once all is mounted. It gets nothing
            # that a write can fail on, as it would then die and leave its child waiting for ever.
            openers: dict[str, Callable[[], int]] = {
                "--block-fd": theirs.detach,
                "--json-status-fd": self.folder.open_status,
                "--seccomp": partial(_in_memory, seccomp.program()),
                "--args": partial(_in_memory, variables(launch)),
            }
            fds = {}
            for option, opener in openers.items():
                passed.callback(os.close, fd := opener())
                passed.callback(keep_from_forks(fd))
                fds[option] = fd
            inherited = [*fds.values()]
            if has_door and os.getpid() == self._pid:  # A fork would take its parent's address.
                self.door_fd = fd = self.folder.open_door()
                passed.callback(os.close, fd)
                passed.callback(keep_from_forks(fd))
                inherited.append(fd)
            keep_from_forks(ours.fileno())
            ours.shutdown(socket.SHUT_WR)
            command, env = launcher(self.folder, self._config, launch, fds)
            link = await ProcessLink.open(
                command,
                env=env,
                cwd=self.folder.layers,
                pass_fds=inherited,
                on_start=self._note_launch,
            )
            passed.close()
            async with asyncio.timeout(self._config.start_timeout):
                await _until_closed(ours, link)
        self._status = self.folder.status()
        if not self._status:
            killed = StartFailed(f"Sandbox {self.folder.name} was killed as it began. Try again.")
            raise await self.failure() or killed
        return link

    def _note_launch(self, link: ProcessLink) -> None:
        self.link = link
        self.folder.children.append(link)
        self.folder.note_launcher(link.process.pid)
        link.process.args = "bwrap"  # The garbage collector would visit each word.

    async def failure(self) -> SandboxError | None:
        """Return why the launcher failed, if it did not get as far as the program."""
        assert self.link
        failure = launch_failure(self.link.diagnostics(), self.folder.store.root)
        # The program could print the same. bwrap gives an exit code only for one that it has run.
        has_ended = failure and await self.link.wait(_TIME_TO_EXIT) is not None
        return failure if has_ended and "exit-code" not in self.folder.status() else None

    async def set_route(self, is_open: bool) -> None:
        if is_open and not self._route:
            pid, inode = self._status["child-pid"], self._status["net-namespace"]
            self._route = route = await Route.open(self.folder, pid, inode, self._end_without_route)
            self.folder.children.append(route)
            if self._is_ending:  # The removal has begun meanwhile, and may be past the children.
                await route.end()
        elif self._route and not is_open:
            route, self._route = self._route, None
            await route.end()
            self.folder.children.remove(route)

    def _end_without_route(self) -> None:
        """If the network's program dies, commands would fail as if that were their own doing."""
        if not self._is_ending:
            self._has_lost_route = True
            _kills.start(self.folder.kill())

    async def inspect_exit(self) -> GuestExit:
        code, cgroup = await self._exit_code(), self.folder.cgroup
        if code is None:
            return GuestExit(confirmed=False, cause="its stream was cut")
        if self._has_lost_route:
            return GuestExit(cause="the program that carries its network has ended")
        with suppress(OSError):  # Another process may have removed the cgroup.
            if code == _KILLED and cgroup and cgroup.oom_kills():
                return GuestExit(exit_code=code, out_of_memory=True)
        cause = "was killed from outside" if code == _KILLED else f"exited with code {code}"
        return GuestExit(exit_code=code, cause=f"its guest {cause}")

    async def _exit_code(self) -> int | None:
        """Only the harness that has started bwrap is its parent."""
        seconds = self._config.response_timeout
        if self.link:
            return await self.link.wait(seconds)

        async def has_ended() -> bool:
            return not await self.folder._is_running()

        if await poll(has_ended, seconds=seconds, pause=0.005, longest=0.25):
            return self.folder.status().get("exit-code", _KILLED)
        return None

    def outlast_loop(self) -> None:
        if self._at_loop_end:
            self._at_loop_end.cancel()
            self._at_loop_end = None

    async def leave(self) -> None:
        """Let it run on. Its route ends, as the program that carries that is ours."""
        self._is_ending = True
        self.outlast_loop()
        await self.set_route(is_open=False)
        if self.link and self.link.process.poll() is None:
            threading.Thread(target=self.link.process.wait, name="anyruntime", daemon=True).start()

    async def _remove_now(self) -> None:
        async with self._starting:  # A cancelled start still waits for its thread.
            await self.remove(wait=True)

    async def remove(self, *, wait: bool) -> None:
        """End every process. Without `wait`, the files are removed in the background."""
        # A later removal must not trust the pid, which may be another sandbox's by then.
        code = self.link.process.poll() if self.link and not self._is_ending else None
        self._is_ending = True
        self.outlast_loop()
        for child in self.folder.children:
            child.close()
        is_dead = False
        with suppress(OSError):  # A removal in the foreground tries again, and reports it.
            is_orphan = code is not None and (code < 0 or not self.folder.status())
            await self.folder.kill(is_orphan=is_orphan)
            is_dead = True
        if not is_dead:
            await self.folder.remove()
            return
        loop = asyncio.get_running_loop()
        async with _removals.setdefault(loop, asyncio.Semaphore(_MOST_REMOVING)):
            if wait:
                await self.folder.remove()
            else:
                await in_thread(self.folder.mark_ended, is_brief=True)
                await self.folder.remove_in_background()


def _limits(config: BubblewrapConfig) -> Limits:
    memory = round(config.memory_gb * GIB) if config.memory_gb else None
    pids = config.pids_limit and config.pids_limit + 1  # bwrap is in the cgroup too.
    return Limits(cpus=config.cpus, memory_bytes=memory, pids=pids)


async def _until_closed(ours: socket.socket, link: ProcessLink) -> None:
    """An unshare that fails may leave a child which holds the other end, so its exit counts too."""
    while link.process.poll() is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_POLL):
                await until_readable(ours.fileno())
            return


def _in_memory(data: bytes) -> int:
    fd = descriptors.memfd_create("anyruntime")
    os.pwrite(fd, data, 0)
    return fd
