"""The options that shape a container, for the configs whose backends honour them.

Each takes the forms of `docker run` and of the Docker SDK, and keeps one plain form.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping
from ipaddress import ip_address
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from .arguments import check_path
from .config import (
    DEFAULT_IMAGE,
    Amount,
    Duration,
    Image,
    Lowered,
    Roles,
    RuntimeConfig,
    SandboxPath,
)
from .errors import suggestion

T = TypeVar("T")

UNLIMITED = -1
HOST_GATEWAY = "host-gateway"

_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386"}
_ULIMITS = (
    *("as", "core", "cpu", "data", "fsize", "memlock", "msgqueue", "nice", "nofile", "nproc"),
    *("rtprio", "rttime", "sigpending", "stack"),
)
# Linux enforces neither, so the guest uses them to tell one command's processes from another's.
_RESERVED_ULIMITS = ("locks", "rss")
_TMPFS_OPTION = re.compile(
    r"r[ow]|(no)?(exec|suid|dev)|size=[1-9]\d{0,15}[kmg]?|mode=0?[0-7]{3,4}|[ug]id=\d{1,10}"
    r"|nr_inodes=[1-9]\d{0,15}[kmg]?|(no|rel|strict)atime",
    re.ASCII,
)


def normal_platform(text: str) -> str:
    """Spell a platform as `linux/ARCH[/VARIANT]`. Raises ValueError for any other system."""
    found = re.fullmatch(r"(?:linux/)?([a-z0-9_-]+)(/v\d[\d.]*)?", text.strip().lower())
    if not found or found[1] in ("linux", "windows", "darwin"):
        raise ValueError(f"{text!r} is not a Linux platform such as 'linux/amd64'")
    platform = f"linux/{_ARCHITECTURES.get(found[1], found[1])}{found[2] or ''}"
    return {"linux/arm64/v8": "linux/arm64", "linux/amd64/v1": "linux/amd64"}.get(
        platform, platform
    )


def _pairs(value: object, separator: str) -> list[tuple[str, Any]]:
    """Take a table as it is, and split each text of a list at its first separator."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str) for item in items):
            raise ValueError("must be a table, or a list of texts")
        pairs = [(*re.split(separator, str(item), maxsplit=1), "")[:2] for item in items]
    return [(check_path(key, "A key").strip(), item) for key, item in pairs]


def _table(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    table: dict[str, T] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"names {key!r} twice")
        table[key] = value
    return table


def _tmpfs(value: object) -> dict[str, str]:
    return _table((_mount_point(path), _tmpfs_options(text)) for path, text in _pairs(value, ":"))


def _mount_point(path: str) -> str:
    normal = "/" + posixpath.normpath(path).lstrip("/")
    if not path.startswith("/") or normal == "/":
        raise ValueError(f"{path!r} must be an absolute path other than /")
    return normal


def _tmpfs_options(text: object) -> str:
    if not isinstance(text, str | None):
        raise ValueError(f"{text!r} must be mount options, as in 'size=64m'")
    options = [option for option in re.sub(r"\s", "", text or "").lower().split(",") if option]
    options = [re.sub(r"^(size=\d+[kmg])i?b$", r"\1", option) for option in options]
    for option in options:
        if not _TMPFS_OPTION.fullmatch(option):
            raise ValueError(f"{option!r} is not a mount option such as 'size=64m' or 'mode=700'")
    return ",".join(options)


def parse_tmpfs_options(text: str) -> dict[str, str]:
    """Each option of a `tmpfs` entry, and its value if it has one. A size is given in bytes."""
    options = dict(option.partition("=")[::2] for option in text.split(",") if option)
    if size := options.get("size"):
        unit = 1024 ** ("kmg".find(size[-1]) + 1)
        options["size"] = str(int(size.rstrip("kmg")) * unit)
    return options


def _ulimits(value: object) -> dict[str, tuple[int, int]]:
    return _table((_ulimit_name(name), _limits(given)) for name, given in _pairs(value, "="))


