"""Find the parts of an interpreted project that reach the host, and so need `trust=True`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import ip_network
from itertools import islice
from pathlib import Path
from typing import Any

from .._core.policy import is_public

_LONGEST_PATH = 4095
Table = dict[str, Any]

_SERVICE_KEYS = (
    *("privileged", "cap_add", "devices", "device_cgroup_rules", "gpus", "cgroup_parent"),
    *("runtime", "use_api_socket", "external_links", "credential_spec", "oom_kill_disable"),
    "annotations",
)
_BUILD_KEYS = ("privileged", "entitlements", "ssh", "cache_from", "cache_to", "tags")
_OWN_NAMESPACES = {
    "network_mode": "|none|service:.*",
    **dict.fromkeys(
        ("pid", "ipc", "uts", "userns_mode", "cgroup"), "|none|private|shareable|service:.*"
    ),
}
_LOCAL_LOG_DRIVERS = ("json-file", "local", "none")
# The others relabel the host's files, or let a mount below the bind be writable.
_HARMLESS_BIND_OPTIONS = ("private", "rprivate", "enabled", "disabled", "readonly")


class Outside(str):
    """This is the type of each finding about a path that `readable` could allow."""


def outside(what: str) -> Outside:
    return Outside(f"{what} outside the project")


@dataclass(frozen=True)
class Folders:
    """A project may write to its `own` folder, and may only read the `readable` ones."""

    own: Path
    readable: tuple[Path, ...] = ()

    def may_write(self, path: str | Path) -> bool:
        return _is_inside(path, self.own)

    def may_read(self, path: str | Path) -> bool:
        return _is_inside(path, self.own, *self.readable)

    def gaps_in_read_only(self, source: str) -> Iterator[str]:
        """Say how a read-only bind of `source` would still let a service change the host."""
        own = os.path.realpath(self.own)
        for real in _destinations(source):
            if not os.path.exists(real):
                yield "does not exist, and the engine would create it"
                continue
            # Engines before 25 leave these writable.
            for point in _writable_mount_points():
                if Path(real) in point.parents and not point.is_relative_to(own):
                    yield f"holds the writable mount {point}"
            try:
                for path in _special_files(real, skipped=own):
                    yield f"exposes the socket, pipe or device {path}"
            except OSError as error:
                yield f"cannot be searched for sockets ({error.strerror}: {error.filename})"


def spellings(path: str | Path) -> set[str]:
    """Compose and the engine drop "link/.." from some paths, where the kernel follows the link."""
    return {os.fspath(path), os.path.normpath(path)}


def _destinations(path: str | Path) -> set[str]:
    return {os.path.realpath(spelling) for spelling in spellings(path)}


def _is_inside(path: str | Path, *folders: Path) -> bool:
    if len(os.fspath(path)) > _LONGEST_PATH:  # It cannot be opened, and is slow to resolve.
        return False
    roots = [os.path.realpath(folder) for folder in folders]
    return all(any(map(Path(real).is_relative_to, roots)) for real in _destinations(path))


def _special_files(path: str, skipped: str) -> Iterator[str]:
    """Links are passed over, as in a container they lead to the container's own files."""
    if not os.path.isdir(path):
        yield from [] if os.path.isfile(path) else [path]
        return
    pending = [path]
    while pending:
        if (folder := pending.pop()) == skipped:
            continue
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.is_symlink()]
        pending += (entry.path for entry in entries if entry.is_dir())
        yield from (entry.path for entry in entries if not (entry.is_dir() or entry.is_file()))


def _writable_mount_points() -> Iterator[Path]:
    """Only Linux lists its mounts. Elsewhere the engine's VM sees a shared folder as one mount."""
    if not (table := Path("/proc/self/mounts")).exists():
        return
    for line in table.read_bytes().splitlines():
        _, point, _, options, *_ = line.split(b" ")
        if b"rw" in options.split(b","):
            unescaped = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)
            yield Path(os.fsdecode(unescaped))


def reaching_the_host(model: Table, folders: Folders) -> Iterator[str]:
    for name, service in model["services"].items():
        yield from _under(f"services.{name}", _in_service(service, folders))
        if "host-gateway" in str(service.get("extra_hosts")) and _has_egress(service, model):
            yield f"services.{name}.extra_hosts: host-gateway, on a network that is not internal"
    for name, network in model.get("networks", {}).items():
        yield from _under(f"networks.{name}", _in_network(network))
    for kind in ("volumes", "secrets", "configs"):
        for name, entry in model.get(kind, {}).items():
            found = _set(entry, "external", "driver_opts")
            found += ["driver"] * (entry.get("driver", "local") != "local")
            if "file" in entry:  # Compose binds it.
                found += _in_bind("file", {"source": entry["file"], "read_only": True}, folders)
            yield from _under(f"{kind}.{name}", found)
    yield from _replaceable_binds(model)


def _under(key: str, findings: Iterable[str]) -> Iterator[str]:
    """Put a key in front of each finding, and keep the finding's type."""
    return (type(finding)(f"{key}.{finding}") for finding in findings)


def _set(table: Table, *keys: str) -> list[str]:
    return [key for key in keys if table.get(key)]


def _unreadable(key: str, path: str, folders: Folders) -> list[str]:
    if not os.path.isabs(path):
        return [f"{key}: {path}, which is not a plain local path"]
    return [] if folders.may_read(path) else [outside(f"{key}: {path},")]


