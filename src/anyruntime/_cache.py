"""The cache keeps what has been built on disk, under a hash of all that went into it.

An entry is a folder that appears by one rename. Readers take no lock.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import platformdirs

from ._core.locks import locked, locked_now
from ._core.threads import in_thread

FORMAT = 1
VARIABLE = "ANYRUNTIME_CACHE_DIR"
_MANIFEST = "entry.json"

Kind = Literal["wheel", "pins", "environment", "python"]
Facts = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    kind: Kind
    path: Path
    label: str
    facts: Facts
    size: int
    last_used: float
    is_new: bool = False


def root() -> Path:
    chosen = os.environ.get(VARIABLE, "").strip()
    base = Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("anyruntime")
    return base.absolute() / f"installs-v{FORMAT}"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


async def find(kind: Kind, key: str) -> Entry | None:
    return await in_thread(_use, kind, root() / kind / key)


async def obtain(
    kind: Kind,
    key: str,
    label: str,
    make: Callable[[Path], Awaitable[Facts]],
    refresh: bool = False,
) -> Entry:
    """Return the entry, which `make` fills if it is missing. Other callers and processes wait."""
    path = root() / kind / key
    if not refresh and (found := await find(kind, key)):
        return found
    async with locked(_lock_file(path)):
        if not refresh and (found := await find(kind, key)):
            return found
        draft = await in_thread(_begin_draft, path)
        try:
            facts = await make(draft)
            return await in_thread(_publish, kind, draft, path, label, facts)
        finally:
            await in_thread(_remove_drafts, path)


def _read(kind: Kind, path: Path) -> Entry | None:
    """Return the entry, or None if it is missing or incomplete, as after a power cut."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((path / _MANIFEST).read_bytes())
        sizes = manifest["sizes"]
        is_whole = all(os.lstat(path / name).st_size == size for name, size in sizes.items())
        if manifest["format"] == FORMAT and is_whole:
            size, last_used = sum(sizes.values()), path.stat().st_mtime
            return Entry(kind, path, manifest["label"], manifest["facts"], size, last_used)
    return None


def _use(kind: Kind, path: Path) -> Entry | None:
    if found := _read(kind, path):
        with suppress(OSError):  # A cache may be shared read-only.
            os.utime(path)
    return found


def _begin_draft(path: Path) -> Path:
    """Each draft has a new name, as a killed harness's tool may still write to an old one."""
    return Path(tempfile.mkdtemp(prefix=f"{path.name}.draft-", dir=path.parent))


def _remove_drafts(path: Path) -> None:
    for draft in path.parent.glob(f"{path.name}.draft-*"):
        shutil.rmtree(draft, ignore_errors=True)


def _discard(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.rename(_begin_draft(path))


def _publish(kind: Kind, draft: Path, path: Path, label: str, facts: Facts) -> Entry:
    files = (file for file in draft.rglob("*") if not file.is_dir())
    sizes = {str(file.relative_to(draft)): file.lstat().st_size for file in files}
    manifest = {"format": FORMAT, "label": label, "facts": facts, "sizes": sizes}
    (draft / _MANIFEST).write_text(json.dumps(manifest))
    _discard(path)
    draft.rename(path)
    entry = _read(kind, path)
    assert entry
    return replace(entry, is_new=True)


def _lock_file(path: Path) -> Path:
    root().mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the user's source.
    path.parent.mkdir(exist_ok=True)
    return path.with_suffix(".lock")


def _places(*kinds: Kind) -> Iterator[tuple[Kind, Path]]:
    for kind in kinds or get_args(Kind):
        keys = {path.name.partition(".")[0] for path in (root() / kind).glob("[0-9a-f]*")}
        yield from ((kind, root() / kind / key) for key in sorted(keys))


def entries(*kinds: Kind) -> list[Entry]:
    """Return the entries of these kinds, or of all."""
    return [entry for place in _places(*kinds) if (entry := _read(*place))]


def prune(is_unwanted: Callable[[Entry], bool]) -> list[Entry]:
    """Remove unwanted entries and what killed builds have left. Running builds are spared."""
    removed = []
    for kind, path in _places():
        with suppress(BlockingIOError), locked_now(_lock_file(path)):
            entry = _read(kind, path)
            if entry is None or is_unwanted(entry):
                _discard(path)
                removed += [entry] if entry else []
            _remove_drafts(path)
    return removed
