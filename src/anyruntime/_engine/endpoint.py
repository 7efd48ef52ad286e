"""Where the engine is, by the rules of the `docker` command.

The Docker SDK's own rules differ: it drops TLS for a context that holds only a CA, and turns it
on for DOCKER_CERT_PATH alone.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import shlex
import socket
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from .._channel.link import READ_SIZE
from .._core.errors import BackendUnavailable
from .._guest.framing import BULK_WINDOW
from .._images.settings import field_of, read_json, settings_folder
from .tls import tls_context

_DEFAULT_HOST = "unix:///var/run/docker.sock"
# A Unix socket's buffer does not grow as TCP's does, and a small one slows a large write.
_SEND_BUFFER = BULK_WINDOW // 2  # Linux doubles it, up to its limit net.core.wmem_max.

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Endpoint:
    host: str
    tls_folder: str | None = None
    """Holds ca.pem, cert.pem and key.pem, each optional. None means no TLS."""
    verify: bool = True
    product: str = "Docker"
    """For messages. In lower case, it is the engine's command."""

    async def dial(self) -> Streams:
        """Raises OSError, or ValueError for a malformed address."""
        scheme, separator, address = self.host.partition("://")
        if scheme == "unix":
            reader, writer = await asyncio.open_unix_connection(address, limit=READ_SIZE)
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER
            )
            return reader, writer
        if scheme == "ssh":
            return await self._dial_ssh()
        if separator and scheme != "tcp":
            raise ValueError("its address must begin with unix://, tcp:// or ssh://")
        url = urlsplit(self.host if separator else f"tcp://{self.host}")
        tls = (
            None
            if self.tls_folder is None
            else await asyncio.to_thread(tls_context, self.tls_folder, self.verify)
        )
        port = url.port or (2376 if tls else 2375)
        return await asyncio.open_connection(
            url.hostname or "localhost", port, ssl=tls, limit=READ_SIZE
        )

    async def _dial_ssh(self) -> Streams:
        url = urlsplit(self.host)
        command = ["ssh", "-T", "-o", "BatchMode=yes"]
        command += ["-l", url.username] if url.username else []
        command += ["-p", str(url.port)] if url.port else []
        command += ["--", url.hostname or "", "docker"]
        if url.path.strip("/"):
            command += ["--host", shlex.quote(f"unix://{url.path}")]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ssh = subprocess.Popen(
                [*command, "system", "dial-stdio"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            # It exits when our end closes, and must then be reaped.
            threading.Thread(target=ssh.wait, name="anyruntime-ssh", daemon=True).start()
            return await asyncio.open_unix_connection(sock=ours.dup(), limit=READ_SIZE)


def find_endpoint(host: str | None = None, context: str | None = None) -> Endpoint:
    env = os.environ
    folder = settings_folder()
    if not context:
        host = host or env.get("DOCKER_HOST", "").strip()
    if not context and not host:
        context = env.get("DOCKER_CONTEXT") or field_of(
            read_json(folder / "config.json"), "currentContext", str
        )
    if context and context != "default":
        return _context_endpoint(folder, context)
    verify = bool(env.get("DOCKER_TLS_VERIFY"))
    if verify or env.get("DOCKER_TLS"):
        certificates = os.path.abspath(env.get("DOCKER_CERT_PATH") or folder)
        return Endpoint(host or "tcp://localhost:2376", certificates, verify)
    return Endpoint(host or _DEFAULT_HOST)


def _context_endpoint(folder: Path, name: str) -> Endpoint:
    key = hashlib.sha256(os.fsencode(name)).hexdigest()
    stored = read_json(folder / "contexts" / "meta" / key / "meta.json")
    docker = stored.get("Endpoints", {}).get("docker")
    if not docker:
        raise BackendUnavailable(
            f"There is no Docker context {name!r}. See `docker context ls`, then choose another."
        )
    certificates = folder / "contexts" / "tls" / key / "docker"
    verify = not docker.get("SkipTLSVerify")
    uses_tls = certificates.is_dir() or not verify
    return Endpoint(
        docker.get("Host") or _DEFAULT_HOST, str(certificates) if uses_tls else None, verify
    )
