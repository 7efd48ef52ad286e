"""Turning Inspect's sandbox config into an unstarted Runtime."""

from __future__ import annotations

import inspect
import json
import os
import re
import site
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import ComposeConfig, is_dockerfile

import anyruntime as ar

from ..._compose.documents import Budget, check_size
from ..._core.errors import cannot_honour
from ._single_service import KEEP_ALIVE, NAME_AN_IMAGE, options_of

LABEL = "inspect-ai.task"
PROFILE_VARIABLE = "ANYRUNTIME_INSPECT_PROFILE"
TRUST_VARIABLE = "ANYRUNTIME_INSPECT_TRUST"
READABLE_VARIABLE = "ANYRUNTIME_INSPECT_READABLE"

# This is what Inspect's own provider uses.
_DEFAULT_IMAGE = "python:3.12-bookworm"

_SOURCES = (
    *("image", "dockerfile", "build_context", "build_args", "build_target"),
    *("command", "compose", "snapshot"),
)
_DEEPEST_DATA_FOLDER = 2


@dataclass(frozen=True)
class _Sample:
    metadata: Mapping[str, object]
    scratch: Path


class _ComposeLoader(yaml.SafeLoader):
    """Lets Compose's own tags, such as !reset, through."""


_ComposeLoader.add_constructor("!reset", lambda *_: None)
_ComposeLoader.add_constructor("!override", lambda *_: None)
# These stay text, as converting them can fail or take minutes.
for _kind in ("int", "float", "timestamp"):
    _ComposeLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def default_spec() -> str:
    return os.environ.get(PROFILE_VARIABLE, "").strip() or "docker"


def runtime_for(
    task_name: str, config: object, metadata: Mapping[str, object], scratch: Path
) -> ar.Runtime:
    """`scratch` takes a generated Compose file, and must last until the start is over."""
    spec = default_spec()
    # Listing the backends reads every package's entry points, which a task's path is spared.
    if isinstance(config, str) and (
        config.lower().endswith(".toml") or (os.sep not in config and config in ar.backend_names())
    ):
        spec, config = config, None
    profile = ar.create(spec)
    base = profile.config
    options = base._given()
    if config is not None:
        options = {key: value for key, value in options.items() if key not in _SOURCES}
        options |= _from_task(profile, config, _Sample(metadata, scratch))
    if "fallback_workdir" in type(base).model_fields:
        options.setdefault("fallback_workdir", "/")
    has_source = any(options.get(key) for key in _SOURCES if key != "command")
    if ar.Capability.TASK_IMAGES in profile.capabilities and not has_source:
        options["image"] = _DEFAULT_IMAGE
    if ar.Capability.NETWORK_POLICY in profile.capabilities and not options.get("compose"):
        options.setdefault("network", "none")
    options.setdefault("name", task_name)
    options["labels"] = {**base.labels, LABEL: task_name}
    return ar.create(base.type, **options)


def _from_task(profile: ar.Runtime, config: object, sample: _Sample) -> dict[str, Any]:
    base, has = profile.config, type(profile).capabilities
    only_images = ar.Capability.TASK_IMAGES in has and ar.Capability.COMPOSE not in has
    if isinstance(config, ComposeConfig):
        table = config.model_dump(mode="json", by_alias=True, exclude_none=True)
        if only_images:
            file = _written(table, sample)  # Read back, its numbers are text, as a file's are.
            return options_of(_load(file, _read(file), trust=True), base)
        return {"compose": _generated(table, Path.cwd(), sample)}
    if not isinstance(config, str):
        raise ar.ConfigError(
            f"The sandbox config cannot be {type(config).__name__}. Pass a ComposeConfig, or the "
            "path of a Dockerfile, a Compose file or a TOML profile."
        )
    path = _real_place(Path(config), sample)
    if is_dockerfile(config):
        if only_images and not isinstance(base, ar.DockerConfig):
            advice = f"Run this task on Docker. Or build {path} elsewhere, {NAME_AN_IMAGE}"
            raise cannot_honour(base.type, "dockerfile", advice, "it builds no images")
        return _from_dockerfile(base, path, sample)
    if only_images:
        return options_of(_load(path, _read_compose(path), _is_trusted()), base)
    return {"compose": _project(path, path.parent, sample)}


def _real_place(path: Path, sample: _Sample) -> Path:
    """Inspect follows links, so a file's relative paths start from where it really is.

    That folder becomes the project's own, so without trust a link must stay in the task's package.
    """
    path, target = Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))
    if target == path or _is_trusted():
        return target
    return target if any(map(target.is_relative_to, _own_packages(path, sample))) else path


def _from_dockerfile(base: ar.RuntimeConfig, path: Path, sample: _Sample) -> dict[str, Any]:
    """One container starts sooner, but only Compose builds off Docker."""
    if isinstance(base, ar.DockerConfig):
        _read(path)  # So that a wrong path fails once, and not in each sample.
        return {"dockerfile": path, "command": KEEP_ALIVE}
    service = {
        "build": {"context": ".", "dockerfile": path.name.replace("$", "$$")},
        "command": KEEP_ALIVE,
        "init": True,
        **({} if "network" in base.model_fields_set else {"network_mode": "none"}),
    }
    return {"compose": _generated({"services": {"default": service}}, path.parent, sample)}


