"""Small functions for backends: cancellation, programs on the harness, and messages."""

from .._core.errors import gone, lacks_descriptors, printable, without_login
from .._core.forks import keep_from_forks
from .._core.programs import ProgramFailed, run_program
from .._core.proxy_settings import proxy_from_environment
from .._core.tasks import cancel_all, gather_or_cancel, in_thread, mark_retrieved, uninterrupted

__all__ = [
    "ProgramFailed",
    "cancel_all",
    "gather_or_cancel",
    "gone",
    "in_thread",
    "keep_from_forks",
    "lacks_descriptors",
    "mark_retrieved",
    "printable",
    "proxy_from_environment",
    "run_program",
    "uninterrupted",
    "without_login",
]
