"""The Python packages that a task's Compose project may read."""

from __future__ import annotations

import inspect
import os
import site
import stat
import sys
from importlib.util import find_spec
from pathlib import Path

_DEEPEST_DATA_FOLDER = 2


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
