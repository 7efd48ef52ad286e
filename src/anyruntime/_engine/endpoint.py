"""Find the engine by the rules of the `docker` command, and connect to it.

The Docker SDK's own rules differ: it drops TLS for a context that holds only a CA, and turns it
on for DOCKER_CERT_PATH alone.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import shlex
import socket
import ssl
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from .._channel.link import READ_SIZE, Streams
from .._channel.process_link import start_on_socket
from .._core.errors import BackendUnavailable, printable
from .._guest.framing import BULK_WINDOW
from .._images.settings import field_of, read_json, settings_folder

_DEFAULT_HOST = "unix:///var/run/docker.sock"
# A Unix socket's buffer does not grow as TCP's does, and a small one slows a large write.
SEND_BUFFER = BULK_WINDOW // 2  # Linux doubles it, up to its limit net.core.wmem_max.
_SETTINGS = "DOCKER_CERT_PATH or the Docker context"
# These are verification codes of OpenSSL.
_WRONG_NAME = (62, 64)
_OUT_OF_DATE = (9, 10)


@dataclass(frozen=True)
class Endpoint:
    host: str
    tls_folder: str | None = None
    """The folder holds ca.pem, cert.pem and key.pem, each optional. None turns TLS off."""
    verify: bool = True
    product: str = "Docker"
    """Messages call the engine by this name. In lower case, it is the engine's command."""

    async def dial(self) -> Streams:
        """Open a connection. It raises OSError, or ValueError for a malformed address."""
        scheme, separator, address = self.host.partition("://")
        if scheme == "unix":
            reader, writer = await asyncio.open_unix_connection(address, limit=READ_SIZE)
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER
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
            else await asyncio.to_thread(_tls_context, self.tls_folder, self.verify)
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
        command += ["system", "dial-stdio"]
        ssh, streams = await start_on_socket(command, stderr=subprocess.DEVNULL)
        # ssh exits when our end closes, and must then be reaped.
        threading.Thread(target=ssh.wait, name="anyruntime-ssh", daemon=True).start()
        return streams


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


class _TLSFileError(OSError):
    """A certificate or a key cannot be used. The message names it."""


def _files(folder: str) -> tuple[Path, Path, Path]:
    return Path(folder, "ca.pem"), Path(folder, "cert.pem"), Path(folder, "key.pem")


def _is_there(path: Path) -> bool:
    """The `ssl` module does not say which file it could not open, so each is tried first."""
    try:
        path.open("rb").close()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise _TLSFileError(f"{path} cannot be read ({error.strerror})") from None
    return True


def _tls_context(folder: str, verify: bool) -> ssl.SSLContext:
    ca, cert, key = _files(folder)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif _is_there(ca):
        try:
            context.load_verify_locations(ca)
        except ssl.SSLError:
            raise _TLSFileError(f"{ca} holds no PEM certificate") from None
    else:
        context.load_default_certs()
    if _is_there(cert) and _is_there(key):
        try:
            context.load_cert_chain(cert, key, password="")  # OpenSSL must not prompt.
        except ssl.SSLError:
            raise _TLSFileError(
                f"{cert} and {key} are not a PEM certificate and its unencrypted key"
            ) from None
    return context


def advice_on_tls(folder: str | None, error: BaseException) -> str | None:
    """Say what to do if TLS is a failure's likely cause. `folder` is the endpoint's TLS folder."""
    if folder is None:
        if "HTTP request to an HTTPS server" not in str(error):
            return None
        return "It wants TLS: set DOCKER_TLS_VERIFY=1 and DOCKER_CERT_PATH, or use a context."
    ca, cert, key = (printable(str(path)) for path in _files(folder))
    if isinstance(error, _TLSFileError):
        return f"Mend that, or change {_SETTINGS}."
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _WRONG_NAME:
            return "Put a name that its certificate holds in DOCKER_HOST or the Docker context."
        if error.verify_code in _OUT_OF_DATE:
            return f"Check this machine's clock, and renew the engine's certificate or {ca}."
        return f"Put the CA that signed its certificate in {ca}, or change {_SETTINGS}."
    reason = getattr(error, "reason", None) or ""
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG"):
        return "It speaks plain HTTP: unset DOCKER_TLS_VERIFY and DOCKER_TLS, or change the port."
    # In TLS 1.3 a client is refused after the handshake, and a reset may overtake the alert.
    if isinstance(error, ssl.SSLError | ConnectionResetError | BrokenPipeError):
        if missing := [path for path in (cert, key) if not os.path.exists(path)]:
            return f"If it wants a client certificate, add {' and '.join(missing)}."
        return f"Check that {cert} is in date, and signed by a CA that the engine trusts."
    return None
