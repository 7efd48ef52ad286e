"""Small tools for backends: cancellation, programs on the harness, and SDKs."""

from .._core.forks import keep_from_forks
from .._core.programs import ProgramFailed, run_program
from .._core.proxy_settings import proxy_from_environment
from .._core.tasks import (
    cancel_all,
    gather_all,
    gather_or_cancel,
    in_thread,
    start_task,
    uninterrupted,
)
from .._kit.clients import SharedClient, import_sdk

__all__ = [
    "ProgramFailed",
    "SharedClient",
    "cancel_all",
    "gather_all",
    "gather_or_cancel",
    "import_sdk",
    "in_thread",
    "keep_from_forks",
    "proxy_from_environment",
    "run_program",
    "start_task",
    "uninterrupted",
]
