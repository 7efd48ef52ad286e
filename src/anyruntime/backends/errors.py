"""The errors that a backend raises, and what makes their messages."""

from .._core.errors import (
    AuthError,
    BackendUnavailable,
    CommandTimeout,
    ConfigError,
    MachineLacks,
    PaymentRequired,
    SandboxError,
    SandboxGone,
    SandboxUnreachable,
    StartFailed,
    Unsupported,
    UnsupportedOption,
    gone,
    lacks_descriptors,
    printable,
    without_login,
)

__all__ = [
    "AuthError",
    "BackendUnavailable",
    "CommandTimeout",
    "ConfigError",
    "MachineLacks",
    "PaymentRequired",
    "SandboxError",
    "SandboxGone",
    "SandboxUnreachable",
    "StartFailed",
    "Unsupported",
    "UnsupportedOption",
    "gone",
    "lacks_descriptors",
    "printable",
    "without_login",
]
