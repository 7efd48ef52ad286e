"""Runs in `guest_image`, once the guest is imported: copies what that took into a volume.

The copy holds the interpreter, its dynamic loader, and just the modules and libraries in use.
"""

from __future__ import annotations

import os
import sys

_MODULE_FILES = [getattr(module, "__file__", None) for module in list(sys.modules.values())]


def _mapped_files() -> set[str]:
    with open("/proc/self/maps") as maps:
        return {line[line.index("/") : -1] for line in maps if " /" in line}


def copy_python(volume: str) -> None:
    libraries = {path for path in _mapped_files() if ".so" in os.path.basename(path)}

    import fcntl
    import py_compile
    import shutil

    fcntl.flock(os.open(volume, os.O_RDONLY), fcntl.LOCK_EX)
    if os.path.exists(f"{volume}/loader"):
        return
    loaders = [path for path in libraries if os.path.basename(path).startswith("ld-")]
    if not loaders:
        sys.exit("its Python has no dynamic loader")

    def copy(source: str, name: str) -> str:
        target = os.path.join(volume, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copy(source, target)
        return target

    os.umask(0o022)
    copy(sys.executable, "bin/python3")
    stdlib = os.path.dirname(os.__file__)
    lib = getattr(sys, "platlibdir", "lib")
    stdlib_copy = f"{lib}/{os.path.basename(stdlib)}"
    os.makedirs(f"{volume}/{stdlib_copy}/lib-dynload", exist_ok=True)
    # The start-up codecs depend on the locale of the image that borrows the copy.
    codecs = [f"{stdlib}/encodings/{name}.py" for name in ("ascii", "latin_1", "utf_8")]
    for path in filter(None, (*_MODULE_FILES, *codecs)):
        if path.endswith(".py"):
            py_compile.compile(copy(path, f"{stdlib_copy}/{os.path.relpath(path, stdlib)}"))
        else:
            copy(path, f"{stdlib_copy}/lib-dynload/{os.path.basename(path)}")
            libraries.discard(os.path.realpath(path))
    # A library is asked for by the name of a link to it.
    for folder in {os.path.dirname(path) for path in libraries}:
        for name in os.listdir(folder):
            path = os.path.realpath(os.path.join(folder, name))
            if path in libraries:
                copy(path, f"shared/{name}")
    os.sync()
    os.rename(
        copy(loaders[0], "loader.draft"), f"{volume}/loader"
    )  # Last: it marks the copy whole.
