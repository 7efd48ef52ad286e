"""The sandbox as the target of an install: its folder for installs, and its Pythons."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .._core.capabilities import Capability
from .._core.errors import InstallFailed, SandboxError, Unsupported, printable
from .._core.runtime import Runtime
from .._core.tasks import uninterrupted

_OLDEST_PYTHON = (3, 8)
_CLEAN_UP_TIMEOUT = 30.0
# uv has a manylinux platform for each of these versions of glibc 2.
_GLIBC_MINORS = (17, 28, *range(31, 41))
_MACHINES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}

# This sets $folder, given the workdir and whether the file system is the sandbox's own. The user
# must own the folder, or another could swap what is in it. /tmp comes late, as it may be small.
FIND_FOLDER = """
workdir=$1 image_path=$PATH
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH
name=anyruntime-$(id -u)
umask 022
can_run_programs() {
    mounted= options=
    [ ! -r /proc/mounts ] || while read -r _ point _ flags _; do
        case $folder/ in "${point%/}"/*)
            [ ${#point} -lt ${#mounted} ] || mounted=$point options=,$flags,
        esac
    done </proc/mounts
    case $options in *,noexec,*) return 1 ;; esac
}
for parent in ${2:+/var/lib /var/tmp} "$HOME/.cache" "${TMPDIR:-/tmp}" ${2:+/dev/shm} ""; do
    [ "$parent" ] || exit 3
    folder=$parent/$name
    case $folder in "$workdir"/*) continue ;; /*) ;; *) continue ;; esac
    mkdir -p "$folder" 2>/dev/null && [ -O "$folder" ] && [ ! -L "$folder" ] && [ -w "$folder" ] &&
        can_run_programs && break
done
"""
# With $5, we are root on behalf of a caller who may not be. So we run no Python that another user
# could have replaced.
_INSPECT = f"""{FIND_FOLDER}
printf '%s\\n' "folder $folder" "machine $(uname -m)"
cd "$folder" && printf 'program %s\\n' */bin/*
is_roots() {{
    case ${{1##*/}} in python*) ;; *) return 1 ;; esac
    while [ "${{1%/*}}" ]; do set -- "${{1%/*}}" "$@"; done
    others=$(find "$@" -maxdepth 0 '(' ! -user 0 -o -perm /022 ')') && [ -z "$others" ]
}}
tasks=$(PATH=$image_path; command -v python3 || command -v python)
if [ -z "$5" ]; then
    PATH=$image_path "$tasks" -E -S -c "$3"
elif [ "$tasks" ]; then
    tasks=$(readlink -f "$tasks") && is_roots "$tasks" && "$tasks" -E -S -c "$3" || echo doubt
fi 2>/dev/null
for python in "$4" "$folder"/python-*/bin/python; do "$python" -E -S -c "$3" 2>/dev/null; done
exit 0
"""
# The caller's variables must not have root load anything.
_UNSET_FOR_ROOT = dict.fromkeys(
    ("LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT", "BASH_ENV", "ENV"), ""
)


@cache
def program(name: str) -> str:
    """Return the text of a program in in_sandbox/."""
    return (Path(__file__).with_name("in_sandbox") / f"{name}.py").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Python:
    path: str
    version: tuple[int, ...]
    platform: str
    """This is uv's name for the platform, or empty if no wheels are made for it."""

    def __str__(self) -> str:
        return f"Python {self.release} on {self.platform or 'an unusual platform'}"

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def is_usable(self) -> bool:
        return bool(self.platform) and self.version >= _OLDEST_PYTHON

    def as_uv_options(self) -> list[str]:
        target = [f"--python-version={self.release}", f"--python-platform={self.platform}"]
        return [*target, "--only-binary=:all:"]

    @classmethod
    def parse(cls, line: str) -> Python | None:
        """Read what describe.py printed. Only numbers and known names reach uv's command line."""
        with suppress(ValueError, KeyError, TypeError, RecursionError, OverflowError):
            facts = json.loads(line)
            machine = _MACHINES.get(facts["machine"]) if facts["is_usual"] else None
            platform = _platform(facts["system"], facts["glibc"]) if machine else ""
            major, minor, patch = (int(number) % 1000 for number in facts["version"])
            if isinstance(facts["path"], str) and facts["path"].startswith("/"):
                return cls(
                    facts["path"], (major, minor, patch), platform and f"{machine}-{platform}"
                )
        return None


