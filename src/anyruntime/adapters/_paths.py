"""Paths in a sandbox, as the frameworks' own providers read them."""

from __future__ import annotations

import os


def literal(path: str | os.PathLike[str]) -> str:
    """Keep a leading `~` from meaning the home, as no framework expands it.

    A task must find the same files here as on its framework's own provider.
    """
    text = os.fspath(path)
    return f"./{text}" if text.partition("/")[0] == "~" else text
