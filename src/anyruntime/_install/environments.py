"""Building an environment for a sandbox's platform, as one zip in the cache, and copying it in."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tomllib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from .. import _cache as cache
from .._core.arguments import StrPath, check_argv
from .._core.errors import CommandFailed, InstallFailed, printable
from .._core.programs import ProgramFailed, run_program
from .._core.runtime import Runtime
from .._core.tasks import in_turn
from .._core.threads import in_thread
from .guest_python import copy_guest_python
from .pins import WrongPython, pins_for
from .progress import step
from .sources import InstallSpec
from .target import Python, Target, program
from .uv import uv

ARCHIVE = "environment.zip"
# These files hold the harness's own paths.
_LEFT_OUT = re.compile(r"\.lock|[^/]+\.dist-info/(direct_url|uv_cache)\.json")
# The second form is for a path that a #! line cannot hold.
_PYTHON_SHEBANG = re.compile(rb"#![^\n]*python[^\n/]*\n|#!/bin/sh\n'''exec' [^\n]*\n' '''\n")


@dataclass(frozen=True, kw_only=True)
class Installed:
    """An environment in a sandbox. Its paths are the sandbox's."""

    python: str
    bin_dir: str
    cached: bool
    """False if this call had to build it on the harness."""
    uploaded: bool
    """False if the sandbox had it already."""
    _programs: frozenset[str] = field(repr=False, compare=False)

    def command(self, argv: Sequence[StrPath]) -> list[str]:
        """Return `argv`, with its program taken from this environment if it is there."""
        name, *arguments = check_argv(argv)
        if name in ("python", "python3"):  # With -I, no file in the workdir stands in for a module.
            return [self.python, "-I", *arguments]
        return [f"{self.bin_dir}/{name}" if name in self._programs else name, *arguments]


async def ensure(rt: Runtime, spec: InstallSpec, refresh: bool) -> Installed:
    """Return the environment, after building it and copying it in if that is needed."""
    same = cache.digest(spec.requirement, spec.script_metadata, [w.key for w in spec.wheels])
    async with in_turn((rt.id, same)):
        target = await Target.inspect(rt)
        python, pins = await _choose_python(target, spec, refresh)
        name = cache.digest(bundle_key(spec, pins, python), python.path)
        programs, was_built = target.programs.get(name, set()), False
        if is_missing := "python" not in programs:
            entry = await bundle(spec, pins, python)
            programs, was_built = await _copy_in(target, python, entry, name), entry.is_new
    bin_dir = f"{target.folder}/{name}/bin"
    return Installed(
        python=f"{bin_dir}/python",
        bin_dir=bin_dir,
        cached=not was_built,
        uploaded=is_missing,
        _programs=frozenset(programs),
    )


async def _choose_python(target: Target, spec: InstallSpec, refresh: bool) -> tuple[Python, str]:
    reasons: dict[str, None] = {}

    async def try_with(python: Python, ask_again: bool = False) -> tuple[Python, str] | None:
        if not python.is_usable:
            reasons[f"{python} is not a 64-bit CPython of 3.8 or newer, with its GIL"] = None
        elif python.release not in SpecifierSet(spec.requires_python):
            reasons[f"Python {python.release} is not {spec.requires_python}"] = None
        else:
            try:
                return python, await pins_for(spec, python, refresh, ask_again)
            except WrongPython as error:
                reasons[f"with Python {python.release}, uv said: {error}"] = None
        return None

    for python in target.pythons:
        if chosen := await try_with(python):
            return chosen
    advice = "Put a suitable python3 on the sandbox's PATH."
    if image := getattr(target.installer.config, "guest_image", None):
        advice = "Use an image with a suitable python3, or set `guest_image` to one."
        try:
            if chosen := await try_with(await copy_guest_python(target, image)):
                return chosen
        except (InstallFailed, CommandFailed) as error:
            reasons[f"none could be supplied from {image}: {str(error).rstrip('.')}"] = None
    for python in [] if refresh else target.pythons:  # The index may have more by now.
        if chosen := await try_with(python, ask_again=True):
            return chosen
    listed = "".join(f"\n  {reason}" for reason in reasons or ["the sandbox has none"])
    raise InstallFailed(f"There is no Python for {spec.label}:{listed}\n{advice}")


async def _copy_in(target: Target, python: Python, entry: cache.Entry, name: str) -> set[str]:
    step(f"copying {entry.label} into the sandbox")
    rt = target.installer
    async with target.draft() as draft:
        await rt.upload(entry.path / ARCHIVE, f"{draft}.zip")
        paths = [f"{draft}.zip", draft, f"{target.folder}/{name}", python.path]
        result = await rt.run([python.path, "-I", "-S", "-c", program("unpack"), *paths])
        if not result.ok:
            reason = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.exit_code}"
            raise InstallFailed(
                f"{entry.label} could not be unpacked in {printable(target.folder)}: "
                f"{printable(reason, 500)}. Check the sandbox's free space and memory, and that "
                "its Python has the whole standard library."
            )
    return set(result.stdout.split("\n"))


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
