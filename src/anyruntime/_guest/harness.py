"""One harness as the guest sees it: its stream, its calls, and when it counts as gone."""

from __future__ import annotations

import os

from .framing import GOODBYE, Message, message_frame
from .loop import Callback, Loop
from .wire import Wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable


class Harness:
    def __init__(self, loop: Loop, number: int, on_gone: Callable[[Harness], None]) -> None:
        """The harness that starts the sandbox has the number 0."""
        self._loop, self.number, self._on_gone = loop, number, on_gone
        self.wire = Wire(loop)
        self.wire.on_cut = self._on_cut
        # This maps each open stream to what its call does if the harness leaves.
        self.on_leaving: dict[int, Callback] = {}
        self.ports: set[tuple[str, int]] = set()
        self.resume_within: float | None = None
        self.last_attempt = 0
        self.is_gone = self.parks = False
        # While it is parked, this descriptor is closed as soon as more than `seen` bytes are sent.
        self.watcher: int | None = None
        self.seen = 0
        self._orphan_timeout: float | None = None

    def configure(self, request: Message) -> None:
        self.resume_within, self.parks = request.get("resume_within"), request.get("parks", False)
        if self.resume_within:
            self.wire.keep_for_replay()
        self.expect_beats(request.get("orphan_timeout"))

    def expect_beats(self, orphan_timeout: float | None) -> None:
        if orphan_timeout != self._orphan_timeout:
            self._orphan_timeout = orphan_timeout
            self.note_heard()

    def note_heard(self) -> None:
        if self._orphan_timeout and (self.parks or not self.wire.is_cut):
            self._loop.set_timer(self, self._orphan_timeout, self.dismiss)

    def _on_cut(self) -> None:
        if not self.resume_within:
            self.dismiss()
        elif not self.parks:
            self._loop.set_timer(self, self.resume_within, self.dismiss)

    def wake(self) -> None:
        if self.watcher is not None:
            os.close(self.watcher)
            self.watcher = None

    def resume(self, input_fd: int, output_fd: int) -> None:
        self.wake()
        self.wire.attach(input_fd, output_fd)
        self._loop.clear_timer(self)
        self.note_heard()

    def dismiss(self) -> None:
        """Give the harness up. If it can still hear, it learns of that."""
        self._on_gone(self)
        self.is_gone = True
        self.wake()
        self._loop.clear_timer(self)
        self.wire.on_cut = lambda: None
        self.wire.send(message_frame(0, GOODBYE, {"reason": "host_gone"}))
        self.wire.flush()
        self.wire.close()
