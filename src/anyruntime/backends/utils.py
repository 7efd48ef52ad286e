"""Small tools for backends: cancellation, programs on the harness, SDKs, and messages."""

from .._core.errors import gone, lacks_descriptors, printable, without_login
from .._core.forks import keep_from_forks
from .._core.programs import ProgramFailed, run_program
from .._core.proxy_settings import proxy_from_environment
from .._core.tasks import cancel_all, gather_or_cancel, in_thread, mark_retrieved, uninterrupted
from .._kit.clients import SharedClient, import_sdk

__all__ = [
    "ProgramFailed",
    "SharedClient",
    "cancel_all",
    "gather_or_cancel",
    "gone",
    "import_sdk",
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
