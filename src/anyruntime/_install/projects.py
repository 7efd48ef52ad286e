"""What a project's folder says beyond its wheel: its lock file, and its local dependencies."""

from __future__ import annotations

from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .._core.errors import InstallFailed, without_login
from .._core.toml import parse_toml

Table = dict[str, Any]

_LOCK_FILES = ("uv.lock", "pylock.toml", "poetry.lock", "pdm.lock")


def read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")


def read_toml(path: Path) -> Table:
    try:
        return parse_toml(read_text(path)) if path.is_file() else {}
    except ValueError as error:
        raise InstallFailed(f"{path} is not valid TOML: {error}. Mend it.") from None


def _tools(folder: Path) -> Table:
    return dict(read_toml(folder / "pyproject.toml").get("tool", {}))


def _uv_settings(folder: Path) -> Table:
    return dict(_tools(folder).get("uv", {}))


def _members(root: Path) -> list[Path]:
    workspace = _uv_settings(root).get("workspace")
    if workspace is None:
        return []
    found, excluded = (
        {(root / p).resolve() for mask in workspace.get(key, ()) for p in glob(mask, root_dir=root)}
        for key in ("members", "exclude")
    )
    return [root, *sorted(found - excluded)]


def _location(url: str) -> str:
    return without_login(url).rstrip("/").removesuffix(".git")


@dataclass(frozen=True)
class Project:
    folder: Path
    root: Path
    """This is the root of its uv workspace, or else its own folder."""

    @classmethod
    def at(cls, folder: Path) -> Project:
        return cls(folder, next((p for p in folder.parents if folder in _members(p)), folder))

    def lock_file(self) -> Path | None:
        return next((self.root / n for n in _LOCK_FILES if (self.root / n).is_file()), None)

    def settings(self) -> list[object]:
        """Return the settings that may steer a resolution, such as an index."""
        text = str([(_uv_settings(f), read_toml(f / "uv.toml")) for f in (self.folder, self.root)])
        return [text, str(self.folder) if "find-links" in text else None]

    def overrides(self) -> list[str]:
        return list(_uv_settings(self.root).get("override-dependencies", ()))

    def has_foreign_index(self) -> bool:
        """Whether Poetry or PDM names an index, whose packages uv would look for elsewhere."""
        return any(_tools(self.folder).get(tool, {}).get("source") for tool in ("poetry", "pdm"))

    def sources(self, names: set[str]) -> dict[str, Path | str]:
        """Return the path or URL of each named dependency that is not from the usual index."""
        poetry = _tools(self.folder).get("poetry", {}).get("dependencies", {})
        tables = [(f, _uv_settings(f).get("sources", {})) for f in (self.root, self.folder)]
        found: dict[str, Path | str] = {}
        for folder, table in ((self.folder, poetry), *tables):
            for key, entry in table.items():
                if (name := canonicalize_name(key)) not in names:
                    continue
                entries = entry if isinstance(entry, list) else [entry]
                places = {self._place(name, folder, e) for e in entries if isinstance(e, dict)}
                if len(entries) > 1 and any(isinstance(place, Path) for place in places):
                    raise InstallFailed(
                        f"{folder / 'pyproject.toml'} gives {name} a local source for only some "
                        "platforms, which is not supported. Give it one source."
                    )
                for place in places - {None}:
                    found[name] = place if place and len(entries) == 1 else ""
        return found

    def _place(self, name: str, folder: Path, source: Table) -> Path | str | None:
        if source.get("workspace"):
            return self._member(name)
        if "path" in source:
            return Path(folder, source["path"]).resolve()
        if "index" in source:
            indexes = (i for f in (folder, self.root) for i in _uv_settings(f).get("index", ()))
            urls = (
                index.get("url", "") for index in indexes if index.get("name") == source["index"]
            )
            return next((url for url in urls if "://" in url), "")
        return source.get("git") or source.get("url") or ("" if "source" in source else None)

    def locks_from(self, name: str, url: str) -> bool:
        """Whether the lock file takes the package from there, as far as that can be told."""
        lock = self.lock_file()
        if not lock or lock.name != "uv.lock":
            return bool(lock and lock.name == "pylock.toml")
        packages = (p for p in read_toml(lock).get("package", ()) if p.get("name") == name)
        places = (str(place) for package in packages for place in package["source"].values())
        return any(_location(place).startswith(_location(url)) for place in places)

    def _member(self, name: str) -> Path:
        for member in _members(self.root):
            declared = read_toml(member / "pyproject.toml").get("project", {}).get("name", "")
            if canonicalize_name(declared) == name:
                return member
        raise InstallFailed(f"The workspace {self.root} has no member {name}. Mend its sources.")
