"""Find out which images and which syntax a Dockerfile uses, before it is built.

It follows BuildKit's parser, and is free of I/O. What is malformed is left for the engine to name.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

# No image has a longer name, and a few lines of ARG could otherwise fill the memory.
_LONGEST = 512
_DEEPEST = 20
_NAME = re.compile(r"\w+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|")

Variables = Mapping[str, str | None]
_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=(.+)", re.IGNORECASE)
_HEREDOC = re.compile(r"\d*<<(-?)([^<]*)")
_PLATFORM_ARGUMENT = re.compile(r"\b(TARGET|BUILD)(PLATFORM|OS|ARCH|VARIANT)\b")
_REMOTE = re.compile(r"\w+://|git@")
_TAKE_HEREDOCS = ("RUN", "COPY", "ADD")
_OTHER_MOUNTS = ("cache", "tmpfs", "secret", "ssh")
_CLASSIC_FLAGS = ("from", "chown")

Sources = set[tuple[str, ...]]
"""These are paths in a build's context, each split into names that may hold `*` and `?`."""


class _Unknown(Exception):
    """The word is malformed, or beyond what we work out."""


class Lexer:
    def __init__(self, escape: str) -> None:
        self.escape = escape
        e = re.escape(escape)
        self._piece = re.compile(rf"{e}(.)|'([^']*+)'|\"((?:{e}.|[^\"])*+)\"|(\S)", re.DOTALL)

    def split(self, line: str) -> list[str]:
        """Split at the spaces outside quotes, and keep the quotes."""
        spans: list[list[int]] = []
        for piece in self._piece.finditer(line):
            if spans and spans[-1][1] == piece.start():
                spans[-1][1] = piece.end()
            else:
                spans.append([*piece.span()])
        return [line[start:end] for start, end in spans]

    def unquote(self, word: str) -> str:
        return self._piece.sub(lambda piece: piece[piece.lastindex or 0], word)

    def expand(self, word: str, variables: Variables) -> str | None:
        """Expand a word. None stands for what cannot be worked out, here and in `variables`."""
        try:
            return _Expansion(word, variables, self.escape).until("", 0)
        except _Unknown:
            return None


class _Expansion:
    def __init__(self, word: str, variables: Variables, escape: str) -> None:
        self._word, self._variables, self._escape, self._at = word, variables, escape, 0

    def _next(self) -> str:
        self._at += 1
        return self._word[self._at - 1 : self._at]

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._word, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def until(self, end: str, depth: int) -> str:
        """Expand up to the character `end`. An empty one is the end of the word."""
        text = ""
        while (character := self._next()) != end:
            if not character or depth > _DEEPEST or max(len(text), len(self._word)) > _LONGEST:
                raise _Unknown
            if end == "'":
                text += character
            elif character == self._escape:
                text += self._next()
            elif character == "$":
                text += self._variable(depth + 1)
            elif character in "'\"" and end != '"':
                text += self.until(character, depth + 1)
            else:
                text += character
        return text

    def _value(self, name: str) -> str:
        if (value := self._variables.get(name, "")) is None or len(value) > _LONGEST:
            raise _Unknown
        return value

    def _variable(self, depth: int) -> str:
        if not self._word.startswith("{", self._at):
            return self._value(name) if (name := self._take(_NAME)) else "$"
        self._next()
        name, operator = self._take(_NAME), self._take(_OPERATOR)
        value, operand = self._value(name), self.until("}", depth)
        is_set = bool(value) if operator.startswith(":") else name in self._variables
        match operator.removeprefix(":"):
            case "-":
                return value if is_set else operand
            case "+":
                return operand if is_set else ""
            case "#" | "##" | "%" | "%%":
                return _trimmed(value, operator, operand)
            case "/" | "//" if not re.search(r"[*?]|^/", operand):
                return value.replace(*operand.partition("/")[::2], 1 if operator == "/" else -1)
            case "?" if is_set:
                return value
            case "" if name and not operand:
                return value
        raise _Unknown


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """`#` takes a match off the front, and `%` off the back. Doubled, each takes the longest."""
    sizes = range(len(value) + 1)
    for size in sizes if len(operator) == 1 else reversed(sizes):
        at = size if operator[0] == "#" else len(value) - size
        taken, kept = (value[:at], value[at:]) if operator[0] == "#" else (value[at:], value[:at])
        if fnmatchcase(taken, pattern):
            return kept
    return value


@dataclass(frozen=True)
class Base:
    name: str | None
    """It is None if it takes a substitution that we cannot work out."""
    platform: str | None
    """This is the platform that its FROM line asks for, if any."""


