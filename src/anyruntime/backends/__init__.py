"""The built-in backends, and the kit that they and any other are written on."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from .._channel.boot import NoUsablePython as NoUsablePython
from .._channel.link import Link as Link
from .._channel.link import MessageLink as MessageLink
from .._channel.link import ProcessLink as ProcessLink
from .._channel.link import StreamLink as StreamLink
from .._channel.runtime import ChannelRuntime as ChannelRuntime
from .._channel.runtime import Connection as Connection
from .._channel.runtime import ConnectRequest as ConnectRequest
from .._channel.runtime import GuestExit as GuestExit
from .._channel.runtime import RouteRequest as RouteRequest
from .._core.capabilities import Capability as Capability
from .._core.endpoint import Endpoint as Endpoint
from .._core.factory import backend_class as backend_class
from .._core.owner import NAME_LABEL as NAME_LABEL
from .._core.owner import OWNER_LABEL as OWNER_LABEL
from .._core.owner import SandboxInfo as SandboxInfo
from .._core.owner import owner_labels as owner_labels
from .._core.process import Job as Job
from .._core.process import Process as Process
from .._core.provider import Provider as Provider
from .._core.requests import CommandRequest as CommandRequest
from .._core.requests import InterruptRequest as InterruptRequest
from .._core.requests import NetworkRequest as NetworkRequest
from .._core.requests import PortRequest as PortRequest
from .._core.requests import ReadRequest as ReadRequest
from .._core.requests import SnapshotRequest as SnapshotRequest
from .._core.requests import TransferRequest as TransferRequest
from .._core.requests import WriteRequest as WriteRequest
from .._core.results import Result as Result
from .._core.runtime import Runtime as Runtime
from .._core.snapshots import Snapshot as Snapshot
from .._kit.guest_python import GuestPython as GuestPython
from .._kit.guest_python import blames_program as blames_program
from .._kit.guest_python import boot_guest as boot_guest
from .._kit.guest_python import with_guest_python as with_guest_python
from .._kit.resources import OwnedResource as OwnedResource

if not _TYPE_CHECKING:  # With no list, `import *` would bring our `subprocess` and `docker` too.
    __all__ = [name for name in dir() if name[0].isalpha()]
