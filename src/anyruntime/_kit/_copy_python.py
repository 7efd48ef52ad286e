"""Runs in `guest_image`: copies its Python, with its loader and libraries, to run in any image.

Most imports are inside the functions, as the guest's copy takes every module that is loaded.
"""

from __future__ import annotations

import fcntl
import os
import sys

_STDLIB = os.path.dirname(os.__file__)
_UNUSED = ("*-packages", "__pycache__", "test", "idlelib", "ensurepip", "config-*", "*tkinter*")
# A manylinux wheel may count on these libraries.
_EXPECTED = (
    *("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1"),
    *("libresolv.so.2", "libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"),
)


def _modules_in_use() -> list[str]:
    files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
    # The start-up codecs depend on the locale of the image that gets the copy.
    files += [f"{_STDLIB}/encodings/{name}.py" for name in ("ascii", "latin_1", "utf_8")]
    return [*filter(None, files)]


def copy_for_vm(folder: str) -> None:
    """The same for one VM alone, under a name that `pkill python` does not find."""
    _copy(_modules_in_use(), folder, interpreter="bin/guest", loader="loader")


def copy_for_guest(folder: str) -> None:
    """Copy just the modules that are in use, once the guest has been imported."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    if not os.path.exists(f"{folder}/loader"):
        _copy(_modules_in_use(), folder, interpreter="bin/python3", loader="loader.draft")
        os.sync()
        os.rename(f"{folder}/loader.draft", f"{folder}/loader")  # This marks the copy whole.


def copy_for_installs(folder: str) -> None:
    """Copy the whole standard library, and each shared library that it or a wheel may load."""
    import contextlib
    import ctypes
    import shutil

    files, unused = [], shutil.ignore_patterns(*_UNUSED)
    for parent, folders, names in os.walk(_STDLIB, followlinks=True):
        folders[:] = set(folders) - unused(parent, folders)
        files += [f"{parent}/{name}" for name in set(names) - unused(parent, names)]
    for library in (*(path for path in files if path.endswith(".so")), *_EXPECTED):
        with contextlib.suppress(OSError):
            ctypes.CDLL(library)
    _copy([*filter(os.path.exists, files)], folder, interpreter="interpreter", loader="loader")


def _copy(files: list[str], folder: str, interpreter: str, loader: str) -> None:
    """Copy these files of the standard library, and every shared library that is loaded."""
    with open("/proc/self/maps") as maps:
        mapped = {line[line.index("/") : -1] for line in maps if " /" in line}
    libraries = {path for path in mapped if ".so" in os.path.basename(path)}
    libraries -= {*map(os.path.realpath, files)}
    loaders = [path for path in libraries if os.path.basename(path).startswith("ld-")]
    if not loaders:
        sys.exit("its Python has no dynamic loader")

    import py_compile
    import shutil

    def copy(source: str, name: str) -> str:
        target = os.path.join(folder, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copy(source, target)
        return target

    os.umask(0o022)
    copy(sys.executable, interpreter)
    copy(loaders[0], loader)
    stdlib_copy = f"{getattr(sys, 'platlibdir', 'lib')}/{os.path.basename(_STDLIB)}"
    os.makedirs(f"{folder}/{stdlib_copy}/lib-dynload", exist_ok=True)
    for path in files:
        name = os.path.relpath(path, _STDLIB)
        if name.startswith("../"):  # Some systems keep the extension modules elsewhere.
            name = f"lib-dynload/{os.path.basename(path)}"
        copied = copy(path, f"{stdlib_copy}/{name}")
        if path.endswith(".py"):  # An upload does not keep the times that Python would check.
            unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
            py_compile.compile(copied, invalidation_mode=unchecked)
    for path in libraries:
        copy(path, f"shared/{os.path.basename(path)}")
    # A library is asked for by the name of a link to it.
    for parent in {os.path.dirname(path) for path in libraries}:
        for name in os.listdir(parent):
            path, link = os.path.realpath(f"{parent}/{name}"), f"{folder}/shared/{name}"
            if path in libraries and not os.path.lexists(link):
                os.symlink(os.path.basename(path), link)
