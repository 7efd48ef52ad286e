"""The built-in backends, and the parts for writing another."""

from .._channel.link import Link, StreamLink
from .._channel.runtime import ChannelRuntime, Connection, ConnectRequest, GuestExit
from .._core.owner import owner_labels
from .._core.requests import CommandRequest, ReadRequest, TransferRequest, WriteRequest

__all__ = [
    "ChannelRuntime",
    "CommandRequest",
    "ConnectRequest",
    "Connection",
    "GuestExit",
    "Link",
    "ReadRequest",
    "StreamLink",
    "TransferRequest",
    "WriteRequest",
    "owner_labels",
]
