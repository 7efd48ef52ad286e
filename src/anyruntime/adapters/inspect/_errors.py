"""Our errors as those that Inspect's tools and runner tell apart."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

import anyruntime as ar

from ._config import READABLE_VARIABLE, TRUST_VARIABLE

_SETTINGS = {
    "pass Compose(..., trust=True)": f"set {TRUST_VARIABLE}=1",
    "Compose(..., readable=[...])": READABLE_VARIABLE,
}


@contextmanager
def with_inspect_settings() -> Iterator[None]:
    """A refusal advises arguments of `Compose`, which Inspect's user sets through variables."""
    try:
        yield
    except ar.Unsupported as error:
        message = str(error)
        for argument, setting in _SETTINGS.items():
            message = message.replace(argument, setting)
        error.args = (message, *error.args[1:])
        raise


@contextmanager
def as_inspect_errors() -> Iterator[None]:
    """The OSError types mean the same to both, and pass."""
    try:
        yield
    except ar.CommandTimeout as error:
        output = error.result.stdout + error.result.stderr
        raise SandboxTimeoutError(str(error), output or None, reason="command") from error
    except ar.FileTooLarge as error:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        raise OutputLimitExceededError(limit, None) from error
    except (ar.UnknownUser, ar.Unsupported) as error:  # A user is all that these calls can lack.
        raise SandboxUserUnsupportedError(str(error)) from error
    except ar.ConfigError as error:
        if "NUL byte" in str(error):  # By these words Inspect knows to let the model try again.
            raise ValueError(f"embedded null byte: {error}") from error
        raise
    except ar.SandboxError as error:
        raise SandboxUnavailableError(str(error)) from error
