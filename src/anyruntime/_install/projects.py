"""What a project's folder says beyond its wheel: its lock file, and its local dependencies."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .._core.errors import InstallFailed

Table = dict[str, Any]

_LOCK_FILES = ("uv.lock", "pylock.toml", "poetry.lock", "pdm.lock")


def read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise InstallFailed(f"{path} is not valid TOML: {error}. Mend it.") from None


def _uv_settings(folder: Path) -> Table:
    return dict(read_toml(folder / "pyproject.toml").get("tool", {}).get("uv", {}))


def _members(root: Path) -> list[Path]:
    workspace = _uv_settings(root).get("workspace")
    if workspace is None:
        return []
    found, excluded = (
        {path.resolve() for pattern in workspace.get(key, ()) for path in _matches(root, pattern)}
        for key in ("members", "exclude")
    )
    return [root, *sorted(found - excluded)]


def _matches(root: Path, pattern: str) -> list[Path]:
    return list(root.glob(pattern)) if set(pattern) & set("*?[") else [root / pattern]


@dataclass(frozen=True)
class Project:
    folder: Path
    root: Path
    """Of its uv workspace, or else its own folder."""

    @classmethod
    def at(cls, folder: Path) -> Project:
        return cls(folder, next((p for p in folder.parents if folder in _members(p)), folder))

    def lock_file(self) -> Path | None:
        return next((self.root / n for n in _LOCK_FILES if (self.root / n).is_file()), None)

    def settings(self) -> list[object]:
        """What may steer a resolution, such as an index."""
        folders = (self.folder, self.root)
        return [str([_uv_settings(f), read_toml(f / "uv.toml")]) for f in folders]

    def sources(self, names: set[str]) -> dict[str, Path | None]:
        """Of these dependencies, those that are not the index's. None is a remote source."""
        found: dict[str, Path | None] = {}
        for folder in (self.root, self.folder):
            for key, choices in _uv_settings(folder).get("sources", {}).items():
                source = choices[0] if isinstance(choices, list) else choices
                if (name := canonicalize_name(key)) in names:
                    path = (folder / source["path"]).resolve() if "path" in source else None
                    found[name] = self._member(name) if source.get("workspace") else path
        return found

    def _member(self, name: str) -> Path:
        for member in _members(self.root):
            declared = read_toml(member / "pyproject.toml").get("project", {}).get("name", "")
            if canonicalize_name(declared) == name:
                return member
        raise InstallFailed(f"The workspace {self.root} has no member {name}. Mend its sources.")