def _platform(system: str, glibc: str) -> str:
    if system == "darwin":
        return "apple-darwin"
    if not (match := re.match(r"glibc 2\.(\d+)", glibc)):
        return "unknown-linux-musl" if system == "linux" else ""
    return max((f"manylinux_2_{m}" for m in _GLIBC_MINORS if m <= int(match[1])), default="")


class _UnsafePython(InstallFailed):
    """A user other than root could have replaced the Python, so root must not run it."""


@dataclass(frozen=True)
class Target:
    installer: Runtime
    """It runs as root if it can, so that users share installs and none can change them."""
    is_root: bool
    folder: str
    machine: str
    pythons: list[Python]
    programs: dict[str, set[str]]
    """These are the programs of each install, by the name of its folder."""

    @classmethod
    async def inspect(cls, rt: Runtime) -> Target:
        if Capability.USER_SWITCHING in rt.capabilities:
            with suppress(Unsupported, _UnsafePython):
                return await cls._inspect(rt.bind(user=0, cwd="/", env=_UNSET_FOR_ROOT), True)
        return await cls._inspect(rt.bind(cwd="/"), False)

    async def inspect_again(self) -> Target:
        return await self._inspect(self.installer, self.is_root)

    @classmethod
    async def _inspect(cls, rt: Runtime, is_root: bool) -> Target:
        # A backend with no images sees the harness's files, and so its Python.
        own = "" if Capability.TASK_IMAGES in rt.capabilities else os.path.realpath(sys.executable)
        text = await in_folder(rt, _INSPECT, program("describe"), own, "yes" * is_root)
        lines = [line.partition(" ")[::2] for line in text.split("\n")]
        if "doubt" in (facts := dict(lines)) and is_root:
            raise _UnsafePython("The sandbox's python3 was replaced during the install. Try again.")
        programs: dict[str, set[str]] = {}
        for name, _, file in (path.partition("/bin/") for key, path in lines if key == "program"):
            programs.setdefault(name, set()).add(file)
        pythons = (Python.parse(line) for key, line in lines if key == "python")
        machine = printable(facts.get("machine", ""), 20)
        return cls(
            rt, is_root, facts.get("folder", ""), machine, [*filter(None, pythons)], programs
        )

    @asynccontextmanager
    async def draft(self) -> AsyncIterator[str]:
        """Yield a new path in the sandbox, so no attempt spoils the next. A failure removes it."""
        draft = f"{self.folder}/.draft-{os.urandom(8).hex()}"
        try:
            yield draft
        except BaseException:
            with suppress(SandboxError, OSError):
                removal = ["/bin/rm", "-rf", draft, f"{draft}.zip"]
                await uninterrupted(self.installer.run(removal, timeout=_CLEAN_UP_TIMEOUT))
            raise


async def in_folder(rt: Runtime, script: str, *args: str, input: str | None = None) -> str:
    """Run a script that begins with FIND_FOLDER, and return what it prints."""
    is_isolated = "yes" if Capability.TASK_IMAGES in rt.capabilities else ""
    argv = ["/bin/sh", "-c", script, "sh", rt.workdir.rstrip("/") or "/", is_isolated, *args]
    result = await rt.run(argv, cwd="/", input=input)
    if result.exit_code == 127:
        raise InstallFailed(f"Sandbox {rt.name} has no /bin/sh. Use an image that has one.")
    if not result.ok:
        raise InstallFailed(
            f"Sandbox {rt.name} has no room outside its workdir where its user can write and run "
            "programs. Make /var/tmp writable, as `tmpfs` does, or free some space. "
            f"{printable(result.stderr, 300)}".strip()
        )
    return result.stdout
