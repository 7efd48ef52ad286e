from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from verifiers.v1.errors import SandboxError

import anyruntime as ar


@contextmanager
def as_sandbox_error(action: str) -> Iterator[None]:
    """verifiers blames the task or the harness for any other type of error."""
    try:
        yield
    except BrokenPipeError:  # The command closed its stdin, which is its own doing.
        raise
    except (ar.SandboxError, OSError) as error:
        raise SandboxError(f"{action}: {error}") from error
