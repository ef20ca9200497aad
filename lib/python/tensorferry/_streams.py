"""A call's `stream` argument: a stream of torch, CuPy or cuda.core, a handle, or None."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from tensorferry.errors import InvalidArgument

LEGACY = 1


def handle_on(ordinal: int, stream: Any) -> int:
    """The CUstream that orders a copy on this device."""
    if stream is None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return 0
        stream = torch.cuda.current_stream(ordinal)
    # Every device's default stream has the same handle, so the driver could not tell.
    if (own := _ordinal_of(stream)) not in (None, ordinal):
        raise InvalidArgument(
            f"it is on CUDA device {ordinal}, and its stream is on device {own}. "
            "Without `stream`, each device's current stream is used"
        )
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise InvalidArgument(f"{stream!r} is neither a CUDA stream nor a stream's handle")
    return handle


def _ordinal_of(stream: Any) -> int | None:
    """None for a bare handle, and for CuPy's default streams, whose device is -1."""
    device = getattr(stream, "device", stream)
    ordinal = getattr(device, "device_id", getattr(device, "index", None))
    return ordinal if isinstance(ordinal, int) and ordinal >= 0 else None


def made_current(device: Any, stream: object) -> contextlib.AbstractContextManager[object]:
    """Has torch queue its work for `device`, a torch.device with an index, on the stream."""
    if device.type != "cuda" or stream is None:
        return contextlib.nullcontext()
    cuda = sys.modules["torch"].cuda
    handle = handle_on(device.index, stream)
    if not isinstance(stream, cuda.Stream):
        is_default = handle <= LEGACY
        stream = cuda.default_stream(device) if is_default else cuda.ExternalStream(handle, device)
    context: contextlib.AbstractContextManager[object] = cuda.stream(stream)
    return context
