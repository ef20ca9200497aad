"""A call's `stream` argument: a stream of torch, CuPy or cuda.core, a handle, a mark, or None."""

from __future__ import annotations

import contextlib
import operator
import sys
from typing import Any

from tensorferry import _core
from tensorferry.errors import InvalidArgument

LEGACY = 1
_NO_ORDER = -1


def mark_stream(device: int, stream: object = None) -> _core.StreamMark:
    """The present end of a stream on that GPU, which by default is torch's current one.

    A call that gets the mark as its `stream`, at any later time and on any thread, follows only the
    work queued so far. The stream never waits for that call's copies.
    """
    ordinal = operator.index(device)
    if isinstance(stream, _core.StreamMark) and stream.device_id == ordinal:
        return stream
    return _core.mark_stream(ordinal, handle_on(ordinal, stream))


def for_dlpack(ordinal: int | None, stream: object) -> int:
    """The stream that a DLPack producer must have wait for its own work."""
    handle = handle_on(ordinal, stream)
    return _NO_ORDER if isinstance(stream, _core.StreamMark) else handle or LEGACY


def handle_on(ordinal: int | None, stream: Any) -> int:
    """The CUstream that orders a copy on this device. None is for managed memory."""
    if stream is None:
        torch = sys.modules.get("torch")
        if ordinal is None or torch is None or not torch.cuda.is_initialized():
            return 0
        stream = torch.cuda.current_stream(ordinal)
    # Every device's default stream has the same handle, so the driver could not tell.
    if ordinal is not None and (own := ordinal_of(stream)) not in (None, ordinal):
        raise InvalidArgument(
            f"it is on CUDA device {ordinal}, and its stream is on device {own}. "
            "Without `stream`, each device's current stream is used"
        )
    if isinstance(stream, _core.StreamMark):
        return 0
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    elif hasattr(stream, "stream_id") and not hasattr(stream, "cuda_stream"):
        stream = _as_cuda_stream(stream)
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise InvalidArgument(f"{stream!r} is neither a CUDA stream nor a stream's handle")
    return handle


def _as_cuda_stream(stream: Any) -> object:
    """A torch.Stream may be of any kind of device, and has its handle only in recent versions."""
    if stream.device.type != "cuda":
        return stream
    return sys.modules["torch"].cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def ordinal_of(stream: Any) -> int | None:
    """None for a bare handle, and for CuPy's default streams, whose device is -1."""
    device = getattr(stream, "device", stream)
    ordinal = getattr(device, "device_id", getattr(device, "index", None))
    return ordinal if isinstance(ordinal, int) and ordinal >= 0 else None


def made_current(device: Any, stream: object) -> contextlib.AbstractContextManager[object]:
    """Has torch queue its work for `device`, a torch.device with an index, on the stream."""
    if device.type != "cuda" or stream is None:
        return contextlib.nullcontext()
    if isinstance(stream, _core.StreamMark):
        raise InvalidArgument("torch has work to do for this, so it needs a stream and not a mark")
    cuda = sys.modules["torch"].cuda
    handle = handle_on(device.index, stream)
    if not isinstance(stream, cuda.Stream):
        is_default = handle <= LEGACY
        stream = cuda.default_stream(device) if is_default else cuda.ExternalStream(handle, device)
    context: contextlib.AbstractContextManager[object] = cuda.stream(stream)
    return context
