"""What a builder reports, kept so that a failure can quote the output of its step."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from typing import Any

from .._core.errors import printable
from .buildkit.protobuf import Message
from .images import progress

_KEPT_BYTES = 8192
_QUOTED_LINES = 20
# The fields of BuildKit's StatusResponse, Vertex and VertexLog. A vertex is a step.
_STEPS, _LOGS = 1, 3
_DIGEST, _NAME, _STARTED, _ERROR = 1, 3, 5, 7
_OUTPUT = 4
# The classic builder runs one step at a time, and so has one log.
_CLASSIC = ""


class BuildLog:
    def __init__(self) -> None:
        self._output: dict[str, bytes] = {}
        self._started: set[str] = set()
        self._failed = _CLASSIC

    def add(self, message: dict[str, Any]) -> None:
        if message.get("id") == "moby.buildkit.trace":
            with suppress(ValueError):  # A report that cannot be read is no reason to fail.
                self._add_status(Message(base64.b64decode(message.get("aux") or "")))
        elif text := message.get("stream"):
            self._append(_CLASSIC, text.encode(errors="replace"))
            if text.lower().startswith("step "):
                _report(text)

    def _add_status(self, status: Message) -> None:
        for step in status.messages(_STEPS):
            digest, name, error = step.text(_DIGEST), step.text(_NAME), step.text(_ERROR)
            if step.data(_STARTED) and digest not in self._started:
                self._started.add(digest)
                # The rest of the name has the values of `build_args` filled in.
                if heading := re.match(r"\[.*?\d+/\d+\] [A-Z]+", name):
                    _report(heading[0])
            # Stages run side by side, and the first failure cancels the others.
            if error and not error.endswith("context canceled") and self._failed == _CLASSIC:
                self._failed = digest
        for log in status.messages(_LOGS):
            self._append(log.text(_DIGEST), log.data(_OUTPUT))

    def _append(self, step: str, output: bytes) -> None:
        self._output[step] = (self._output.get(step, b"") + output)[-_KEPT_BYTES:]

    def ending(self) -> str:
        """The last lines of the step that failed."""
        lines = self._output.get(self._failed, b"").decode(errors="replace").splitlines()
        return printable("\n".join([*filter(str.strip, lines)][-_QUOTED_LINES:]), 4000)


def _report(step: str) -> None:
    progress.info("Building: %s", printable(step.partition("\n")[0][:200]))
