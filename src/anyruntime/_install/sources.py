"""Working out what has to be installed from a source, its lock file and its local dependencies."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .._core.arguments import StrPath, check_path
from .._core.errors import ConfigError, InstallFailed, printable, suggestion, without_login
from .._core.threads import in_thread
from .._core.toml import parse_toml
from .wheels import Wheel, wheel_of

Table = dict[str, Any]

_LOCK_FILES = ("uv.lock", "pylock.toml", "poetry.lock", "pdm.lock")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_BUILD_FILES = ("pyproject.toml", "setup.py")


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


@dataclass(frozen=True, kw_only=True)
class InstallSpec:
    """This is all that an environment must hold, for any Python and platform."""

    label: str
    requires_python: str = ""
    requirement: str = ""
    script_metadata: str = ""
    """The TOML of a PEP 723 block that has dependencies."""
    extras: tuple[str, ...] = ()
    wheels: list[Wheel] = field(default_factory=list)
    """The source's own wheel comes first, then those of its local dependencies."""
    project: Project | None = None

    def settings_folder(self) -> Path:
        """Return the folder in which uv looks for its settings."""
        return self.project.folder if self.project else Path.cwd()

    def overrides(self) -> str:
        """Point uv at the local dependencies, which a wheel names as if they were the index's."""
        asked = [pair for wheel in self.wheels for pair in wheel.dependencies()]
        return "\n".join(
            wheel.as_requirement(
                tuple({e for name, r in asked if name == wheel.name for e in r.extras})
            )
            for wheel in self.wheels[1:]
        )


@dataclass(frozen=True)
class Source:
    what: Path | str
    """A path, or a requirement that has its extras in it."""
    extras: tuple[str, ...]

    @classmethod
    def parse(cls, source: StrPath, extras: Iterable[str] = ()) -> Source:
        text = os.path.expanduser(check_path(source, "source").strip())
        named = extras.split(",") if isinstance(extras, str) else list(extras)
        match = re.fullmatch(r"(.*?)\s*\[([^\]]*)\]", text)
        stem, inline = match.groups() if match and not os.path.exists(text) else (text, "")
        path = Path(stem)
        is_url = re.match(r"[\w.-]+\s*(\[[^\]]*\]\s*)?@\s*[\w+]+:", text)
        looks_like_path = "/" in stem or stem.startswith((".", "~")) or stem.endswith(_ARCHIVES)
        if isinstance(source, os.PathLike) or (looks_like_path and not is_url) or _builds(path):
            return cls(_checked(path), _extras([*named, *inline.split(",")]))
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise ConfigError(
                "source must be a project's folder, a wheel, an sdist or a requirement such as "
                f"'name[extra]>=1', not {_without_credentials(text)!r}."
            ) from None
        requirement.name = canonicalize_name(requirement.name)
        requirement.extras = set(chosen := _extras([*named, *requirement.extras]))
        return cls(_checked(local) if (local := file_of(requirement)) else str(requirement), chosen)

    @property
    def label(self) -> str:
        return _without_credentials(self.what.name if isinstance(self.what, Path) else self.what)

    async def spec(self) -> InstallSpec:
        if isinstance(self.what, str):
            return InstallSpec(label=self.label, requirement=self.what, extras=self.extras)
        project = await in_thread(Project.at, self.what) if self.what.is_dir() else None
        own = await wheel_of(self.what)
        for extra in (extra for extra in self.extras if extra not in own.extras):
            hint = suggestion(extra, own.extras) if own.extras else "It has none."
            raise ConfigError(f"{own.name} has no extra {extra!r}. {hint}")
        return InstallSpec(
            label=own.name,
            requires_python=own.requires_python,
            extras=self.extras,
            wheels=await _with_local_dependencies(own, project),
            project=project,
        )


def file_of(requirement: Requirement) -> Path | None:
    url = urlsplit(requirement.url or "")
    return Path(unquote(url.path)) if url.scheme == "file" else None


async def _with_local_dependencies(own: Wheel, project: Project | None) -> list[Wheel]:
    """What comes from elsewhere is never left to the index, where a stranger may own the name."""

    def sources_of(wheel: Wheel, its: Project | None) -> dict[str, Path]:
        asked = wheel.dependencies()
        places: dict[str, Path | str] = {n: path for n, r in asked if (path := file_of(r))}
        if its and its.has_foreign_index():
            places = {name: "" for name, _ in asked} | places
        places |= its.sources({name for name, _ in asked}) if its else {}
        for name, place in places.items():
            if isinstance(place, str) and not (project and project.locks_from(name, place)):
                raise InstallFailed(
                    f"{wheel.name} takes {name} from a URL, git or an index of its own, which is "
                    "honoured only through a current lock file. Run `uv lock` in the project, or "
                    "export a pylock.toml."
                )
        return {name: place for name, place in places.items() if isinstance(place, Path)}

    wheels, queue = {own.name: own}, [(own, project)]
    for wheel, its in queue:
        for name, path in (await in_thread(sources_of, wheel, its)).items():
            if name not in wheels:
                wheels[name] = await wheel_of(_checked(path))
                queue.append((wheels[name], Project.at(path) if path.is_dir() else None))
    return list(wheels.values())


def _builds(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in _BUILD_FILES)


def _checked(path: Path) -> Path:
    if _builds(path):
        return path.resolve()
    if os.path.isfile(path) and path.name.endswith(_ARCHIVES):
        return path.absolute()
    problem = (
        "has no pyproject.toml or setup.py, and is no archive"
        if os.path.exists(path)
        else "does not exist"
    )
    raise ConfigError(
        f"The source {printable(str(path))} {problem}. "
        "Pass a project's folder, a wheel or an sdist."
    )


def _extras(names: list[str]) -> tuple[str, ...]:
    try:
        return tuple(
            sorted({canonicalize_name(n.strip(), validate=True) for n in names if n.strip()})
        )
    except (ValueError, AttributeError):
        raise ConfigError(f"extras must be names such as ['cli'], not {names!r}.") from None


def _without_credentials(text: str) -> str:
    return printable(without_login(text), 200)
