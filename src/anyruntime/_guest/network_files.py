"""What a restricted network adds to a sandbox's files.

Every change is marked in the file itself, so that any guest can undo it, and so that what commands
have written meanwhile stays. A file that cannot be changed is left as it is.
"""

from __future__ import annotations

import os

from . import resolver
from .regular import open_regular, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# Debian gives this address to a machine that has no other.
OWN_ADDRESS = "127.0.1.1"
_HOSTS = "/etc/hosts"
_BEGIN = b"# anyruntime: begin. This goes when the network opens.\n"
_END = b"# anyruntime: end\n"
_DISABLED = b"# anyruntime: "
_LARGEST_FILE = 1024 * 1024


def _read(path: str) -> bytes:
    fd = open_regular(path, os.O_RDONLY)
    try:
        if os.fstat(fd).st_size > _LARGEST_FILE:
            raise OSError
        return os.pread(fd, _LARGEST_FILE, 0)
    finally:
        os.close(fd)


def _addresses(hosts: bytes, name: str) -> list[str]:
    wanted = os.fsencode(name).lower()
    rows = (line.partition(b"#")[0].lower().split() for line in hosts.splitlines())
    return [row[0].decode("latin-1") for row in rows if wanted in row[1:]]


def addresses_in_hosts(name: str) -> list[str]:
    try:
        return _addresses(_read(_HOSTS), name)
    except OSError:
        return []


def _block(*lines: str) -> bytes:
    return _BEGIN + os.fsencode("".join(line + "\n" for line in lines)) + _END if lines else b""


def _original(content: bytes) -> bytes:
    before, _, rest = content.partition(_BEGIN)
    _, end, after = rest.partition(_END)
    return (before + after if end else content).replace(_DISABLED + b"nameserver", b"nameserver")


def _overwrite(fd: int, old: bytes, new: bytes) -> None:
    """Rewrite a mounted file in place. It grows first, so that a full disk harms nothing."""
    try:
        os.lseek(fd, len(old), os.SEEK_SET)
        write_all(fd, new[len(old) :])
    except OSError:
        os.ftruncate(fd, len(old))
        raise
    os.pwrite(fd, new, 0)
    os.ftruncate(fd, len(new))


class NetworkFiles:
    def __init__(self, mounts: list[str]) -> None:
        """Nothing at or below `mounts` is touched, as it may be a file of the engine's host."""
        self._mounts = tuple(os.path.realpath(path).rstrip("/") + "/" for path in mounts)

    def _is_ours(self, path: str) -> bool:
        return os.path.realpath(path) == path and not (path + "/").startswith(self._mounts)

    def _edit(self, path: str, change: Callable[[bytes], bytes]) -> bool:
        """`change` is given the content without our earlier changes. Returns whether it could."""
        if not self._is_ours(path):
            return False
        try:
            old = _read(path)
            new = change(_original(old))
            if new != old:
                fd = open_regular(path, os.O_WRONLY | os.O_NOFOLLOW)
                try:
                    _overwrite(fd, old, new)
                finally:
                    os.close(fd)
        except OSError:
            return False
        return True

    def _drop_in(self, path: str, lines: list[str], mode: int = 0o644) -> None:
        """Write or remove a file of our own. Its folder exists only if its program does."""
        temporary = path + "~"  # All of these programs skip such a name.
        try:
            if lines and self._is_ours(path):
                fd = open_regular(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
                try:
                    write_all(fd, _block(*lines))
                    os.rename(temporary, path)
                except OSError:
                    os.unlink(temporary)
                finally:
                    os.close(fd)
            elif self._is_ours(path):
                os.unlink(path)
        except OSError:
            pass

    def set_hostname(self, is_wanted: bool) -> None:
        """Give the hostname a loopback address, as its own has gone with the interface."""
        name = os.uname()[1]

        def change(hosts: bytes) -> bytes:
            is_on_loopback = any(text.startswith("127.") for text in _addresses(hosts, name))
            is_missing = is_wanted and not is_on_loopback
            return _block(OWN_ADDRESS + " " + name) + hosts if is_missing else hosts

        self._edit(_HOSTS, change)

    def set_resolver(self, is_wanted: bool, is_listening: bool, keeps_engines: bool) -> bool:
        """Where nothing listens, glibc gives up on the refusal, and musl on the timeout."""

        def change(content: bytes) -> bytes:
            lines = content.splitlines(True)
            servers = [line.split()[-1] for line in lines if line.startswith(b"nameserver")]
            first = servers[0].decode("latin-1") if servers else ""
            is_the_sandboxes = first.startswith("127.") and first != resolver.ENGINES_ADDRESS
            if not is_wanted or is_the_sandboxes or (keeps_engines and not is_listening):
                return content
            options = [] if is_listening else ["options timeout:0 attempts:1"]
            prefix = b"" if keeps_engines else _DISABLED
            rest = (prefix + line if line.startswith(b"nameserver") else line for line in lines)
            return _block("nameserver " + resolver.ADDRESS, *options) + b"".join(rest)

        return self._edit("/etc/resolv.conf", change)

    def set_proxy(self, variables: dict[str, str]) -> None:
        """Name the proxy for programs that lose its variables under sudo, a login or cron."""
        pairs = sorted(variables.items())
        names = " ".join(name for name, _ in pairs)
        kept = [f'Defaults env_keep += "{names}"'] if pairs else []
        self._drop_in("/etc/sudoers.d/anyruntime-proxy", kept, 0o440)
        exports = [f'export {name}="${{{name}-{value}}}"' for name, value in pairs]
        self._drop_in("/etc/profile.d/anyruntime-proxy.sh", exports)
        for_apt = [
            f'Acquire::{scheme}::Proxy "{variables[scheme + "_proxy"]}";'
            for scheme in ("http", "https")
            if scheme + "_proxy" in variables
        ]
        self._drop_in("/etc/apt/apt.conf.d/00anyruntime-proxy", for_apt)
        assignments = _block(*(f"{name}={value}" for name, value in pairs))
        self._edit("/etc/environment", lambda content: assignments + content)
