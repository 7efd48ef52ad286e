"""Give a sandbox a way out, through a TCP/IP stack in user space, and write its /etc files."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from ..._linux.id_mapping import IdMapping
from .. import ProcessLink
from ..errors import MachineLacks, StartFailed, ToolMissing, printable
from ..utils import as_tasks, on_failure, uninterrupted, until_readable
from ._folder import SandboxFolder

_ADDRESS, _GATEWAY, _RESOLVER = "10.0.2.100", "10.0.2.2", "10.0.2.3"
_TUN = "/dev/net/tun"
_WITHOUT = 'Or use network="none" or a list of hosts, which go through the proxy.'
# pasta cannot end with its parent, so a shell kills it when the link closes. It drops the right to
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


async def open_route(folder: SandboxFolder, pid: int, inode: int) -> ProcessLink:
    """Connect a process's network namespace, which has that inode, until the link is ended."""
    stack, pipe = find_stack(), folder.path / "ready"
    with ExitStack() as held:
        try:
            if os.stat(f"/proc/{pid}/ns/net").st_ino != inode:  # Its pid is another's by now.
                raise ProcessLookupError("the sandbox has ended")
            with suppress(FileExistsError):
                os.mkfifo(pipe)
            held.callback(os.close, fd := os.open(pipe, os.O_RDWR))
            command = _command(stack, pid, folder.store.ids, pipe, fd)
            link = await ProcessLink.open(command, env={}, pass_fds=[fd])
        except OSError as error:
            raise StartFailed(f"{stack} could not be started: {error}. {_WITHOUT}") from error
        async with on_failure(lambda: uninterrupted(link.end())):
            async with as_tasks(until_readable(fd), link.wait(folder.timeout)) as (ready, ending):
                await asyncio.wait([ready, ending], return_when=asyncio.FIRST_COMPLETED)
                is_ready = ready.done()
            if is_ready:
                os.read(fd, 64)
            else:
                said = printable(link.diagnostics(), 300) or "it gave no answer"
                raise StartFailed(f"{stack} could not open the network: {said}. {_WITHOUT}")
    link.close_stderr()
    return link


def _command(stack: str, pid: int, ids: IdMapping, ready: Path, ready_fd: int) -> list[str]:
    """Neither program leads to the host's loopback. Each writes to the pipe once it is ready."""
    netns, userns = f"/proc/{pid}/ns/net", f"/proc/{pid}/ns/user"
    if os.path.basename(stack) == "slirp4netns":
        return [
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
