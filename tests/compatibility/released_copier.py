"""Copies this Python with its loader and its libraries, so that it runs in any image."""

from __future__ import annotations

import compileall
import contextlib
import ctypes
import glob
import os
import py_compile
import shutil
import sys

# What a manylinux wheel may count on.
_EXPECTED = (
    *("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1"),
    *("libresolv.so.2", "libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"),
)
_UNUSED = ("site-packages", "__pycache__", "test", "idlelib", "ensurepip", "config-*", "*tkinter*")


def copy_python(target: str) -> None:
    stdlib = os.path.dirname(os.__file__)
    for library in (*glob.glob(f"{stdlib}/lib-dynload/*.so"), *_EXPECTED):
        with contextlib.suppress(OSError):
            ctypes.CDLL(library)
    with open("/proc/self/maps") as maps:
        mapped = {line[line.index("/") : -1] for line in maps if " /" in line}
    libraries = {p for p in mapped if ".so" in os.path.basename(p) and not p.startswith(stdlib)}
    for folder in ("bin", "shared"):
        os.makedirs(f"{target}/{folder}")
    for path in libraries:
        shutil.copy(path, f"{target}/shared")
        if os.path.basename(path).startswith("ld-"):
            shutil.copy(path, f"{target}/loader")
    # A library is asked for by the name of a link to it.
    for link in {p for path in libraries for p in glob.glob(f"{os.path.dirname(path)}/*.so*")}:
        name = f"{target}/shared/{os.path.basename(link)}"
        if os.path.realpath(link) in libraries and not os.path.lexists(name):
            os.symlink(os.path.basename(os.path.realpath(link)), name)
    shutil.copy(sys.executable, f"{target}/interpreter")
    copy = f"{target}/{getattr(sys, 'platlibdir', 'lib')}/{os.path.basename(stdlib)}"
    unused = shutil.ignore_patterns(*_UNUSED)
    shutil.copytree(stdlib, copy, ignore=unused, ignore_dangling_symlinks=True)
    os.makedirs(f"{copy}/lib-dynload", exist_ok=True)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(copy, quiet=2, invalidation_mode=unchecked)


if __name__ == "__main__":
    copy_python(sys.argv[1])