@dataclass(frozen=True)
class _Instruction:
    command: str
    flags: list[tuple[str, str]]
    words: list[str]
    has_heredoc: bool

    def flag(self, name: str) -> list[str]:
        return [value for key, value in self.flags if key == name]

    def mounts(self) -> list[dict[str, str]]:
        options = (mount.split(",") for mount in self.flag("mount"))
        return [{k.lower(): v for k, _, v in (o.partition("=") for o in own)} for own in options]

    def sources(self) -> list[str]:
        """Return what it reads from the build's context, with the variables as written."""
        if self.command == "RUN":
            binds = (m for m in self.mounts() if m.get("type", "").lower() not in _OTHER_MOUNTS)
            return [m.get("source") or m.get("src", ".") for m in binds if _is_local(m.get("from"))]
        if self.command not in ("COPY", "ADD") or not all(map(_is_local, self.flag("from"))):
            return []
        words = self.words
        if words and words[0].startswith("["):
            with suppress(ValueError, RecursionError):
                words = [str(word) for word in json.loads(" ".join(words))]
        return [word for word in words[:-1] if not word.startswith("<<")]


def _is_local(stage: str | None) -> bool:
    """A variable may turn out to be empty."""
    return not stage or "$" in stage


@dataclass
class _Stage:
    name: str | None
    base: Base
    parent: int | None
    sources: list[str] = field(default_factory=list)
    """The stage copies or mounts from these stages and images."""


