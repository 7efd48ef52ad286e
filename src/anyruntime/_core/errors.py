"""Errors are classed by what the caller does next. No message holds a key or an env value."""

from __future__ import annotations

import errno
import re
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from .results import Result

GoneReason = Literal["stopped", "lifetime", "idle", "out_of_memory", "lost"]


class SandboxError(Exception):
    """The root of every error, except the built-in `OSError` types for files."""

    retryable: bool = False
    """True if the attempt says nothing of the agent, and may well work in a new sandbox."""


class ConfigError(SandboxError, ValueError):
    """An option, a profile or an argument is not valid. Nothing was started."""

    has_nul_byte: bool = False
    """Whether the fault is a NUL byte in text that cannot hold one, such as an argument."""


class Unsupported(SandboxError):
    """The backend lacks the feature, or an untrusted Compose project reaches the host."""

    allowed_by: tuple[str, ...] = ()
    """The arguments of `Compose` that could lift the refusal: "trust", and perhaps "readable"."""
    problem: str = ""
    """If `allowed_by` is not empty, this is the message without its advice."""


class BackendUnavailable(SandboxError):
    """The backend cannot be used from this machine now."""

    retryable = True


class AuthError(BackendUnavailable):
    """Credentials are missing or were rejected."""

    retryable = False


class PaymentRequired(AuthError):
    """The credentials are good, but their account is unpaid."""


class RemovalFailed(BackendUnavailable):
    """A sandbox, or a part of one, could not be removed and may still exist.

    The call can be repeated. What this process owns is also tried again when the process ends.
    """

    retryable = False  # The attempt is over, and its result stands.


class StartFailed(SandboxError):
    """The sandbox did not start. Whatever had been made for it is removed."""

    retryable = True


class SandboxGone(SandboxError):
    """The sandbox has ended; `reason` says why."""

    def __init__(self, message: str, reason: GoneReason = "lost") -> None:
        super().__init__(message)
        self.reason = reason
        self.retryable = reason not in ("lifetime", "out_of_memory")  # An agent can cause those.


class SandboxUnreachable(SandboxError):
    """Contact was lost, so the call may or may not have taken effect."""

    retryable = True


class SandboxFull(SandboxError):
    """The sandbox has no room to start a command, which did not run.

    What runs in it has used up its processes, memory or descriptors.
    """


class _ResultError(SandboxError):
    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type[_ResultError], tuple[str, Result]]:
        return type(self), (str(self), self.result)


class CommandTimeout(_ResultError, TimeoutError):
    """The caller's deadline passed; `result` holds the output so far."""


class CommandFailed(_ResultError):
    """A command run with `check=True` exited non-zero; see `result`."""


class UnknownUser(SandboxError):
    """The sandbox has no such user or group. Nothing ran."""


class FileTooLarge(SandboxError):
    """A read, a download or a listing would exceed its limit on bytes or on entries."""


class InstallFailed(SandboxError):
    """Software could not be installed in the sandbox."""


class ServerFailed(SandboxError):
    """An MCP server exited or stayed silent. The message has the end of its stderr."""


class SessionEnded(SandboxError):
    """A session's shell or a terminal's program has exited or was closed, and takes no more."""


class PoolTimeout(SandboxError, TimeoutError):
    """A pool had no sandbox ready before the caller's deadline."""

    retryable = True


class WrongType(ConfigError, TypeError):
    """An argument has the wrong type."""


class UnsupportedOption(Unsupported, ConfigError):
    """A config asks for something that its backend cannot honour."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


class MachineLacks(UnsupportedOption):
    """The backend could honour the option, but not on this machine or engine."""


class ToolMissing(MachineLacks, BackendUnavailable):
    """A capability takes a program that is not installed here."""

    retryable = False


_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_ADVICE: dict[GoneReason, tuple[str, str]] = {
    "stopped": ("was stopped", "Create a new runtime to go on."),
    "lifetime": ("reached its lifetime", "Create a new one, with a longer `lifetime` if needed."),
    "idle": ("was idle for too long", "Create a new one, with a longer `idle_timeout` if needed."),
    "out_of_memory": ("ran out of memory", "Create a new one with a larger `memory_gb`."),
    "lost": ("was lost", "Its state is gone: create a new one, and do not score this attempt."),
}


def gone(sandbox: str, reason: GoneReason, cause: str = "") -> SandboxGone:
    what, advice = _ADVICE[reason]
    return SandboxGone(f"Sandbox {sandbox} {what}{cause and ': '}{cause}. {advice}", reason)


def cannot_honour(backend: str, option: str, advice: str, cause: str = "") -> UnsupportedOption:
    problem = f"The {backend} backend cannot honour {option!r}{cause and ': '}{cause}"
    return UnsupportedOption(f"{problem}. {advice}.", option)


def needs_guest(backend: str, feature: str, advice: str) -> Unsupported:
    return Unsupported(f"{feature} needs a guest, and the {backend} backend has none. {advice}.")


def lacks_descriptors(error: BaseException | None) -> bool:
    """Whether this error, or any that led to it, came from running out of file descriptors."""
    while error and not (isinstance(error, OSError) and error.errno in _OUT_OF_DESCRIPTORS):
        error = error.__context__
    return error is not None


def printable(text: str, limit: int = 2000) -> str:
    """Return the end of untrusted text, with nothing in it that a terminal would act on."""
    text = text.strip().replace("\r\n", "\n")
    if len(text) > limit:
        text = "..." + text[-limit:]
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def without_login(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url)


def suggestion(word: str, choices: list[str]) -> str:
    from difflib import get_close_matches

    spellings = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.strip().lower(), spellings, n=1):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return f"Choose from: {', '.join(choices)}."
