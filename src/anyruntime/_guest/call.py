"""The guest's side of one stream."""

from __future__ import annotations

import errno

from .framing import ERROR, RESULT, Message, ProtocolError, message_frame
from .launch import CannotLimit
from .tree import TooLarge
from .users import CannotSwitch, NoSuchUser, UnmappedId

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .harness import Harness
    from .sandbox import Sandbox


class Refusal(Exception):
    """A failure that is reported to the harness under a fixed code."""

    def __init__(self, code: str, cause: OSError | None = None) -> None:
        self.message = {**(_describe(cause) if cause else {}), "code": code}


def _describe(error: Exception) -> Message:
    if isinstance(error, Refusal):
        return error.message
    if isinstance(error, OSError):
        # It is sent by name, as the numbers differ between the sandbox's system and the harness's.
        name = errno.errorcode.get(error.errno or 0, "EIO")
        path = error.filename if isinstance(error.filename, str) else ""
        return {"code": "os", "errno": name, "path": path[:4096]}
    if isinstance(error, CannotLimit):
        return {"code": "cannot_limit", "detail": str(error)}
    codes = {
        NoSuchUser: "unknown_user",
        UnmappedId: "unmapped_id",
        CannotSwitch: "cannot_switch",
        TooLarge: "too_large",
    }
    # Only the type is sent, as the text of an exception could quote a variable's value.
    return {"code": codes.get(type(error), "internal"), "detail": type(error).__name__}


class Call:
    """Subclasses begin the work, react to frames, and finish exactly once."""

    # If this is true, the sandbox does not count as idle while the call is open.
    is_activity = True

    def __init__(
        self, sandbox: Sandbox, harness: Harness, stream: int, on_done: Callable[[int], None]
    ) -> None:
        self.sandbox, self.harness, self.wire, self.stream = sandbox, harness, harness.wire, stream
        self.done = False
        self._on_done = on_done

    def begin(self, request: Message) -> None:
        raise NotImplementedError

    def on_data(self, substream: int, data: memoryview) -> None:
        raise ProtocolError("data for a call that takes none")

    def on_end(self, substream: int) -> None:
        raise ProtocolError("an end of data for a call that takes none")

    def on_credit(self, substream: int, amount: int) -> None:
        raise ProtocolError("credit for a call that sends nothing")

    def cancel(self) -> None:
        raise Refusal("cancelled")

    def abandon(self) -> None:
        """React to the departure of its harness, which the sandbox outlives."""
        self.attempt(self.cancel)

    def release(self) -> None:
        """Let go of descriptors and timers, however the call ended."""

    def finish(self, result: Message) -> None:
        self._end(RESULT, result)

    def attempt(self, action: Callable[..., None], *args: Any) -> None:
        """Run one step. Its failure ends this call, and no other."""
        try:
            action(*args)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._end(ERROR, _describe(error))

    def _end(self, kind: int, message: Message) -> None:
        if not self.done:
            self.done = True
            self.release()
            self.wire.send(message_frame(self.stream, kind, message))
            self._on_done(self.stream)
