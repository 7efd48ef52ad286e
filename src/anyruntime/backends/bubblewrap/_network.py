"""Give a sandbox a way out, through a TCP/IP stack in user space, and write its /etc files."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from ..._linux.id_mapping import IdMapping
from ..errors import MachineLacks, StartFailed, ToolMissing, printable
from ..utils import (
    between_forks,
    in_thread,
    keep_from_forks,
    on_failure,
    uninterrupted,
    wait_for_exit,
)
from ._folder import SandboxFolder

_ADDRESS, _GATEWAY, _RESOLVER = "10.0.2.100", "10.0.2.2", "10.0.2.3"
_TUN = "/dev/net/tun"
_WITHOUT = 'Or use network="none" or a list of hosts, which go through the proxy.'
_KEPT_OF_STDERR = 4096
_TIME_TO_EXIT = 2.0
# pasta cannot end with its parent, so a shell kills it when its stdin ends. It drops the right to
# open a root's namespace before it tries, so it gets that as its stdin.
_RUN_PASTA = """
exec 3<&0; namespace=$1; shift
"$@" <"$namespace" & pasta=$!
(read -r _ <&3; kill -9 $pasta) &
wait $pasta; kill -9 $!
"""


def find_stack() -> str:
    """Return the program that an open network takes, or raise MachineLacks with the remedies."""
    if not (path := shutil.which("slirp4netns") or shutil.which("pasta")):
        raise ToolMissing(
            "An open network takes slirp4netns or pasta. Install the package slirp4netns. "
            + _WITHOUT,
            "network",
        )
    if not os.access(_TUN, os.R_OK | os.W_OK):
        raise MachineLacks(
            f"An open network takes {_TUN}, which this user cannot open. Run `sudo chmod 666 "
            f"{_TUN}`, or give a container `--device {_TUN}`. {_WITHOUT}",
            "network",
        )
    return path


class Route:
    """The program that connects a sandbox's network namespace. It ends when its stdin does.

    This is no ProcessLink, which would take a second descriptor for stderr, and a task to read.
    """

    _process: subprocess.Popen[bytes] | None = None

    def __init__(self, ours: socket.socket, on_exit: Callable[[], None]) -> None:
        self._loop, self._on_exit, self._said = asyncio.get_running_loop(), on_exit, b""
        self._socket = ours
        ours.setblocking(False)
        self._loop.add_reader(ours.fileno(), self._read_stderr)

    def _start(self, command: Sequence[str], stream: int, ready_fd: int) -> None:
        with between_forks():  # Popen would wait for a fork that held its pipe.
            self._process = subprocess.Popen(
                command,
                stdin=stream,
                stdout=subprocess.DEVNULL,
                stderr=stream,
                env={},
                cwd="/",
                pass_fds=[ready_fd],
                start_new_session=True,
            )
        self._process.args = command[0]  # The garbage collector would visit each word.

    @classmethod
    async def open(
        cls, folder: SandboxFolder, pid: int, inode: int, on_exit: Callable[[], None]
    ) -> Route:
        """Connect the namespace of a process, which has that inode.

        `on_exit` is called if the program ends later, unless `close` has ended it.
        """
        stack, pipe, woken = find_stack(), folder.ready_pipe, asyncio.Event()

        def start() -> None:
            if os.stat(f"/proc/{pid}/ns/net").st_ino != inode:  # Its pid is another's by now.
                raise ProcessLookupError("the sandbox has ended")
            route._start(command, theirs.fileno(), fd)

        async with AsyncExitStack() as held:
            try:
                held.callback(os.close, fd := os.open(pipe, os.O_RDWR))
                command = _command(stack, pid, folder.store.ids, pipe, fd)
                ours, theirs = socket.socketpair()
                route = cls(ours, woken.set)
                await held.enter_async_context(on_failure(lambda: uninterrupted(route.end())))
                with theirs:
                    held.callback(keep_from_forks(fd))
                    keep_from_forks(ours.fileno())
                    keep_from_forks(theirs.fileno())
                    await in_thread(start, is_brief=True)
            except OSError as error:
                raise StartFailed(f"{stack} could not be started: {error}. {_WITHOUT}") from error
            route._loop.add_reader(fd, woken.set)
            held.callback(route._loop.remove_reader, fd)
            with suppress(TimeoutError):
                async with asyncio.timeout(folder.timeout):
                    await woken.wait()
            if route._is_closed or not woken.is_set():
                said = printable(route._said.decode(errors="replace"), 300)
                cause = said or "it gave no answer"
                raise StartFailed(f"{stack} could not open the network: {cause}. {_WITHOUT}")
            os.read(fd, 64)  # The next program must not seem ready at once.
        route._on_exit = on_exit
        return route

    @property
    def _is_closed(self) -> bool:
        return self._socket.fileno() < 0

    def _read_stderr(self) -> None:
        try:
            data = self._socket.recv(_KEPT_OF_STDERR)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._said = (self._said + data)[-_KEPT_OF_STDERR:]
        if not data:
            on_exit = self._on_exit
            self.close()
            on_exit()

    def close(self) -> None:
        """Tell the program to end. Safe to repeat."""
        if not self._is_closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            del self._on_exit  # Its owner can then be freed without a garbage collection.

    async def end(self) -> None:
        """Return once the program has gone, by force if need be."""
        self.close()
        if self._process and await wait_for_exit(self._process, _TIME_TO_EXIT) is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            await wait_for_exit(self._process, _TIME_TO_EXIT)


def _command(stack: str, pid: int, ids: IdMapping, ready: Path, ready_fd: int) -> list[str]:
    """Neither program leads to the host's loopback. Each writes to the pipe once it is ready."""
    netns, userns = f"/proc/{pid}/ns/net", f"/proc/{pid}/ns/user"
    if os.path.basename(stack) == "slirp4netns":
        return [
            # Its own sandbox detaches a copy of the mounts. As root, that would also unmount all
            # that lies under the host's shared mounts, unless its own are only their slaves.
            *(ids.as_root("--propagation=slave") if ids.is_root else ()),
            *(stack, "--configure", "--mtu=65520", "--disable-host-loopback"),
            *("--enable-sandbox", "--enable-seccomp", "--exit-fd=0", f"--ready-fd={ready_fd}"),
            *(("--netns-type=path", netns) if ids.is_root else (str(pid),)),
            "eth0",
        ]
    return [
        *("/bin/sh", "-c", _RUN_PASTA, "sh", netns, stack, "--foreground", "--quiet"),
        *("--config-net", "--ipv4-only", "--no-map-gw", "--no-dhcp", "--dns-forward", _RESOLVER),
        *("--address", _ADDRESS, "--netmask", "24", "--gateway", _GATEWAY),
        *(word for kind in "tuTU" for word in (f"-{kind}", "none")),
        *(("--runas", "0") if ids.is_root else ("--userns", userns)),
        *("--netns", "/proc/self/fd/0", "--no-netns-quit", "--pid", str(ready)),
    ]


def etc_files(hostname: str, extra_hosts: Mapping[str, str]) -> dict[str, str]:
    hosts = [("127.0.0.1", "localhost"), ("::1", "localhost ip6-localhost ip6-loopback")]
    hosts += [("127.0.1.1", hostname), *((address, name) for name, address in extra_hosts.items())]
    search = []
    with suppress(OSError):  # Short names then resolve as they do on the host, as on Docker.
        text = Path("/etc/resolv.conf").read_text(errors="replace")
        search = re.findall(r"(?m)^search[ \t].*\n", text)[-1:]
    return {
        "hostname": f"{hostname}\n",
        "hosts": "".join(f"{address}\t{names}\n" for address, names in hosts),
        "resolv.conf": "".join([f"nameserver {_RESOLVER}\n", *search]),
    }
