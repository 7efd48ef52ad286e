"""An image or a snapshot is a folder that holds its layers. It exists once its record does."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

_FILE = "record.json"


@dataclass(frozen=True)
class StoredImage:
    id: str
    name: str
    layers: tuple[str, ...]
    """These are keys of layers, the bottom one first. None comes twice."""
    config: Mapping[str, Any] = field(repr=False)
    """It has those of Env, User, WorkingDir, Entrypoint and Cmd that the image sets."""
    platform: str | None


@dataclass(frozen=True)
class Record:
    image: StoredImage
    created: float
    source: str
    """For a snapshot, this is its sandbox. For an image, it tells whether the origin changed."""


def read_record(folder: Path) -> Record | None:
    """Return None if it is missing or incomplete, as after a power cut."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        with open(f"{folder}/{_FILE}", "rb") as file:
            data = file.read()
        return _parse(data)
    return None


@lru_cache(maxsize=16)
def _parse(data: bytes) -> Record:
    """The sandboxes of one image share the result, so nobody may change it."""
    table = json.loads(data)
    image = StoredImage(**{**table["image"], "layers": tuple(table["image"]["layers"])})
    return Record(image, table["created"], table["source"])


def write_record(folder: Path, record: Record) -> None:
    draft = folder / f"{_FILE}.new"
    draft.write_text(json.dumps(asdict(record)))
    draft.replace(folder / _FILE)


def remove_record(folder: Path) -> bool:
    """Return whether there was one."""
    try:
        os.unlink(folder / _FILE)
    except FileNotFoundError:
        return False
    return True
