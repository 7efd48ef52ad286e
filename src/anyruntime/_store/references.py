"""Read an image's name, which says where the image comes from."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from .._core.errors import ConfigError
from .._images.names import short_name, split_tag
from .._images.settings import HUB_NAMES, registry_of

REGISTRY, DAEMON, ARCHIVE, LAYOUT = "registry", "docker-daemon", "docker-archive", "oci"
DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
# These follow the OCI distribution specification.
_PART = r"[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"{_PART}(/{_PART})*")
_VERSION = re.compile(rf"\w[\w.-]{{0,127}}|{DIGEST}", re.ASCII)
_HOST = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(:\d{1,5})?", re.ASCII)


@dataclass(frozen=True)
class Reference:
    kind: str
    place: str
    """This is a registry's host, an absolute path, or the name that an engine knows."""
    repository: str = ""
    version: str = ""
    """This is a tag or a digest. For a path it picks one of several images, and may be empty."""

    @property
    def name(self) -> str:
        """Every spelling of a name comes to this one."""
        if self.kind != REGISTRY:
            return f"{self.kind}:{self.place}{self.version and ':'}{self.version}"
        path = self.repository
        if self.place == HUB_NAMES[0] and path.count("/") == 1:
            path = path.removeprefix("library/")
        if self.place != HUB_NAMES[0] or registry_of(path) != HUB_NAMES[0]:
            path = f"{self.place}/{self.repository}"
        name = f"{path}{'@' if ':' in self.version else ':'}{self.version}"
        return f"{self.place}/{name}" if path in (DAEMON, ARCHIVE, LAYOUT) else name

    def stamp(self) -> str | None:
        """Return a text that changes with the image's file, or None if it comes from no file."""
        if self.kind not in (ARCHIVE, LAYOUT):
            return None
        try:
            is_folder = os.path.isdir(self.place)
            status = os.stat(f"{self.place}/index.json" if is_folder else self.place)
        except OSError:
            return "unreadable"
        return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def parse_reference(text: str) -> Reference:
    """Raises ConfigError. A relative path starts from the current folder."""
    text = text.strip()
    prefix, colon, rest = text.partition(":")
    kind, rest = prefix.lower(), rest.strip()
    if not colon or kind not in (DAEMON, ARCHIVE, LAYOUT):
        return _in_registry(text)
    if not rest or not rest.isprintable() or (kind != DAEMON and rest.startswith(":")):
        what = "an image's name" if kind == DAEMON else "a path"
        raise ConfigError(f"{text!r} is not an image name: {what} must follow '{kind}:'.")
    if kind == DAEMON:
        _in_registry(rest)
        return Reference(kind, short_name(rest))
    path = os.path.expanduser(rest)
    # A path may hold colons itself, so the longest one that exists is meant.
    ends = [len(path), *(at for at in reversed(range(len(path))) if path[at] == ":")]
    end = next((at for at in ends if os.path.exists(path[:at])), ends[-1])
    return Reference(kind, os.path.abspath(path[:end]), version=path[end + 1 :])


def _in_registry(text: str) -> Reference:
    path, version = split_tag(text)
    host = registry_of(path)
    repository = path.removeprefix(f"{host}/")
    if host.lower() in HUB_NAMES:
        host, repository = (
            HUB_NAMES[0],
            repository if "/" in repository else f"library/{repository}",
        )
    is_valid = len(text) <= 512 and _HOST.fullmatch(host) and _REPOSITORY.fullmatch(repository)
    if not (is_valid and _VERSION.fullmatch(version) and ("@" in text) == (":" in version)):
        hint = "" if repository == repository.lower() else " A repository's name is in lower case."
        raise ConfigError(
            f"{text!r} is not an image name such as 'python:3.12-slim', 'docker-daemon:NAME', "
            f"'docker-archive:PATH' or 'oci:PATH'.{hint}"
        )
    return Reference(REGISTRY, host, repository, version)
