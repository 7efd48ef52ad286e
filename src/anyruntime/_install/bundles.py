"""An environment's files for a sandbox's platform, as one zip in the cache."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

from uv import find_uv_bin

from .._core.programs import ProgramFailed, run_program
from .._core.tasks import in_thread
from . import cache
from .progress import step
from .sources import InstallSpec
from .target import Python
from .uv import uv

ARCHIVE = "environment.zip"
# These files hold the harness's own paths.
_LEFT_OUT = re.compile(r"\.lock|[^/]+\.dist-info/(direct_url|uv_cache)\.json")
# The second form is for a path that a #! line cannot hold.
_PYTHON_SHEBANG = re.compile(rb"#![^\n]*python[^\n/]*\n|#!/bin/sh\n'''exec' [^\n]*\n' '''\n")


def bundle_key(spec: InstallSpec, pins: str, python: Python) -> str:
    return cache.digest([w.key for w in spec.wheels], spec.extras, pins, python.as_uv_options())


async def bundle(spec: InstallSpec, pins: str, python: Python) -> cache.Entry:
    async def make(draft: Path) -> cache.Facts:
        step(f"assembling {spec.label} for {python}")
        (work := draft / "work").mkdir()
        (site := work / "site").mkdir()
        await _install(spec, pins, python, site)
        await _compile(site, python)
        await in_thread(_pack, site, draft / ARCHIVE)
        await in_thread(shutil.rmtree, work)
        return {}

    key = bundle_key(spec, pins, python)
    return await cache.obtain("environment", key, f"{spec.label} for {python}", make)


async def _install(spec: InstallSpec, pins: str, python: Python, site: Path) -> None:
    work, pylock = site.parent, tomllib.loads(pins)
    install = ("pip", "install", "--target", str(site), *python.as_uv_options())
    if pylock.get("packages"):
        (work / "pylock.toml").write_text(pins, "utf-8")
        await uv(
            f"fetch the dependencies of {spec.label} for {python}",
            *(*install, f"--requirements={work}/pylock.toml"),
            *(f"--extra={extra}" for extra in spec.extras if extra in pylock.get("extras", ())),
            cwd=spec.settings_folder(),
            advice="If a pinned file is gone, pass refresh=True, or update the lock file.",
        )
    if spec.wheels:
        overrides = [spec.overrides(), *(spec.project.overrides() if spec.project else ())]
        (work / "overrides.txt").write_text("\n".join(overrides), "utf-8")
        await uv(
            f"install {spec.label} with its pinned dependencies for {python}",
            *(*install, spec.wheels[0].as_requirement(spec.extras)),
            f"--overrides={work}/overrides.txt",
            cwd=work,
            is_isolated=True,
            advice="Its lock file may be out of date: run `uv lock` in the project.",
        )


async def _compile(site: Path, python: Python) -> None:
    """Compile to bytecode, if the harness has a Python of the same version as the sandbox's."""
    minor, compiler = python.version[:2], sys.executable
    with suppress(ProgramFailed):  # Some packages hold files that are not meant to compile.
        if minor != sys.version_info[:2] or sys.implementation.name != "cpython":
            finding = ["python", "find", "--no-project", "--no-python-downloads"]
            wanted = "cpython@{}.{}".format(*minor)
            compiler = (await run_program([find_uv_bin(), *finding, wanted], os.environ))[0].strip()
        options = ["-qq", "-j0", "--invalidation-mode=unchecked-hash", "-d", "site-packages"]
        await run_program([compiler, "-I", "-m", "compileall", *options, site], os.environ)


def _pack(site: Path, target: Path) -> None:
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(site.rglob("*")):
            name = path.relative_to(site).as_posix()
            if path.is_dir() or _LEFT_OUT.fullmatch(name):
                continue
            if path.parent == site / "bin":
                content = path.read_bytes()
                if shebang := _PYTHON_SHEBANG.match(content):
                    content = b"#!python\n" + content[shebang.end() :]
                archive.writestr(
                    zipfile.ZipInfo.from_file(path, name), content, archive.compression
                )
            elif not name.startswith("bin/"):
                archive.write(path, f"site/{name}")
