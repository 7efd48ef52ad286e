"""What a check is, and the few helpers that checks are written with."""

from __future__ import annotations

import asyncio
import os
import reprlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._core.capabilities import Capability
from .._core.config import Role
from .._core.errors import SandboxError, Unsupported
from .._core.events import log
from .._core.factory import Spec, create
from .._core.retries import poll
from .._core.runtime import Runtime

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)


_CHECK_DEADLINE = 180.0
_PATIENCE = 30.0
# A check that fails, or that kills a harness, must leave no sandbox.
_NOT_KEPT: dict[str, Any] = {"linger": None, "keep_on_error": None}


class CheckFailed(AssertionError):
    """A backend broke the contract."""


class MissingProgram(CheckFailed):
    """The image lacks a program that the check runs."""


class Skipped(Exception):
    """The check has found that it can prove nothing here. The message says why."""


@dataclass(frozen=True)
class Subject:
    rt: Runtime
    """A running sandbox that other checks share, bound to an empty folder of this check's."""
    folder: str
    litter: list[str] = field(default_factory=list)
    """Other paths to remove afterwards."""

    def fresh(self, *without: Role, **options: Any) -> Runtime:
        """Return another sandbox like it, unstarted, without the options that have these roles.

        Options that the backend lacks are left out. It outlives its owner only if asked to here.
        """
        config_class = type(self.rt.config)
        known = {name: options[name] for name in options if name in config_class.model_fields}
        return create(self.rt.config, **_NOT_KEPT | config_class._emptied(*without) | known)

    def fresh_plain(self, *without: Role, **options: Any) -> Runtime:
        """Another from its image alone, though this one was built or is a Compose project."""
        plain = {"image": self.rt._image_in_use(), "compose": None}
        return self.fresh("build", *without, **plain | options)


Body = Callable[[Subject], Awaitable[None]]
SkipRule = Callable[[Runtime], str | None]


@dataclass(frozen=True)
class Check:
    name: str
    needs: frozenset[Capability]
    """The capabilities that it proves."""
    refuses: Capability | None
    """The capability whose refusal it proves, on a backend that does not declare it."""
    programs: tuple[str, ...]
    _body: Body = field(repr=False)
    _ruled_out: SkipRule = field(default=lambda _: None, repr=False)
    _blocks_loop: bool = field(default=False, repr=False)

    def skip_reason(self, capabilities: frozenset[Capability]) -> str | None:
        """Why the check does not apply to a backend with these flags, if it does not."""
        if self.refuses in capabilities:
            return f"{self.refuses} is declared, so there is no refusal to check"
        return undeclared(self.needs, capabilities)

    def _skip_reason_for(self, rt: Runtime) -> str | None:
        return self.skip_reason(rt.capabilities) or self._ruled_out(rt)

    async def run(self, spec: Spec) -> None:
        """Run on a sandbox of its own. Raises CheckFailed, or whatever the backend raised.

        A check that can prove nothing, such as that of `gc` on a backend that lists no sandboxes,
        logs the reason and returns.
        """
        async with create(create(spec).config, **_NOT_KEPT) as rt:
            if reason := await self._run_in(rt):
                log.warning("The check %s was skipped: %s.", self.name, reason)

    async def _run_in(self, rt: Runtime) -> str | None:
        """Run in a sandbox that others share. Returns the reason if the check was skipped."""
        if reason := self._ruled_out(rt):
            return reason
        try:
            async with asyncio.timeout(_CHECK_DEADLINE) as deadline:
                await _require_programs(rt, self.programs)
                folder = await _make_folder(rt)
                subject = Subject(rt.bind(cwd=folder), folder)
                try:
                    await self._body(subject)
                finally:
                    with suppress(SandboxError, OSError):  # The folder may be on a mount.
                        await rt.run(["rm", "-rf", folder, *subject.litter], timeout=_PATIENCE)
        except Skipped as skipped:
            return str(skipped)
        except TimeoutError as error:
            if not deadline.expired():
                raise
            # The cause's traceback shows where it waited.
            raise CheckFailed(f"it did not finish in {_CHECK_DEADLINE:g} s") from error
        return None


def undeclared(needs: frozenset[Capability], capabilities: frozenset[Capability]) -> str | None:
    missing = sorted(needs - capabilities)
    return f"{' and '.join(missing)} is not declared" if missing else None


@contextmanager
def may_be_refused(rt: Runtime) -> Iterator[None]:
    """Skip the check if a backend with no guest refuses what the block does, as it may."""
    try:
        yield
    except Unsupported as refusal:
        if rt._has_guest:
            raise
        raise Skipped(str(refusal).partition(". ")[0]) from None


def check(
    programs: str = "",
    *,
    needs: Iterable[Capability] = (),
    skip_if: SkipRule = lambda _: None,
    blocks_loop: bool = False,
) -> Callable[[Body], Check]:
    def define(body: Body) -> Check:
        names = tuple(programs.split())
        return Check(body.__name__, frozenset(needs), None, names, body, skip_if, blocks_loop)

    return define


async def _require_programs(rt: Runtime, programs: tuple[str, ...]) -> None:
    if not programs:
        return
    script = 'for name do command -v "$name" >/dev/null || echo "$name"; done'
    found = await rt.run(["sh", "-c", script, "sh", *programs])
    if found.exit_code == 127:
        with suppress(FileNotFoundError):
            await rt.read_bytes("/bin/sh")
            raise CheckFailed("/bin/sh exists, but running sh gave exit code 127")
        raise MissingProgram("the image has no sh")
    if missing := [name for name in programs if name in found.stdout.split()]:
        raise MissingProgram(f"the image has no {' or '.join(missing)}")


async def _make_folder(rt: Runtime) -> str:
    """In the workdir where that is the sandbox's own scratch space, else in a temporary folder."""
    config = rt.config
    is_users_folder = config.mounts or config.workdir
    parents = ["/tmp", "/dev/shm"] if is_users_folder else [rt.workdir, "/tmp", "/dev/shm"]
    for parent in parents:
        folder = f"{parent.rstrip('/')}/anyruntime-check-{os.urandom(4).hex()}"
        with suppress(OSError):
            await rt.write_bytes(f"{folder}/.keep", b"")
            return folder
    raise CheckFailed(f"no file could be written under any of {', '.join(parents)}")


def expect(condition: object, failure: str) -> None:
    if not condition:
        raise CheckFailed(failure)


def same(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 120
        raise CheckFailed(f"{what}: got {brief.repr(actual)}, expected {brief.repr(expected)}")


async def raises(kind: type[E], action: Awaitable[object], what: str) -> E:
    try:
        await action
    except kind as error:
        return error
    except Exception as error:
        raise CheckFailed(f"{what} raised {error!r}, not {kind.__name__}") from error
    raise CheckFailed(f"{what} did not raise {kind.__name__}")


async def exists(rt: Runtime, path: str) -> bool:
    try:
        await rt.read_bytes(path)
    except FileNotFoundError:
        return False
    return True


async def eventually(
    condition: Callable[[], Awaitable[T | None]], failure: str, **limits: float
) -> T:
    """Return the condition's first true value. `limits` are those of `poll`."""
    limits = {"seconds": _PATIENCE, "pause": 0.02, "growth": 1, **limits}
    if not (value := await poll(condition, **limits)):
        raise CheckFailed(failure)
    return value


async def until_false(
    condition: Callable[[], Awaitable[object]], failure: str, **limits: float
) -> None:
    async def is_false() -> bool:
        return not await condition()

    await eventually(is_false, failure, **limits)
