"""A copy of one image's Python, on which the guest runs in an image that has none."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from .boot import import_guest_source

MOUNT_POINT = "/.anyruntime"
# Started through its own loader, it needs no library of the image.
LENT_PYTHON = (
    f"{MOUNT_POINT}/loader",
    "--library-path",
    f"{MOUNT_POINT}/shared",
    f"{MOUNT_POINT}/bin/python3",
)


@cache
def copying_program() -> str:
    """Fills the mount point, and then prints a word."""
    copier = Path(__file__).with_name("_copy_python.py").read_text(encoding="utf-8")
    return f"{import_guest_source()}exec({copier!a})\ncopy_python({MOUNT_POINT!a})\nprint('copied')"
