"""Pinning a source's dependencies to exact files, as a pylock.toml."""

from __future__ import annotations

import asyncio
import json
import re
import tempfile
import tomllib
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from .. import _cache as cache
from .._core.errors import ConfigError
from .._core.threads import in_thread
from .progress import step
from .sources import InstallSpec, Project, read_text, read_toml
from .target import Python
from .uv import UvFailed, uv

_AS_PYLOCK = ("--format=pylock.toml", "--no-header")
_BLAMES_PYTHON = r"requires Python|depends on Python|Python (ABI|version|implementation) tag"


class WrongPython(Exception):
    """Another Python might do. The message is uv's reason."""


async def pins_for(spec: InstallSpec, python: Python, refresh: bool, ask_again: bool) -> str:
    """Return the pylock.toml for this Python. Raises WrongPython if the Python does not suit.

    That refusal is cached too, so that a hit never needs the index. `ask_again` ignores it.
    """
    project = spec.project
    lock = project.lock_file() if project else None
    if project and lock and lock.name == "uv.lock":
        return await _export(spec, project, lock)
    if lock and lock.name == "pylock.toml":
        await in_thread(read_toml, lock)  # It names a syntax error.
        return _portable(await in_thread(read_text, lock), lock.parent)
    if not (spec.requirement or spec.script_metadata or any(w.requires for w in spec.wheels)):
        return ""
    versions = await in_thread(_versions, lock) if lock else []
    # The key has the declared dependencies alone, so that an edit to the code moves no version.
    key = cache.digest(
        (spec.requirement, spec.script_metadata, spec.extras, versions),
        [(wheel.name, wheel.requires, wheel.requires_python) for wheel in spec.wheels],
        await in_thread(project.settings) if project else None,
        python.as_uv_options(),
    )
    label, refusal_key = f"{spec.label} for {python}", cache.digest(key, "refusal")
    if not (refresh or ask_again or await cache.find("pins", key)) and (
        refusal := await cache.find("pins", refusal_key)
    ):
        raise WrongPython(refusal.facts["reason"])
    try:
        return await _stored(
            key, label, spec, partial(_resolve, spec, python, versions, refresh), refresh
        )
    except WrongPython as error:
        facts = {"reason": str(error)}
        await cache.obtain("pins", refusal_key, f"no {label}", lambda _: asyncio.sleep(0, facts))
        raise


async def _stored(
    key: str,
    label: str,
    spec: InstallSpec,
    make: Callable[[], Awaitable[str]],
    refresh: bool = False,
) -> str:
    """The text is among the entry's facts, so that a refresh replaces it at one stroke."""
    logins = re.findall(r"://[^/\s\"']*@", f"{spec.requirement} {spec.script_metadata}")

    async def facts(_: Path) -> cache.Facts:
        text = await make()
        for number, login in enumerate(logins):
            text = text.replace(login, f"://<login {number}>@")
        return {"pylock": text}

    text = (await cache.obtain("pins", key, label, facts, refresh)).facts["pylock"]
    return re.sub(r"://<login (\d+)>@", lambda match: logins[int(match[1])], text)


async def _export(spec: InstallSpec, project: Project, lock: Path) -> str:
    async def make() -> str:
        text, _ = await uv(
            f"read {lock}",
            *("export", "--frozen", "--no-emit-local", "--no-default-groups", *_AS_PYLOCK),
            *(f"--extra={extra}" for extra in spec.extras),
            cwd=project.folder,
            advice="Run `uv lock` in the project.",
        )
        return _portable(text, project.root)

    key = cache.digest(await in_thread(read_text, lock), str(project.folder), spec.extras)
    return await _stored(key, f"{spec.label}, from uv.lock", spec, make)


async def _resolve(spec: InstallSpec, python: Python, versions: list[str], refresh: bool) -> str:
    step(f"resolving {spec.label} for {python}")
    script = tomllib.loads(spec.script_metadata)
    own = spec.wheels[0].as_requirement(spec.extras) if spec.wheels else spec.requirement
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "wanted.txt": "\n".join(script.get("dependencies", [own])),
            "constraints.txt": "\n".join(versions),
            "overrides.txt": spec.overrides(),
            "pyproject.toml": spec.script_metadata,  # uv reads its [tool.uv].
        }
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        cwd = Path(folder) if "uv" in script.get("tool", {}) else spec.settings_folder()
        try:
            text, warnings = await uv(
                f"resolve {spec.label} for {python}",
                *("pip", "compile", f"{folder}/wanted.txt", *_AS_PYLOCK, *python.as_uv_options()),
                *(
                    f"--{k}={folder}/{k}.txt"
                    for k in ("constraints", "overrides")
                    if files[f"{k}.txt"]
                ),
                *(f"--no-emit-package={wheel.name}" for wheel in spec.wheels),
                *["--refresh"] * refresh,
                cwd=cwd,
            )
        except UvFailed as error:
            if re.search(_BLAMES_PYTHON, error.output):
                raise WrongPython(error.output) from None
            raise
    for extra in (e for e in spec.extras if f"does not have an extra named `{e}`" in warnings):
        raise ConfigError(f"{spec.label} has no extra {extra!r}. Leave it out.")
    return _portable(text, cwd)


def _versions(lock: Path) -> list[str]:
    """Read Poetry's or PDM's pins. A package with a version for each platform is left free."""
    packages = read_toml(lock).get("package", ())
    pinned = {(p["name"], p["version"]) for p in packages if "version" in p}
    counts = Counter(name for name, _ in pinned)
    return sorted(f"{name}=={version}" for name, version in pinned if counts[name] == 1)


def _portable(pylock: str, folder: Path) -> str:
    """Drop `requires-python` and local folders, which uv would check and build on the harness."""
    blocks = re.split(r"(?m)^(?=\[\[packages\]\])", pylock)
    text = "".join(
        b for b in blocks if not re.search(r"(?m)^(directory =|\[packages\.directory)", b)
    )
    text = re.sub(r"(?m)^(requires-python =|#).*\n", "", text)
    return re.sub(
        r'\bpath = "([^"\\]*)"',
        lambda match: f"path = {json.dumps(str(folder / match[1]), ensure_ascii=False)}",
        text,
    )
