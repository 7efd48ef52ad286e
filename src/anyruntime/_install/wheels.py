"""Turning a project folder, an sdist or a wheel into a wheel in the cache."""

from __future__ import annotations

import email
import re
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .._core.errors import InstallFailed
from .._core.tasks import in_thread
from . import cache
from .progress import step
from .project_files import copy_files, hash_files, list_files
from .uv import uv

# The copy has no history for a plug-in such as hatch-vcs to take a version from.
_VERSION_WITHOUT_HISTORY = {"SETUPTOOLS_SCM_PRETEND_VERSION": "0.0.0"}
_BUILD_ADVICE = (
    "It must be a package, with a [build-system] in its pyproject.toml. It is built from a copy "
    "without ignored files, or any outside it."
)


@dataclass(frozen=True)
class Wheel:
    key: str
    """The hash of its source."""
    path: Path
    name: str
    version: str
    requires_python: str
    requires: list[str]
    extras: list[str]

    def as_requirement(self, extras: tuple[str, ...] = ()) -> str:
        return f"{self.name}[{','.join(extras)}] @ {self.path.as_uri()}".replace("[]", "", 1)

    def dependencies(self) -> list[tuple[str, Requirement]]:
        parsed = map(Requirement, self.requires)
        return [(canonicalize_name(requirement.name), requirement) for requirement in parsed]


async def wheel_of(source: Path) -> Wheel:
    is_folder = source.is_dir()
    root = source if is_folder else source.parent
    names = await list_files(root) if is_folder else [source.name]
    key = await in_thread(hash_files, root, names)

    async def make(draft: Path) -> cache.Facts:
        if not is_folder and source.suffix == ".whl":
            await in_thread(copy_files, root, names, key, draft)
        else:
            step(f"building {source.name}")
            # In a copy, so that the build leaves nothing in the project and sees only its files.
            with tempfile.TemporaryDirectory() as folder:
                await in_thread(copy_files, root, names, key, copy := Path(folder, "source"))
                await uv(
                    f"build {source}",
                    *("build", "--wheel", "--no-sources", "--out-dir", draft),
                    copy if is_folder else copy / source.name,
                    cwd=copy,
                    env=_VERSION_WITHOUT_HISTORY,
                    advice=_BUILD_ADVICE,
                )
        return await in_thread(_describe, next(draft.glob("*.whl")))

    entry = await cache.obtain("wheel", key, source.name, make)
    facts = dict(entry.facts)
    return Wheel(key, entry.path / facts.pop("file"), **facts)


def _describe(path: Path) -> cache.Facts:
    try:
        with zipfile.ZipFile(path) as wheel:
            (name,) = (n for n in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
            metadata = email.message_from_string(wheel.read(name).decode())
        return {
            "file": path.name,
            "name": canonicalize_name(metadata.get("Name", ""), validate=True),
            "version": metadata.get("Version", ""),
            "requires_python": metadata.get("Requires-Python", ""),
            "requires": [str(Requirement(r)) for r in metadata.get_all("Requires-Dist", [])],
            "extras": [canonicalize_name(e) for e in metadata.get_all("Provides-Extra", [])],
        }
    except (zipfile.BadZipFile, ValueError) as error:
        raise InstallFailed(f"{path.name} is not a valid wheel: {error}. Build it again.") from None