class Dockerfile:
    def __init__(self, content: bytes) -> None:
        # BuildKit would leave a carriage return in each line of a heredoc, which breaks a script.
        self.content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        self.is_as_saved = self.content == content
        self._lines = self.content.decode(errors="surrogateescape").split("\n")
        self._directives: dict[str, tuple[int, str]] = {}
        for number, line in enumerate(self._lines):
            if found := _DIRECTIVE.fullmatch(line.strip()):
                self._directives[found[1].lower()] = number, found[2].strip()
            elif number or not line.startswith("#!"):
                break
        self._lexer = Lexer("`" if self._directive("escape") == "`" else "\\")
        self._instructions = list(self._parse())

    def _directive(self, name: str) -> str | None:
        return self._directives.get(name, (0, None))[1]

    @property
    def frontend(self) -> str | None:
        """This is the image that the `# syntax=` line names."""
        return (self._directive("syntax") or "").partition(" ")[0] or None

    def without_frontend(self) -> Dockerfile:
        """Make the `# syntax=` line a harmless directive, so that those after it still count."""
        lines = self.content.split(b"\n")
        number = self._directives["syntax"][0]
        lines[number : number + 1] = [] if "escape" in self._directives else [b"# escape=\\"]
        return Dockerfile(b"\n".join(lines))

    @property
    def uses_platform_arguments(self) -> bool:
        words = (w for i in self._instructions for w in (*i.words, *i.flag("platform")))
        return any(map(_PLATFORM_ARGUMENT.search, words))

    @property
    def adds_remote_files(self) -> bool:
        """This is true if an ADD with no checksum names a URL, or a variable that may hold one."""
        adds = (i for i in self._instructions if i.command == "ADD" and not i.flag("checksum"))
        return any(_REMOTE.match(path) or "$" in path for add in adds for path in add.sources())

    def sources(self) -> Sources | None:
        """Return what its steps read of the context, or None if that may be anything."""
        found: Sources = set()
        for line in self._instructions:
            if line.command == "ONBUILD":
                return None
            for path in line.sources():
                if line.command == "ADD" and _REMOTE.match(path):
                    continue
                names = tuple(posixpath.normpath(f"/{path}").strip("/").split("/"))
                if names == ("",) or re.search(r"""[$'"`\\\[\s]|\*\*|\.\.""", path):
                    return None
                found.add(names)
        return found

    def buildkit_features(self) -> list[str]:
        """Name the syntax that the classic builder rejects, or worse, takes for something else."""
        found = []
        for line in self._instructions:
            found += ["a heredoc"] * line.has_heredoc
            if line.command in _TAKE_HEREDOCS:
                found += [f"{line.command} --{k}" for k, _ in line.flags if k not in _CLASSIC_FLAGS]
            elif line.command == "FROM":
                named = _PLATFORM_ARGUMENT.search(" ".join((*line.flag("platform"), *line.words)))
                found += [f"{named[0]} in FROM"] if named else []
        return list(dict.fromkeys(found))

    def bases(
        self,
        arguments: Mapping[str, str],
        predefined: Mapping[str, str],
        target: str | None,
        skips_stages: bool,
    ) -> list[Base]:
        """Return the images that a build of `target` reads. BuildKit skips the stages it can."""
        starts = [line.words for line in self._instructions if line.command == "FROM"]
        final = target or next(iter(starts[-1][2:] if starts else ()), "default").lower()
        stages = self._stages(arguments, {**predefined, "TARGETSTAGE": final})
        numbers = {stage.name: number for number, stage in enumerate(stages) if stage.name}
        numbers |= {str(number): number for number in range(len(stages))}
        last = numbers.get(target.lower()) if target else len(stages) - 1
        if last is None or not stages:
            return []
        pending = [last] if skips_stages else list(range(last + 1))
        needed: dict[int, list[Base]] = {}
        while pending:
            if (number := pending.pop()) in needed:
                continue
            stage = stages[number]
            needed[number] = [stage.base] if stage.parent is None else []
            pending += [] if stage.parent is None else [stage.parent]
            for source in stage.sources:
                if source.lower() in numbers:
                    pending.append(numbers[source.lower()])
                else:
                    needed[number].append(Base(source, stage.base.platform))
        bases = (base for number in sorted(needed) for base in needed[number])
        return [base for base in bases if base.name not in ("scratch", "")]

    def _stages(self, arguments: Mapping[str, str], predefined: Mapping[str, str]) -> list[_Stage]:
        expand = self._lexer.expand
        known: dict[str, str | None] = {k: arguments.get(k, v) for k, v in predefined.items()}
        stages: list[_Stage] = []
        earlier: dict[str | None, int] = {}
        for line in self._instructions:
            if line.command == "ARG" and not stages:  # FROM sees no other.
                for name, has_default, default in (word.partition("=") for word in line.words):
                    if name in arguments or has_default:
                        known[name] = arguments.get(name, expand(default, known))
            elif line.command == "FROM" and line.words:
                image = expand(line.words[0], known)
                platform = next((expand(word, known) for word in line.flag("platform")), None)
                parent = earlier.get(image.lower()) if image else None
                base = Base(image, platform if parent is None else stages[parent].base.platform)
                stages.append(
                    _Stage(line.words[2].lower() if line.words[2:] else None, base, parent)
                )
                earlier[stages[-1].name] = len(stages) - 1
            elif stages and line.command in _TAKE_HEREDOCS:
                named = [*line.flag("from"), *(mount.get("from", "") for mount in line.mounts())]
                stages[-1].sources += [name for name in named if not _is_local(name)]
        return stages

    def _parse(self) -> Iterator[_Instruction]:
        lines, at = self._lines, 0
        # A heredoc that never ends must not cost a search of the whole file.
        last = {
            True: {line.lstrip("\t"): number for number, line in enumerate(lines)},
            False: {line: number for number, line in enumerate(lines)},
        }
        while at < len(lines):
            text, at = self._join_lines(at)
            if not (words := self._lexer.split(text)):
                continue
            command = words[0].upper()
            acting = words[1].upper() if command == "ONBUILD" and words[1:] else command
            has_heredoc = False
            for ending, ignores_tabs in self._heredocs(words) if acting in _TAKE_HEREDOCS else ():
                if last[ignores_tabs].get(ending, -1) >= at:
                    while (lines[at].lstrip("\t") if ignores_tabs else lines[at]) != ending:
                        at += 1
                    at, has_heredoc = at + 1, True
            start = next((n for n, w in enumerate(words) if n and w[:2] != "--"), len(words))
            flags = (self._lexer.unquote(word[2:]).partition("=") for word in words[1:start])
            yield _Instruction(command, [flag[::2] for flag in flags], words[start:], has_heredoc)

    def _join_lines(self, at: int) -> tuple[str, int]:
        """Return one instruction without its comments, and the number of the line after it."""
        parts = []
        while at < len(self._lines):
            line, at = self._lines[at].rstrip(), at + 1
            if not line or line.lstrip().startswith("#"):
                continue
            if not line.endswith(self._lexer.escape) or line.endswith(self._lexer.escape * 2):
                parts.append(line)
                break
            parts.append(line[:-1])
        return "".join(parts), at

    def _heredocs(self, words: list[str]) -> Iterator[tuple[str, bool]]:
        """Yield the line that ends each heredoc, and whether tabs may come before it."""
        for word, following in zip(words, [*words[1:], ""], strict=True):
            found = _HEREDOC.fullmatch(word)
            if found and (ending := self._lexer.unquote(found[2] or following)):
                yield ending, bool(found[1])