def _generated(table: Mapping[str, object], folder: Path, sample: _Sample) -> ar.Compose:
    return _project(_written(table, sample), folder, sample)


def _written(table: Mapping[str, object], sample: _Sample) -> Path:
    file = sample.scratch / "compose.yaml"
    file.write_text(json.dumps(table, ensure_ascii=False), encoding="utf-8")
    return file


def _project(file: Path, folder: Path, sample: _Sample) -> ar.Compose:
    trust = _is_trusted()
    text = _read_compose(file)
    words = set(re.findall(r"\w+", text))
    variables = {name: os.environ[name] for name in words & os.environ.keys()} if trust else {}
    for key, value in sample.metadata.items():
        if (name := f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}") in text:
            variables[name] = str(value)
    main = _default_service(file, text, trust)
    readable = [*_own_packages(file, sample), *_named_folders()]
    return ar.Compose(file, main, variables, trust=trust, directory=folder, readable=readable)


def _own_packages(file: Path, sample: _Sample) -> list[Path]:
    """Return the packages of the file and of the task, which may generate the file elsewhere."""
    places = [running_task_folder(), None if file.parent == sample.scratch else file.parent]
    packages = (top_level_package(place) for place in places if place)
    return list(dict.fromkeys(filter(None, packages)))


def _named_folders() -> list[Path]:
    names = map(str.strip, os.environ.get(READABLE_VARIABLE, "").split(os.pathsep))
    paths = [Path(os.path.expanduser(name)) for name in names if name]
    if missing := [path for path in paths if not os.path.exists(path)]:
        raise ar.ConfigError(
            f"There is no folder or file at {missing[0]}. Check {READABLE_VARIABLE}, which takes "
            f"paths with {os.pathsep!r} between them."
        )
    return paths


def _default_service(file: Path, text: str, trust: bool) -> str:
    """Follow Inspect's rule, under which a service named `main` is like any other."""
    services = _load(file, text, trust).get("services") or {}
    marks = {name: keys.get("x-default") for name, keys in services.items() if keys}
    return str(next((name for name, mark in marks.items() if mark and mark != "0"), "default"))


def _load(file: Path, text: str, trust: bool) -> dict[Any, Any]:
    """Parse a Compose file, in which each service is then a table or empty."""
    text = text.replace("\t", " ")  # Compose takes tabs between words, and this parser does not.
    with suppress(yaml.YAMLError, AttributeError, KeyError, RecursionError):
        if not trust:  # Loading the file expands its merge keys.
            Budget().parse_text(file, text)
        document: dict[Any, Any] = yaml.load(text, _ComposeLoader)
        if all(isinstance(keys or {}, dict) for keys in (document.get("services") or {}).values()):
            return document
    raise ar.ConfigError(
        f"{file} is not a Compose file of one YAML document. Mend it, or if it is a profile, "
        "end its name in .toml."
    )


def _is_trusted() -> bool:
    value = os.environ.get(TRUST_VARIABLE, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ar.ConfigError(f"{TRUST_VARIABLE} is neither true nor false. Set it to 1 or 0.")
    return value in ("1", "true")


def _read_compose(file: Path) -> str:
    if not _is_trusted() and file.exists():
        check_size(file)
    return _read(file)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ar.ConfigError(
            f"The sandbox config {path} cannot be read: {error.strerror}. Check the path."
        ) from None


def running_task_folder() -> Path | None:
    """The folder of the file that defines the current sample's task, if Inspect can tell."""
    try:  # Inspect has no public call for this, and a release without these is still usable.
        from inspect_ai._util.registry import registry_lookup
        from inspect_ai.log._samples import sample_active
    except ImportError:
        return None
    sample = sample_active()
    function = sample and registry_lookup("task", sample.task)
    code = getattr(function and inspect.unwrap(function), "__code__", None)
    file = Path(code.co_filename if code else "")
    return file.parent if file.is_absolute() else None


def top_level_package(folder: Path) -> Path | None:
    """The outermost package around `folder`, which itself may be a plain folder of data.

    A stray `__init__.py` further up does not count: above a gap, only a package that Python
    would import does.
    """
    found: Path | None = None
    for height, candidate in enumerate((folder := folder.resolve(), *folder.parents)):
        if _is_too_wide(candidate):
            break
        is_near = found.parent == candidate if found else height <= _DEEPEST_DATA_FOLDER
        if (candidate / "__init__.py").is_file() and (is_near or _is_importable(candidate)):
            found = candidate
    return found


def _is_too_wide(folder: Path) -> bool:
    """Whether it holds more than one package would, whatever files lie in it."""
    home = os.path.expanduser("~")
    shared = (home, sys.prefix, site.getusersitepackages(), *site.getsitepackages())
    return (
        folder.name in ("site-packages", "dist-packages")
        or str(folder.parent) in ("/home", "/Users")
        or any(Path(path).resolve().is_relative_to(folder) for path in shared)
        or (folder.is_dir() and bool(folder.stat().st_mode & stat.S_ISVTX))  # As /var/tmp is.
    )


def _is_importable(package: Path) -> bool:
    """Nothing is imported, as the name has no dot."""
    try:
        spec = find_spec(package.name) if package.name.isidentifier() else None
    except ValueError:  # A module of that name is loaded, and has no spec.
        return False
    places = spec and spec.submodule_search_locations
    return any(Path(place).resolve() == package for place in places or ())
