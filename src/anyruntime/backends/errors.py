"""The errors that a backend raises, and what makes their messages."""

from .._core.errors import AuthError as AuthError
from .._core.errors import BackendUnavailable as BackendUnavailable
from .._core.errors import CommandTimeout as CommandTimeout
from .._core.errors import ConfigError as ConfigError
from .._core.errors import GoneReason as GoneReason
from .._core.errors import MachineLacks as MachineLacks
from .._core.errors import PaymentRequired as PaymentRequired
from .._core.errors import SandboxError as SandboxError
from .._core.errors import SandboxGone as SandboxGone
from .._core.errors import SandboxUnreachable as SandboxUnreachable
from .._core.errors import StartFailed as StartFailed
from .._core.errors import ToolMissing as ToolMissing
from .._core.errors import Unsupported as Unsupported
from .._core.errors import UnsupportedOption as UnsupportedOption
from .._core.errors import cannot_honour as cannot_honour
from .._core.errors import gone as gone
from .._core.errors import lacks_descriptors as lacks_descriptors
from .._core.errors import printable as printable
from .._core.errors import without_login as without_login
