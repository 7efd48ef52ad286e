"""The built-in backends, and the parts for writing another."""

from .._channel.link import Link, StreamLink
from .._channel.runtime import ChannelRuntime, Connection, ConnectRequest, GuestExit, RouteRequest
from .._core.owner import owner_labels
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

__all__ = [
    "ChannelRuntime",
    "CommandRequest",
    "ConnectRequest",
    "Connection",
    "GuestExit",
    "InterruptRequest",
    "Link",
    "NetworkRequest",
    "PortRequest",
    "ReadRequest",
    "RouteRequest",
    "SnapshotRequest",
    "StreamLink",
    "TransferRequest",
    "WriteRequest",
    "owner_labels",
]
