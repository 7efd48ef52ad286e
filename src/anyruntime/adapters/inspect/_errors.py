"""Translating our errors into those that Inspect's tools and runner tell apart."""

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

_ADVICE = {
    "trust": f"Remove these, or set {TRUST_VARIABLE}=1 if you would run it as root yourself.",
    "readable": f"To let it only read a folder, name that in {READABLE_VARIABLE}.",
}


@contextmanager
def with_inspect_settings() -> Iterator[None]:
    """Make a refusal advise the variables through which Inspect's user sets `Compose`."""
    try:
        yield
    except ar.Unsupported as error:
        if error.allowed_by:
            advice = " ".join(_ADVICE[argument] for argument in error.allowed_by)
            error.args = (f"{error.problem}\n{advice}",)
        raise


@contextmanager
def as_inspect_errors() -> Iterator[None]:
    """Translate our errors. The OSError types mean the same to Inspect, so they pass through."""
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
        if error.has_nul_byte:  # By these words Inspect knows to let the model try again.
            raise ValueError(f"embedded null byte: {error}") from error
        raise
    except ar.SandboxError as error:
        raise SandboxUnavailableError(str(error)) from error
