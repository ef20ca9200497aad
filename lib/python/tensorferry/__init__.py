"""Moves tensors between the worker processes of a disaggregated inference system."""

from collections.abc import Mapping as _Mapping

from tensorferry._core import Buffer, Message, Peer, StreamMark, Tensor, __version__
from tensorferry._endpoint import Endpoint, PeerStatus
from tensorferry._interop import Pages, Strings
from tensorferry._memory import Pin, copy_tensor, pin
from tensorferry._outcomes import Copy, Delivery
from tensorferry._packing import pack, unpack
from tensorferry._pipe import Connection, Pipe
from tensorferry._stage._batching import batched
from tensorferry._stage._request import Request
from tensorferry._streams import mark_stream
from tensorferry.errors import (
    Cancelled,
    Closed,
    ConfigError,
    Corrupt,
    DeviceError,
    Error,
    Exhausted,
    Expired,
    InvalidArgument,
    PeerLost,
    Timeout,
)

_Mapping.register(Message)

__all__ = [
    "Buffer",
    "Cancelled",
    "Closed",
    "ConfigError",
    "Connection",
    "Copy",
    "Corrupt",
    "Delivery",
    "DeviceError",
    "Endpoint",
    "Error",
    "Exhausted",
    "Expired",
    "InvalidArgument",
    "Message",
    "Pages",
    "Peer",
    "PeerLost",
    "PeerStatus",
    "Pin",
    "Pipe",
    "Request",
    "StreamMark",
    "Strings",
    "Tensor",
    "Timeout",
    "__version__",
    "batched",
    "copy_tensor",
    "mark_stream",
    "pack",
    "pin",
    "unpack",
]
