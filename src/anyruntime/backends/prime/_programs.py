"""The few lines of bash and Python that start the guest in a VM. This is free of I/O.

Root later runs a Python to reach the guest. Commands may delete the image's, or give it to another
user, so that is a copy which is made before any of them runs.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter, ValidationError

from .. import GuestPython, HostedRuntime

_ROOTS_FOLDER, _USERS_FOLDER = "/var/lib/.anyruntime", "/var/tmp/.anyruntime"
# An image's own values may name files that another user can write to.
SAFE_ENV = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    **dict.fromkeys(("BASH_ENV", "LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT"), ""),
}
_MARK = "anyruntime-survey"
# Only bash's own commands are needed. `id` tells whether the group is the account's usual one.
SURVEY = f"""
usual_gid() (PATH=/usr/bin:/bin; id -g "$(id -un)")
printf '\\0{_MARK}\\0%s\\0%s\\0%s\\0%s\\0' "$EUID" "$GROUPS" "$(usual_gid)" "$PWD"
while IFS= read -rd '' pair; do printf '%s\\0' "$pair"; done </proc/$$/environ
"""
_CANNOT_LOOK = "( -d /var/lib && ! -x /var/lib || -d /var && ! -x /var )"
WHO = f"""
seen=no; [[ {_CANNOT_LOOK} ]] && seen=unknown; [[ -e {_ROOTS_FOLDER} ]] && seen=yes
[[ $seen = unknown && -O {_USERS_FOLDER} ]] && seen=own
echo "anyruntime-root-guest $seen {_MARK} $EUID"
"""
PREAMBLE = rb"[^\0]*"
"""bash may print anything as it starts, if the image sets BASH_ENV."""

# The first release kept the input and output of commands here, and its snapshots hold them.
_CLEAR = """
for old in {/var/lib,/var/tmp,/tmp}/anyruntime-*; do
    [[ ! -O $old || ! -f $old/helper || ! -d $old/killed ]] || rm -rf "$old" || exit
done
"""
_NEW_FOLDER = "rm -rf {folder} && mkdir -p {folder} && chmod 700 {folder} || exit\n"
_KEPT_FOLDER = """
[[ -O {folder} && -e {folder}/loader ]] || {{ echo "the snapshot has no copy of one" >&2; exit 1; }}
rm -f {folder}/exit
"""
# The guest must outlive the process that the platform has started. Its parent notes how it ends.
_PRELUDE = """
import os
copy = {copy!a}
if copy and not os.fork():
    exec(copy)
    os._exit(0)
if copy and os.wait()[1]:
    os._exit(1)
exec({hiding!a})
if os.fork():
    os._exit(os.wait()[1] and 1)
os.setsid()
if os.fork():
    os.closerange(0, 3)
    status = os.wait()[1]
    with open({exit_file!a}, "w") as file:
        file.write(str(128 + status % 128 if status % 128 else status >> 8))
    os._exit(0)
os.write(1, b"\\0")
"""


@dataclass(frozen=True)
class Survey:
    """What the platform gives a command for which no user or folder is named."""

    uid: int
    user: str
    workdir: str | None
    env: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Survey | None:
        fields = text.partition(f"\0{_MARK}\0")[2].split("\0")
        if len(fields) < 5 or not all(re.fullmatch("[0-9]{1,10}", id) for id in fields[:2]):
            return None
        uid, gid, usual_gid, folder, *pairs = fields
        env = dict(pair.partition("=")[::2] for pair in pairs if "=" in pair[1:])
        is_chosen = folder.startswith("/") and folder not in ("/", env.get("HOME"))
        user = uid if gid == usual_gid else f"{uid}:{gid}"
        return cls(int(uid), user, folder if is_chosen else None, env)

    def own_values(self) -> dict[str, str]:
        """Return what a survey of a snapshot cannot trust the platform to give again."""
        overridden = {name: text for name, text in self.env.items() if name in SAFE_ENV}
        return overridden | {"PWD": self.workdir or ""}

    def with_own_values(self, stored: dict[str, str]) -> Survey:
        """Undo SAFE_ENV, given the `own_values` of the image's first survey."""
        env = {name: text for name, text in self.env.items() if name not in SAFE_ENV} | stored
        return replace(self, workdir=env.pop("PWD", "") or None, env=env)


