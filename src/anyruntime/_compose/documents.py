"""Parse the YAML of an untrusted project, within limits on its size once it is expanded."""

from __future__ import annotations

from pathlib import Path

import yaml

from .._core.errors import ConfigError, printable

_MAX_FILE_BYTES = 1024 * 1024
_MAX_TEXT = 4 * 1024 * 1024
_MAX_VALUES = 50_000
_MAX_DEPTH = 100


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