def _ulimit_name(text: str) -> str:
    name = text.lower()
    if name in _RESERVED_ULIMITS:
        raise ValueError(f"Linux does not enforce {name!r}; leave it out")
    if name not in _ULIMITS:
        raise ValueError(f"there is no limit {text!r}. {suggestion(name, list(_ULIMITS))}")
    return name


def _limits(given: object) -> tuple[int, int]:
    if isinstance(given, Mapping):
        named = {str(key).strip().lower(): limit for key, limit in given.items()}
        parts = [named["soft"], named["hard"]] if named.keys() == {"soft", "hard"} else []
    else:
        parts = list(given) if isinstance(given, list | tuple) else str(given).split(":")
    words = [str(part).strip().lower().replace("unlimited", "-1") for part in parts]
    if len(words) not in (1, 2) or not all(re.fullmatch(r"-1|[0-9]{1,18}", w) for w in words):
        raise ValueError(f"{given!r} must be a whole number, or soft and hard as in '1024:4096'")
    soft, hard = int(words[0]), int(words[-1])
    if hard != UNLIMITED and not 0 <= soft <= hard:
        raise ValueError(f"the soft limit of {given!r} is above the hard one")
    return soft, hard


def _extra_hosts(value: object) -> dict[str, str]:
    return _table((_host_name(name), _address(given)) for name, given in _pairs(value, "[=:]"))


def _host_name(name: str) -> str:
    if len(name) > 253 or not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", name, re.ASCII):
        raise ValueError(f"{name!r} is not a host name")
    return name.lower()


def _address(given: object) -> str:
    text = str(given).strip().lower().removeprefix("[").removesuffix("]")
    if "%" in text:  # Python takes any text at all for the zone of an IPv6 address.
        raise ValueError(f"{text!r} must be an address with no zone")
    return text if text == HOST_GATEWAY else str(ip_address(text))


Platform = Annotated[str, Lowered, AfterValidator(normal_platform)]
"""As in "linux/arm64"."""
Tmpfs = Annotated[dict[str, str], BeforeValidator(_tmpfs)]
"""Each path, and its mount options."""
Ulimits = Annotated[dict[str, tuple[int, int]], BeforeValidator(_ulimits)]
"""Each limit's name, and its soft and hard values."""
ExtraHosts = Annotated[dict[str, str], BeforeValidator(_extra_hosts)]
"""Each host name, and its address or "host-gateway"."""


class ImageOptions(RuntimeConfig):
    """These are the options of any backend that starts an image, in a container or in a VM."""

    _roles: ClassVar[Roles] = {"task": ("fallback_workdir",)}

    guest_image: Image = DEFAULT_IMAGE
    fallback_workdir: SandboxPath = "/app"
    platform: Platform | None = None
    shm_gb: Amount | None = None
    extra_hosts: ExtraHosts = Field(default_factory=dict)


class ContainerOptions(ImageOptions):
    """These are the options of any backend that pulls an image and runs it in a container."""

    pull: Annotated[Literal["missing", "never"], Lowered] = "missing"
    pull_timeout: Duration = 1800.0
    tmpfs: Tmpfs = Field(default_factory=dict)
    ulimits: Ulimits = Field(default_factory=dict)
    read_only: bool = False


def overlaid(base: Any, overlay: Any) -> Any:
    """Tables merge by key, and lists of named tables by name. Anything else is replaced."""
    if isinstance(base, Mapping) and isinstance(overlay, Mapping):
        return {**base, **{key: overlaid(base.get(key), value) for key, value in overlay.items()}}
    if _are_named(base) and _are_named(overlay):
        by_name = ({item["name"]: item for item in items} for items in (base, overlay))
        return list(overlaid(*by_name).values())
    return overlay


def _are_named(items: object) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, Mapping) and isinstance(item.get("name"), str) for item in items
    )
