"""The built-in backends, and the kit that they and any other are written on."""

from .._channel.boot import NoUsablePython
from .._channel.link import Link, MessageLink, StreamLink
from .._channel.process_link import ProcessLink
from .._channel.runtime import (
    ChannelRuntime,
    Connection,
    ConnectRequest,
    Door,
    GuestExit,
    RouteRequest,
)
from .._channel.socket_link import SocketLink
from .._core.capabilities import Capability
from .._core.endpoint import Endpoint
from .._core.factory import backend_class
from .._core.owner import NAME_LABEL, OWNER_LABEL, SandboxInfo, owner_labels
from .._core.process import Job, Process
from .._core.provider import Provider
from .._core.requests import (
    CommandRequest,
    InterruptRequest,
    NetworkRequest,
    PortRequest,
    ReadRequest,
    SnapshotRequest,
    TransferRequest,
    WriteRequest,
)
from .._core.results import Result
from .._core.runtime import Runtime
from .._core.snapshots import Snapshot
from .._kit.guest_python import GuestPython, blames_program, boot_guest, with_guest_python
from .._kit.hosted import HostedRuntime
from .._kit.reconnecting import AdoptRequest, ReconnectingRuntime
from .._kit.resources import OwnedResource

__all__ = [
    "NAME_LABEL",
    "OWNER_LABEL",
    "AdoptRequest",
    "Capability",
    "ChannelRuntime",
    "CommandRequest",
    "ConnectRequest",
    "Connection",
    "Door",
    "Endpoint",
    "GuestExit",
    "GuestPython",
    "HostedRuntime",
    "InterruptRequest",
    "Job",
    "Link",
    "MessageLink",
    "NetworkRequest",
    "NoUsablePython",
    "OwnedResource",
    "PortRequest",
    "Process",
    "ProcessLink",
    "Provider",
    "ReadRequest",
    "ReconnectingRuntime",
    "Result",
    "RouteRequest",
    "Runtime",
    "SandboxInfo",
    "Snapshot",
    "SnapshotRequest",
    "SocketLink",
    "StreamLink",
    "TransferRequest",
    "WriteRequest",
    "backend_class",
    "blames_program",
    "boot_guest",
    "owner_labels",
    "with_guest_python",
]
