"""Makes a virtualenv from a zip. It gets its name last, so one that has a name is whole."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

_LONGEST_SHEBANG = 127
_WORKERS = 4


def _shebang(python: str) -> bytes:
    """With -I, the task's PYTHONPATH and PYTHONHOME do not reach it, and do reach its children."""
    line = f"#!{python} -I\n"
    if " " in python or len(os.fsencode(line)) > _LONGEST_SHEBANG:
        line = f"#!/bin/sh\n'''exec' {shlex.quote(python)} -I \"$0\" \"$@\"\n' '''\n"
    return os.fsencode(line)


def _extract(archive: str, folders: dict[str, str], shebang: bytes, share: int) -> None:
    """The files of one share of the folders."""
    made = set()
    with zipfile.ZipFile(archive) as files:
        for member in files.infolist():
            if hash(os.path.dirname(member.filename)) % _WORKERS != share:
                continue
            top, _, name = member.filename.partition("/")
            path, content = f"{folders[top]}/{name}", files.read(member)
            if top == "bin" and content.startswith(b"#!python\n"):
                content = shebang + content.partition(b"\n")[2]
            if os.path.dirname(path) not in made:
                made.add(os.path.dirname(path))
                os.makedirs(os.path.dirname(path), exist_ok=True)
            mode = 0o755 if member.external_attr >> 16 & 0o100 else 0o644
            fd = os.open(path, os.O_WRONLY | os.O_CREAT, mode)
            while content:  # A file object would cost more system calls than the write.
                content = content[os.write(fd, content) :]
            os.close(fd)


def unpack(archive: str, draft: str, target: str, python: str) -> None:
    version = "{}.{}".format(*sys.version_info)
    folders = {"site": f"{draft}/lib/python{version}/site-packages", "bin": f"{draft}/bin"}
    for folder in folders.values():
        os.makedirs(folder)
    # The time goes to inflating and to the file system, which threads can overlap.
    with ThreadPoolExecutor(_WORKERS) as workers:
        extract = partial(_extract, archive, folders, _shebang(f"{target}/bin/python"))
        list(workers.map(extract, range(_WORKERS)))
    os.symlink("lib", f"{draft}/lib64")
    for name in ("python", "python3"):
        os.symlink(python, f"{draft}/bin/{name}")
    with open(f"{draft}/pyvenv.cfg", "w", encoding="utf-8") as settings:
        settings.write(f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\n")
    try:
        os.rename(draft, target)
    except OSError:
        if not os.path.exists(f"{target}/bin/python"):  # Otherwise another caller was first.
            shutil.rmtree(target)
            os.rename(draft, target)
    sys.stdout.write("\n".join(os.listdir(f"{target}/bin")))


if __name__ == "__main__":
    os.umask(0o022)
    try:
        unpack(*sys.argv[1:])
    finally:
        os.remove(sys.argv[1])
        shutil.rmtree(sys.argv[2], ignore_errors=True)