def parse_stored(text: str) -> dict[str, str] | None:
    with suppress(ValidationError):
        return TypeAdapter(dict[str, str]).validate_json(text)
    return None


@dataclass(frozen=True, kw_only=True)
class Who:
    """What WHO has found out."""

    is_root: bool
    root_guest: str = "no"
    """Whether a guest has run as root on this disk: "yes" or "no". If this user cannot look, it is
    "own" where the user has a guest's folder of its own, and otherwise "unknown"."""

    @classmethod
    def parse(cls, text: str) -> Who | None:
        if not (said := re.search(rf" (yes|no|unknown|own) {_MARK} ([0-9]+)\n\Z", text)):
            return None
        return cls(is_root=said[2] == "0", root_guest=said[1])


@dataclass(frozen=True)
class Launcher:
    """Builds the commands that run as the guest's user."""

    is_root: bool
    account: str | None
    """The platform is asked for this user, if its default is not the guest's."""

    @property
    def folder(self) -> str:
        return _ROOTS_FOLDER if self.is_root else _USERS_FOLDER

    @property
    def exit_file(self) -> str:
        return f"{self.folder}/exit"

    def python(self, python_args: Sequence[str]) -> str:
        at = self.folder
        argv = f"{at}/loader", "--library-path", f"{at}/shared", f"{at}/bin/guest"
        return shlex.join((*argv, *python_args))

    def ask(self, python_args: Sequence[str]) -> str:
        """With no copy of Python, nobody can reach the guest again, so it counts as ended.

        bash's own 127 would not show that, as the loader also gives it when memory is short.
        A user who cannot look in /var/lib may have been taken for the guest's by mistake, so a
        missing copy then proves nothing.
        """
        may_have_copy = f"[[ -e {self.folder}/loader || {_CANNOT_LOOK} ]]"
        return f"{may_have_copy} || exit {HostedRuntime.NO_GUEST}; {self.python(python_args)}"

    def show_exit(self, ask_args: Sequence[str]) -> str:
        """It prints the guest's exit code, if that is known, and exits as `ask_args` do."""
        return (
            f"{self.python(ask_args)}; asked=$?; [[ -s {self.exit_file} ]] || sleep 0.2; "
            f'read -r code <{self.exit_file}; printf %s "$code"; exit $asked'
        )

    def show_stored(self) -> str:
        return f"[[ -O {self.folder} ]] && cat {self.folder}/variables-v1"

    def start(
        self, python_args: Sequence[str], survey: Survey, archives: Sequence[str], is_restored: bool
    ) -> str:
        """`archives` are the parts of a Python from another image.

        Without them, a restored VM uses the copy that its source has made, and any other its own.
        """
        *options, loader = python_args
        has_copy, folder = archives or is_restored, self.folder
        copy = "" if has_copy else GuestPython.vm_copy_program(folder)
        hiding = GuestPython.hiding_program()
        program = _PRELUDE.format(copy=copy, hiding=hiding, exit_file=self.exit_file) + loader
        prepare = _KEPT_FOLDER if is_restored and not archives else _NEW_FOLDER
        script, args = _CLEAR + prepare.format(folder=folder), (*options, program)
        if archives:
            parts = shlex.join(archives)
            script += f"cat {parts} | tar -xzof - -C {folder} && rm {parts} || exit\n"
            script += f"chmod 700 {folder} || exit\n"
        stored = json.dumps(survey.own_values())
        script += f"printf %s {shlex.quote(stored)} >{folder}/variables-v1\n"
        return f"{script}exec {self.python(args) if has_copy else shlex.join(('python3', *args))}"
