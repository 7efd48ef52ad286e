"""The files that Compose would read while it interprets a project.

Its output no longer shows where they were, so they are found in the YAML first.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path
from string import Template

import yaml
from yaml import CSafeLoader as _Loader

from .._core.errors import ConfigError, printable
from .folders import OUTSIDE, Folders

MAX_FILE_BYTES = 1024 * 1024
_MAX_DEPTH = 100
_REMOTE = re.compile(r"[A-Za-z][\w+.-]*:|[\w.-]+@|github\.com/|~")
_BINARY = "tag:yaml.org,2002:binary"


def _entries(node: yaml.Node | None) -> Iterator[tuple[str, yaml.Node]]:
    """Of a mapping, and of all that it merges in, even where another overrides them."""
    pending, seen = [node], set()
    while pending:
        if id(node := pending.pop()) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value == "<<" or key.tag.endswith(":merge"):
                pending.append(value)
            elif key.tag == _BINARY:
                raise ConfigError("A key of a Compose file is !!binary. Write it as text.")
            else:
                yield key.value, value


def _values(node: yaml.Node | None, *keys: str) -> list[yaml.Node]:
    return [value for key, value in _entries(node) if key in keys]


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


class References:
    """Walks a project's files, and notes each reference that leads where it may not read."""

    def __init__(self, folders: Folders, variables: Mapping[str, str]) -> None:
        self._folders, self._variables = folders, variables
        self._seen: set[tuple[str, str, bool]] = set()
        self.outside: list[str] = []

    def scan_project(self, files: Sequence[Path], folder: Path, is_nested: bool = False) -> None:
        if not self._folders.may_read(folder / ".env"):
            self.outside.append(f"{folder / '.env'}, a link that leads {OUTSIDE}")
        for file in files:
            self._scan(file, folder, is_nested)

    def _scan(self, file: Path, folder: Path, is_nested: bool) -> None:
        key = (os.path.realpath(file), os.path.realpath(folder), is_nested)
        if key in self._seen or not file.exists():  # Compose reports what is missing.
            return
        self._seen.add(key)
        for document in _parse(file):
            for includes in _values(document, "include"):
                for include in _items(includes):
                    # Compose starts those from its own folder, and not from the file's.
                    if is_nested and _values(include, "env_file", "project_directory"):
                        self.outside.append(f"{file}: env_file or project_directory of an include")
                    self._scan_include(include, folder)
            for services in _values(document, "services"):
                for name, service in _entries(services):
                    self._scan_service(f"services.{name}", service, folder)

    def _scan_service(self, where: str, service: yaml.Node, folder: Path) -> None:
        for key in ("env_file", "label_file"):
            self._paths(f"{where}.{key}", _values(service, key), folder)
        for extends in _values(service, "extends"):
            for file in self._paths(f"{where}.extends", _values(extends, "file"), folder):
                self._scan(file, file.parent, is_nested=True)

    def _scan_include(self, include: yaml.Node, folder: Path) -> None:
        files = self._paths("include", [include], folder)
        self._paths("include.env_file", _values(include, "env_file"), folder)
        chosen = _values(include, "project_directory")
        folders = self._paths("include.project_directory", chosen, folder)
        for own_folder in folders or [file.parent for file in files[:1]]:
            self.scan_project(files, own_folder, is_nested=True)

    def _paths(
        self, where: str, nodes: list[yaml.Node], folder: Path, depth: int = 0
    ) -> list[Path]:
        """Each node is a path, a table with a `path`, or a list of those."""
        paths = []
        for node in chain.from_iterable(map(_items, nodes)):
            if not isinstance(node, yaml.ScalarNode):
                inner = _values(node, "path") if depth < 2 else []
                paths += self._paths(where, inner, folder, depth + 1)
            elif path := self._path(where, node, folder):
                paths.append(path)
        return paths

    def _path(self, where: str, node: yaml.ScalarNode, folder: Path) -> Path | None:
        try:
            text = Template(node.value).substitute(self._variables)
        except (KeyError, ValueError):
            self.outside.append(f"{where}: {node.value}, which depends on more than `variables`")
            return None
        # Compose takes ".." out of a relative path before the kernel sees it.
        path = Path(text if os.path.isabs(text) else os.path.normpath(folder / text))
        if node.tag == _BINARY or "\0" in text or _REMOTE.match(text):
            self.outside.append(f"{where}: {text}, which is not a plain local path")
        elif not self._folders.may_read(path):
            self.outside.append(f"{where}: {text}, {OUTSIDE}")
        else:
            return path
        return None


def _nesting(event: yaml.Event) -> int:
    return isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)


def _parse(file: Path) -> list[yaml.Node]:
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(f"The Compose file {file} is not a file of at most 1 MiB. Check it.")
    try:
        text = file.read_text(encoding="utf-8-sig")
        # The parser in C takes tabs as Compose's does, but deep nesting overflows its stack.
        depths = accumulate(map(_nesting, yaml.parse(text, _Loader)))
        if any(depth > _MAX_DEPTH for depth in depths):
            raise RecursionError("it is nested too deeply")
        return list(yaml.compose_all(text, _Loader))
    except (OSError, UnicodeDecodeError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(
            f"The Compose file {file} cannot be read as UTF-8 YAML: {printable(str(error))}"
        ) from None
