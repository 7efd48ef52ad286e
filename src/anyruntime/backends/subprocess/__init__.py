"""Commands on this machine, in a scratch folder. This is not isolation."""

from ._runtime import SubprocessConfig, SubprocessRuntime

__all__ = ["SubprocessConfig", "SubprocessRuntime"]
