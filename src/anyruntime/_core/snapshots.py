"""A sandbox's files, kept for others to start from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .tasks import uninterrupted

if TYPE_CHECKING:
    from .runtime import Runtime


class Snapshot:
    """Pass `id` as the option `snapshot`. It holds files, not processes."""

    def __init__(self, runtime: Runtime, *, id: str, created: float, source: str) -> None:
        """`runtime` is any that reaches the same engine or account, running or not."""
        self._runtime = runtime
        self.type, self.id = runtime.config.type, id
        self.created = created
        """Seconds since the epoch."""
        self.source = source
        """The sandbox that it was taken of."""

    def __repr__(self) -> str:
        return f"<Snapshot {self.id}>"

    async def delete(self) -> None:
        """Remove it, even if cancelled meanwhile. Safe to repeat."""
        await uninterrupted(self._runtime._remove_snapshot(self.id))
