"""Giving a running VM the options of a container."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from .. import Result
from ..errors import StartFailed, UnsupportedOption, printable
from ..options import GIB
from ._config import PrimeConfig

_MOUNT_SHM = 'mkdir -p /dev/shm && mount -t tmpfs -o "size=$1,mode=1777,nosuid,nodev" shm /dev/shm'
_MOUNT_HOSTS = """
: >>/etc/hosts && copy=$(mktemp /tmp/hosts.XXXXXX) && chmod 644 "$copy" &&
    cat /etc/hosts >"$copy" && printf '\\n%s\\n' "$1" >>"$copy" &&
    mount -o bind "$copy" /etc/hosts && rm "$copy"
"""
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


async def apply_options(config: PrimeConfig, as_root: Callable[..., Awaitable[Result]]) -> None:
    """They are mounts, so they hold for every command and stay out of a snapshot, as on Docker."""

    async def apply(option: str, script: str, *args: str) -> str:
        result = await as_root("sh", "-c", script, "sh", *args)
        if result.ok:
            return result.stdout.strip()
        raise UnsupportedOption(
            f"Prime could not honour {option!r} in {config._origin()}: "
            f"{printable(result.stderr, 300).rstrip('.')}. "
            "Drop it, or use an image that has a root user and `mount`.",
            option,
        )

    if config.shm_gb:
        # A size of 0 would mean no limit.
        await apply("shm_gb", _MOUNT_SHM, str(max(1, round(config.shm_gb * GIB))))
    if hosts := config.extra_hosts:
        await apply("extra_hosts", _MOUNT_HOSTS, "\n".join(f"{hosts[h]}\t{h}" for h in hosts))
    if config.snapshot and config.platform:  # A restore cannot ask for an architecture.
        machine = await apply("platform", "uname -m")
        if machine != _MACHINES[str(config._arch())]:
            raise StartFailed(
                f"The snapshot {config.snapshot} is for {printable(machine, 20)}, not for "
                f"{config.platform}. Leave `platform` out."
            )
