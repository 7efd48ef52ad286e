"""The exact files of a source's dependencies, as a pylock.toml."""

from __future__ import annotations

import json
import re
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from .._core.errors import ConfigError
from .._core.tasks import in_thread
from . import cache
from .projects import Project, read_text, read_toml
from .site import Python
from .sources import Needs
from .steps import step
from .uv import UvFailed, uv

_AS_PYLOCK = ("--format=pylock.toml", "--no-header")
_BLAMES_PYTHON = r"requires Python|depends on Python|Python (ABI|version|implementation) tag"


class WrongPython(Exception):
    """Another Python might do. The message is uv's reason."""


async def pins_for(needs: Needs, python: Python, refresh: bool) -> str:
    project = needs.project
    lock = project.lock_file() if project else None
    if project and lock and lock.name == "uv.lock":
        return await _export(needs, project, lock)
    if lock and lock.name == "pylock.toml":
        return _portable(await in_thread(read_text, lock), lock.parent)
    if not (needs.requirement or needs.script_metadata or any(w.requires for w in needs.wheels)):
        return ""
    return await _resolve(needs, python, await in_thread(_versions, lock) if lock else [], refresh)


async def _stored(
    key: str, label: str, make: Callable[[], Awaitable[cache.Facts]], refresh: bool = False
) -> str:
    """The text is among the entry's facts, so that a refresh replaces it at one stroke."""
    facts = (await cache.obtain("pins", key, label, lambda _: make(), refresh)).facts
    if "wrong_python" in facts:
        raise WrongPython(facts["wrong_python"])
    return str(facts["pylock"])


async def _export(needs: Needs, project: Project, lock: Path) -> str:
    async def make() -> cache.Facts:
        text, _ = await uv(
            f"read {lock}",
            *("export", "--frozen", "--no-emit-local", "--no-default-groups", *_AS_PYLOCK),
            *(f"--extra={extra}" for extra in needs.extras),
            cwd=project.folder,
            advice="Run `uv lock` in the project.",
        )
        return {"pylock": _portable(text, project.root)}

    key = cache.digest(await in_thread(read_text, lock), needs.label, needs.extras)
    return await _stored(key, f"{needs.label}, from uv.lock", make)


async def _resolve(needs: Needs, python: Python, versions: list[str], refresh: bool) -> str:
    """It is kept under the declared dependencies, so that an edit to the code moves no version."""
    wheels, project = needs.wheels, needs.project

    async def make() -> cache.Facts:
        step(f"resolving {needs.label} for {python}")
        with tempfile.TemporaryDirectory() as folder:
            wanted = Path(folder, "script.py" if needs.script_metadata else "requirements.in")
            own = wheels[0].as_requirement(needs.extras) if wheels else ""
            wanted.write_text(needs.script_metadata or needs.requirement or own, "utf-8")
            constraints = Path(folder, "constraints.txt")
            lines = [*versions, *(wheel.as_requirement() for wheel in wheels[1:])]
            constraints.write_text("\n".join(lines), "utf-8")
            cwd = project.folder if project else Path(folder)
            try:
                text, said = await uv(
                    f"resolve {needs.label} for {python}",
                    *("pip", "compile", wanted, "--constraints", constraints, *_AS_PYLOCK),
                    *python.as_uv_options(),
                    *(f"--no-emit-package={wheel.name}" for wheel in wheels),
                    *["--refresh"] * refresh,
                    cwd=cwd,
                )
            except UvFailed as error:
                if re.search(_BLAMES_PYTHON, error.said):
                    return {"wrong_python": error.said}
                raise
        for extra in (e for e in needs.extras if f"does not have an extra named `{e}`" in said):
            raise ConfigError(f"{needs.label} has no extra {extra!r}. Leave it out.")
        return {"pylock": _portable(text, cwd)}

    key = cache.digest(
        (needs.requirement, needs.script_metadata, needs.extras, versions),
        [(wheel.name, wheel.requires, wheel.requires_python) for wheel in wheels],
        await in_thread(project.settings) if project else None,
        python.as_uv_options(),
    )
    return await _stored(key, f"{needs.label} for {python}", make, refresh)


def _versions(lock: Path) -> list[str]:
    """From Poetry's or PDM's lock. A package with a version for each platform is left free."""
    packages = read_toml(lock).get("package", ())
    pinned = {(p["name"], p["version"]) for p in packages if "version" in p}
    counts = Counter(name for name, _ in pinned)
    return sorted(f"{name}=={version}" for name, version in pinned if counts[name] == 1)


def _portable(pylock: str, folder: Path) -> str:
    """uv would hold `requires-python` against the harness's Python, and build local folders."""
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
