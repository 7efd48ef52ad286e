"""Runs in the debian image. Copies to /out the part of its Python that `daemon.py` needs."""

import os
import runpy
import shutil
import subprocess
import sys

runpy.run_path("/out/daemon.py")
python = os.path.realpath(sys.executable)
modules = [
    path
    for module in list(sys.modules.values())
    for path in (getattr(module, "__file__", None), getattr(module, "__cached__", None))
    if path and path.startswith("/usr/") and os.path.exists(path)
]
os.makedirs(f"/out/lib/{os.path.basename(python)}/lib-dynload")
for path in (*modules, python):
    target = "/out/bin/daemon" if path == python else f"/out{path.removeprefix('/usr')}"
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.copy2(path, target)
for word in subprocess.check_output(["ldd", python], text=True).split():
    if word.startswith("/"):
        shutil.copy(word, "/out/loader" if "/ld-" in word else "/out/lib")
