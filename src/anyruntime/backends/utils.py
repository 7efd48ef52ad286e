"""Small tools for backends: cancellation, retries, programs on the harness, and SDKs."""

from .._channel.upstream import proxy_from_environment as proxy_from_environment
from .._core.events import log as log
from .._core.events import progress as progress
from .._core.forks import between_forks as between_forks
from .._core.forks import keep_from_forks as keep_from_forks
from .._core.loop_end import AtLoopEnd as AtLoopEnd
from .._core.owner import timestamp_of as timestamp_of
from .._core.process import split_lines as split_lines
from .._core.programs import ProgramFailed as ProgramFailed
from .._core.programs import run_program as run_program
from .._core.programs import wait_for_exit as wait_for_exit
from .._core.retries import poll as poll
from .._core.retries import retrying as retrying
from .._core.retries import unless_status as unless_status
from .._core.tasks import TaskSet as TaskSet
from .._core.tasks import as_tasks as as_tasks
from .._core.tasks import cancel_all as cancel_all
from .._core.tasks import gather_all as gather_all
from .._core.tasks import gather_or_cancel as gather_or_cancel
from .._core.tasks import on_failure as on_failure
from .._core.tasks import start_task as start_task
from .._core.tasks import uninterrupted as uninterrupted
from .._core.tasks import until_readable as until_readable
from .._core.threads import in_thread as in_thread
from .._kit.clients import SharedClient as SharedClient
from .._kit.clients import import_sdk as import_sdk