def _in_bind(key: str, mount: Table, folders: Folders) -> Iterator[str]:
    source, options = mount.get("source", ""), mount.get("bind", {})
    if unreadable := _unreadable(key, source, folders):
        yield from unreadable
    elif folders.may_write(source):
        return
    elif not mount.get("read_only"):
        yield f"{key}: {source}, which the project may only read (add :ro, or use a named volume)"
    else:
        for option, value in options.items():
            if option != "create_host_path" and value not in _HARMLESS_BIND_OPTIONS:
                yield f"{key}: {source}, which the project may only read ({option}: {value})"
        gaps = islice(folders.gaps_in_read_only(source), 3)
        yield from (f"{key}: {source}, which {gap}" for gap in gaps)


def _has_egress(service: Table, model: Table) -> bool:
    """Return whether the service has egress. Without that, it cannot reach the host."""
    if mode := service.get("network_mode"):
        return bool(mode != "none")
    networks = (model.get("networks", {}).get(key, {}) for key in service.get("networks", ()))
    return {network.get("internal") for network in networks} != {True}


def _in_service(service: Table, folders: Folders) -> Iterator[str]:
    yield from _set(service, *_SERVICE_KEYS)
    for key, own in _OWN_NAMESPACES.items():
        if not re.fullmatch(own, mode := service.get(key, "")):
            yield f"{key}: {mode}"
    for option in service.get("security_opt", ()):
        if not re.fullmatch(r"no-new-privileges([:=]\w+)?", option):
            yield f"security_opt: {option}"
    for mount in service.get("volumes", ()):
        if mount["type"] not in ("volume", "tmpfs"):
            yield from _in_bind("volumes", mount, folders)
    for key in ("post_start", "pre_stop"):
        yield from (f"{key}.privileged" for hook in service.get(key, ()) if hook.get("privileged"))
    if any(source.startswith("container:") for source in service.get("volumes_from", ())):
        yield "volumes_from: a container outside the project"
    if service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices"):
        yield "deploy.resources.reservations.devices"
    if service.get("logging", {}).get("driver", "none") not in _LOCAL_LOG_DRIVERS:
        yield "logging.driver"
    if str(service.get("oom_score_adj")).startswith("-"):
        yield "oom_score_adj"
    # With IPv6, a container could reach the host at its bridge's link-local address.
    if any("disable_ipv6" in key for key in service.get("sysctls", ())):
        yield "sysctls: disable_ipv6"
    if any((own or {}).get("driver_opts") for own in service.get("networks", {}).values()):
        yield "networks.driver_opts"
    if build := service.get("build"):
        yield from _under("build", _in_build(build, folders))


def _in_build(build: Table, folders: Folders) -> Iterator[str]:
    yield from _set(build, *_BUILD_KEYS)
    if "host-gateway" in str(build.get("extra_hosts")):
        yield "extra_hosts: host-gateway"
    if build.get("network", "default") not in ("default", "none"):
        yield f"network: {build['network']}"
    if unreadable := _unreadable("context", build["context"], folders):
        yield from unreadable
    else:
        dockerfile = os.path.join(build["context"], build.get("dockerfile", "Dockerfile"))
        yield from _unreadable("dockerfile", dockerfile, folders)
    for context in build.get("additional_contexts", {}).values():
        if not context.startswith(("service:", "docker-image://")):
            yield from _unreadable("additional_contexts", context, folders)


def _in_network(network: Table) -> Iterator[str]:
    yield from _set(network, "external", "driver_opts", "enable_ipv6")
    if network.get("driver", "bridge") != "bridge":
        yield f"driver: {network['driver']}"
    ipam = network.get("ipam", {})
    if ipam.get("driver", "default") != "default":
        yield "ipam.driver"
    for pool in ipam.get("config", ()):
        if not _is_private_subnet(pool.get("subnet", "")):
            yield f"ipam: {pool.get('subnet')}, not a private IPv4 subnet"


def _is_private_subnet(text: str) -> bool:
    try:
        subnet = ip_network(text, strict=False)
    except ValueError:
        return False
    return subnet.version == 4 and subnet.prefixlen >= 16 and not is_public(subnet.network_address)


def _replaceable_binds(model: Table) -> Iterator[str]:
    """Find sources that a service could swap for a link to the host before they are mounted."""
    binds = [
        (f"services.{name}.volumes", source, not mount.get("read_only"))
        for name, service in model["services"].items()
        for mount in service.get("volumes", ())
        if mount["type"] == "bind"
        for source in spellings(mount["source"])
    ]
    binds += [
        (f"{kind}.{name}.file", source, False)
        for kind in ("secrets", "configs")
        for name, entry in model.get(kind, {}).items()
        if "file" in entry
        for source in spellings(entry["file"])
    ]
    writable = {os.path.realpath(source) for _, source, is_writable in binds if is_writable}
    for where, source, _ in binds:
        if writable.intersection(_folders_on_the_way(Path(source))):
            yield f"{where}: {source}, below a bind that a service can write to"


def _folders_on_the_way(path: Path, links: int = 0) -> Iterator[str]:
    """Yield every real folder in which a name is looked up while `path` is resolved."""
    real = "/"
    for name in path.absolute().parts[1:]:
        yield real
        step = os.path.join(real, name)
        if not os.path.islink(step):
            real = os.path.normpath(step)
            continue
        target, real = Path(real, os.readlink(step)), os.path.realpath(step)
        if links < 8:
            yield from _folders_on_the_way(target, links + 1)
        else:
            yield from (real, *map(str, Path(real).parents))
