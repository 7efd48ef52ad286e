"""Read the YAML of an untrusted project, for its size and for the files that Compose would open.

Compose's output no longer shows where those files were. The size is counted as Compose would
expand the project.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from string import Template

import yaml

from .._core.errors import ConfigError, printable
from .trust import Folders, outside

_MAX_FILE_BYTES = 1024 * 1024
_MAX_TEXT = 4 * 1024 * 1024
_MAX_VALUES = 50_000
_MAX_DEPTH = 100
_MAX_SERVICES = 1000
_MAX_FILE_DEPTH = 50
# A file counts as this many keys and values, as opening it takes time even if it is empty.
_COST_OF_A_FILE = 50
_REMOTE = re.compile(r"[A-Za-z][\w+.-]*:|[\w.-]+@|github\.com/|~")
_BINARY = "tag:yaml.org,2002:binary"


def too_large(file: Path, what: str) -> ConfigError:
    return ConfigError(
        f"The Compose project is too large at {printable(str(file))}: it {what}. "
        "Make it smaller, or pass Compose(..., trust=True)."
    )


class Budget:
    """Count a project's size against the limits. A part that is used twice is counted twice."""

    def __init__(self) -> None:
        self._values = self._text = 0

    def spend(self, file: Path, values: int = 1, text: int = 0, depth: int = 0) -> None:
        self._values += values
        self._text += text
        expanded = "with its aliases, includes and extends expanded"
        if depth > _MAX_DEPTH:
            raise too_large(file, f"is nested more than {_MAX_DEPTH} levels deep")
        if self._values > _MAX_VALUES:
            raise too_large(file, f"has more than {_MAX_VALUES:,} keys and values, {expanded}")
        if self._text > _MAX_TEXT:
            raise too_large(file, f"has more than 4 MiB of text, {expanded}")

    def spend_on(self, file: Path, root: yaml.Node) -> None:
        """Count a node as if each alias in it were written out."""
        pending = [(root, 0)]
        while pending:
            node, depth = pending.pop()
            if isinstance(node, yaml.ScalarNode):
                self.spend(file, 0, len(node.value))
                continue
            is_mapping = isinstance(node, yaml.MappingNode)
            children = [part for pair in node.value for part in pair] if is_mapping else node.value
            self.spend(file, len(children), depth=depth + 1)
            pending += ((child, depth + 1) for child in children)

    def parse(self, file: Path) -> list[yaml.Node]:
        """Return the documents of a file, and count them."""
        check_size(file)
        try:
            return self.parse_text(file, file.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
            raise ConfigError(
                f"The Compose file {file} cannot be read as UTF-8 YAML: {printable(str(error))}"
            ) from None

    def parse_text(self, file: Path, text: str) -> list[yaml.Node]:
        """Parse and count a file that has been read. Raise YAMLError if it is not YAML."""
        check_text(file, text)
        # The parser in C takes tabs as Compose's does.
        documents = list(yaml.compose_all(text, yaml.CSafeLoader))
        self.spend(file, len(documents), len(text))
        for document in documents:
            self.spend_on(file, document)
        return documents


def check_size(file: Path) -> None:
    """Check a file before it is opened, as it may be huge, a device or a FIFO."""
    if not file.is_file() or file.stat().st_size > _MAX_FILE_BYTES:
        raise ConfigError(f"The Compose file {file} is not a file of at most 1 MiB. Check it.")


def check_text(file: Path, text: str) -> None:
    """Check YAML before it is made into nodes, which take far more room and the parser's stack."""
    budget, depth = Budget(), 0
    budget.spend(file, 0, len(text))
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        budget.spend(file, isinstance(event, yaml.NodeEvent), depth=depth)


def _entries(node: yaml.Node | None) -> Iterator[tuple[str, yaml.Node]]:
    """Yield the entries of a mapping and of all that it merges in, even those overridden."""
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
            elif isinstance(key, yaml.ScalarNode):
                yield key.value, value


def _values(node: yaml.Node | None, *keys: str) -> list[yaml.Node]:
    return [value for key, value in _entries(node) if key in keys]


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _services_of(documents: list[yaml.Node]) -> dict[str, list[yaml.Node]]:
    """Return every definition of each service, by its name."""
    services: dict[str, list[yaml.Node]] = {}
    for document in documents:
        for name, service in chain.from_iterable(map(_entries, _values(document, "services"))):
            services.setdefault(name, []).append(service)
    return services


class References:
    """Walk a project's files, and note each reference that leads where it may not read."""

    def __init__(self, folders: Folders, variables: Mapping[str, str]) -> None:
        self._folders, self._variables = folders, variables
        self._budget = Budget()
        self._open: list[tuple[str, str, bool]] = []
        self._extended: set[Path] = set()
        self._services: dict[Path, dict[str, list[yaml.Node]]] = {}
        self._names: set[str] = set()
        self.findings: list[str] = []

    def scan_project(self, files: Sequence[Path], folder: Path, is_nested: bool = False) -> None:
        if not self._folders.may_read(folder / ".env"):
            self.findings.append(outside(f"{folder / '.env'}, a link that leads"))
        for file in files:
            self._scan(file, folder, is_nested)

    def _scan(self, file: Path, folder: Path, is_nested: bool) -> None:
        key = (os.path.realpath(file), os.path.realpath(folder), is_nested)
        self._budget.spend(file, _COST_OF_A_FILE)
        if key in self._open or not os.path.exists(file):  # Compose reports both.
            return
        if len(self._open) == _MAX_FILE_DEPTH:
            raise too_large(file, f"has a chain of more than {_MAX_FILE_DEPTH} files")
        documents = self._budget.parse(file)
        self._services[file] = services = _services_of(documents)
        self._names.update(services)
        if len(self._names) > _MAX_SERVICES:
            raise too_large(file, f"has more than {_MAX_SERVICES:,} services")
        self._open.append(key)
        for document in documents:
            for includes in _values(document, "include"):
                for include in _items(includes):
                    # Compose starts those from its own folder, and not from the file's.
                    if is_nested and _values(include, "env_file", "project_directory"):
                        self.findings.append(f"{file}: env_file or project_directory of an include")
                    self._scan_include(include, folder)
        for name, definitions in services.items():
            for service in definitions:
                for option in ("env_file", "label_file"):
                    self._paths(f"services.{name}.{option}", _values(service, option), folder)
                self._scan_bases(f"services.{name}.extends", service, file, folder)
        self._open.pop()

    def _scan_bases(self, where: str, service: yaml.Node, file: Path, folder: Path) -> None:
        """Count each service that this one extends, directly or not, and scan their files."""
        pending, seen = [(service, file, folder)], {service}
        while pending:
            service, file, folder = pending.pop()
            for extends in _values(service, "extends"):
                others = self._paths(where, _values(extends, "file"), folder)
                for other in others:
                    if other not in self._extended:
                        self._extended.add(other)
                        self._scan(other, other.parent, is_nested=True)
                names = [extends, *_values(extends, "service")]
                for place in [(other, other.parent) for other in others] or [(file, folder)]:
                    self._budget.spend(file, len(names))
                    for base in self._named(place[0], names):
                        self._budget.spend_on(place[0], base)
                        if base not in seen:
                            seen.add(base)
                            pending.append((base, *place))

    def _named(self, file: Path, names: list[yaml.Node]) -> Iterator[yaml.Node]:
        for name in names:
            if isinstance(name, yaml.ScalarNode):
                text = self._template(name).safe_substitute(self._variables)
                yield from self._services.get(file, {}).get(text, ())

    def _template(self, node: yaml.ScalarNode) -> Template:
        """Return the node as a template, and count the text that its variables stand for."""
        uses = Template.pattern.finditer(node.value)
        size = sum(len(self._variables.get(use["named"] or use["braced"], "")) for use in uses)
        self._budget.spend(Path(self._open[-1][0]), 0, size)
        return Template(node.value)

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
        template = self._template(node)
        try:
            text = template.substitute(self._variables)
        except (KeyError, ValueError):
            self.findings.append(f"{where}: {node.value}, which depends on more than `variables`")
            return None
        # Compose takes ".." out of a relative path before the kernel sees it.
        path = Path(text if os.path.isabs(text) else os.path.normpath(folder / text))
        if node.tag == _BINARY or "\0" in text or _REMOTE.match(text):
            self.findings.append(f"{where}: {text}, which is not a plain local path")
        elif not self._folders.may_read(path):
            self.findings.append(outside(f"{where}: {text},"))
        else:
            return path
        return None
