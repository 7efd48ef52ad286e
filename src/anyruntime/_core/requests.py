"""What a backend's hooks receive. Arguments are checked, and sandbox paths are absolute."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from .config import NetworkPolicy

Stream = Literal["stdout", "stderr"]
OnOutput = Callable[[Stream, bytes], object]


@dataclass(frozen=True, kw_only=True)
class CommandRequest:
    argv: tuple[str, ...]
    cwd: str
    env: Mapping[str, str] = field(repr=False)
    """To lay over the image's variables. The config's and the view's are merged in."""
    user: str | None
    """None is the sandbox's default user."""
    script: bytes | None = field(default=None, repr=False)
    """A script too long for an argument. Put it at a path, and append that path to `argv`."""
    input: bytes | None = field(default=None, repr=False)
    timeout: float | None = None
    max_output: int | None = None
    pty: bool = False
    """Only for `_spawn`, and only where `pty` is declared."""
    is_session: bool = False
    """Only for `_spawn`: the command is the shell of a session. A backend may ignore this."""
    # These are for a guest. On a backend with none, they are seen to above its hooks.
    _merges_stderr: bool = field(default=False, repr=False)
    _grace: float | None = field(default=None, repr=False)
    _on_output: Callable[[Stream, bytes | memoryview], None] | None = field(
        default=None, repr=False, compare=False
    )
    _terminal_size: tuple[int, int] = field(default=(24, 80), repr=False)
    _keeps_notes: bool = field(default=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class InterruptRequest:
    signal: str
    """For the shell alone, by name: "INT" or "USR2"."""
    spared_below: int
    """A process whose soft RLIMIT_RSS is lower was started by an earlier script."""
    spared_from: int = 0
    """A limit below this one was set by a program, and says nothing of its script."""
    last_pid: int = 0
    """The last process id that was given out before the script, or 0 if that is unknown. It tells
    the age of a process that has reset its limits, as sudo does."""


@dataclass(frozen=True, kw_only=True)
class ScriptRequest:
    is_noted: bool
    """Whether the shell writes to the guest at all. If not, the next four mean nothing."""
    timeout: float | None
    grace: float | None
    begun: str
    """What the shell writes to the guest as it begins a script that has a timeout."""
    ended: str
    """What it writes once any script has ended, before the exit code and a newline."""
    interrupt: InterruptRequest
    """What to do at the deadline."""


@dataclass(frozen=True)
class ScriptVerdict:
    """What a guest says of a script that has ended, or that it has interrupted."""

    timed_out: bool = False
    out_of_memory: bool | None = None


@dataclass(frozen=True, kw_only=True)
class ReadRequest:
    path: str
    user: str | None
    max_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class WriteRequest:
    path: str
    user: str | None
    data: bytes = field(repr=False)
    mode: int | None


@dataclass(frozen=True, kw_only=True)
class TransferRequest:
    local: str
    remote: str
    user: str | None
    max_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class PortRequest:
    port: int
    at: int | None = None
    """Only for `_reach_host`: the port to take in the sandbox. None is any."""


@dataclass(frozen=True, kw_only=True)
class NetworkRequest:
    policy: NetworkPolicy


@dataclass(frozen=True, kw_only=True)
class SnapshotRequest:
    keep: bool
    """If False, the snapshot must not outlive this process."""
