"""A sandbox's files, kept for others to start from."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol

from . import registry
from .tasks import to_the_end


class _Configured(Protocol):
    @property
    def config(self) -> Any: ...


class Snapshot:
    """Pass it, or its `id`, as the option `snapshot`. It holds files, not processes.

    It can be pickled. The pickle includes the config of its sandbox, with the values of `env`.
    """

    _place: Mapping[str, object] = MappingProxyType({})

    def __init__(
        self,
        runtime: _Configured,
        *,
        id: str,
        created: float,
        source: str,
        place: Mapping[str, object] | None = None,
    ) -> None:
        """`runtime` is any Runtime or Provider that reaches the same engine or account.

        `place` holds options that say where it is, for its copies and its pickle. Give those whose
        defaults may differ later, or in another process.
        """
        twin = getattr(runtime, "_twin", None)
        self._runtime: Any = runtime
        self._class, self._config = None, runtime.config
        if twin is not None:  # A provider has no twin, and no policy in force.
            self._runtime, self._class = twin, rebuildable(type(twin))
            if twin.network_policy != runtime.config.network:
                self._config = runtime.config.model_copy(update={"network": twin.network_policy})
        if place:
            self._place, self._config = dict(place), self._config.model_copy(update=place)
        self.type: str = runtime.config.type
        self.id = id
        self.created = created
        """Seconds since the epoch."""
        self.source = source
        """The sandbox that it was taken of."""

    def __repr__(self) -> str:
        return f"<Snapshot {self.id}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot):
            return NotImplemented
        return (self.type, self.id) == (other.type, other.id)

    def __hash__(self) -> int:
        return hash((self.type, self.id))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runtime": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_config" not in state:  # The first release pickled the runtime instead.
            self._class, self._config = rebuildable(type(self._runtime)), self._runtime.config

    async def delete(self) -> None:
        """Remove it, even if cancelled meanwhile. Safe to repeat."""
        if self._runtime is None:
            self._runtime = (self._class or registry.load(self.type))(self._config)
        source = self._runtime
        remove = source._remove_snapshot if hasattr(source, "_twin") else source.remove_snapshot
        await to_the_end(lambda: remove(self.id), f"The snapshot {self.id} could not be deleted")


def rebuildable(cls: type[Any]) -> type | None:
    """The class, if it takes a config alone. A subclass may know the way to its engine."""
    try:
        inspect.signature(cls.__init__).bind("self", "config")
    except TypeError:
        return None
    return cls


def as_snapshot(value: object) -> Snapshot | None:
    """The Snapshot that the value is, or that it wraps for `anyruntime.sync`."""
    snapshot = value if isinstance(value, Snapshot) else getattr(value, "_inner", None)
    return snapshot if isinstance(snapshot, Snapshot) else None
