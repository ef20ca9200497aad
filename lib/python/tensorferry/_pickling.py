"""Pickles for Pipe: a stream and its out-of-band buffers, laid out in one block."""

from __future__ import annotations

import collections
import contextlib
import io
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

import numpy as np

from tensorferry import _core, _dtypes, _interop
from tensorferry.errors import InvalidArgument

Array: TypeAlias = np.ndarray[Any, Any]
Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

_LEAST_OUT_OF_BAND = 4096
_ALIGNMENT = 64
_PIECE_BYTES = 8 << 20  # Signal handlers run between the pieces of a copy.
_PIECES_A_THREAD = 2
_MAX_THREADS = 4


class Parts:
    """The pieces of a pickle's stream, and its buffers. None of them has been copied."""

    def __init__(self, stream: list[memoryview]) -> None:
        self.stream = stream
        self.buffers: list[memoryview] = []

    @classmethod
    def of(cls, value: object) -> Parts:
        parts = cls([])
        _Pickler(parts, 5, True, parts._set_aside).dump(value)
        return parts

    def write(self, piece: Any) -> None:
        self.stream.append(pickle.PickleBuffer(piece).raw())

    def _set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _LEAST_OUT_OF_BAND:
            self.buffers.append(raw)
        return raw.nbytes < _LEAST_OUT_OF_BAND

    def sizes(self) -> list[int]:
        """Of the stream, and then of each buffer."""
        return [sum(map(len, self.stream)), *map(len, self.buffers)]

    def fill(self, block: Bytes) -> None:
        stream, *buffers = cut(block, self.sizes())
        done = 0
        for piece in self.stream:
            copy(np.asarray(piece), stream[done : done + len(piece)])
            done += len(piece)
        for buffer, place in zip(self.buffers, buffers, strict=True):
            copy(np.asarray(buffer), place)


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def block_size(sizes: Sequence[int]) -> int:
    return sum(map(_padded, sizes))


def cut(block: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    places = []
    start = 0
    for size in sizes:
        places.append(block[start : start + size])
        start += _padded(size)
    return places


def as_one(places: Sequence[Bytes]) -> Bytes:
    """The bytes that were sent, or a pickle that has its buffers in band."""
    if len(places) == 1:
        return places[0]
    return np.frombuffer(pickle.dumps(pickle.loads(places[0].data, buffers=places[1:])), np.uint8)


def to_bytes(data: Bytes) -> bytes:
    if len(data) <= _PIECE_BYTES:
        return data.tobytes()
    out = io.BytesIO()
    for start in range(0, len(data), _PIECE_BYTES):
        out.write(data[start : start + _PIECE_BYTES].data)
    return out.getvalue()


def dense_copy(source: Array) -> Array:
    out = np.empty(source.shape, source.dtype)
    copy(source, out)
    return out


def copy(source: Array, out: Array) -> None:
    """Most of a large copy's time goes to page faults, which several cores take side by side."""
    count = out.nbytes // _PIECE_BYTES
    if count < 2 or out.ndim == 0:
        out[...] = source
        return
    axis = next((i for i, n in enumerate(out.shape) if n >= count), int(np.argmax(out.shape)))
    pieces = collections.deque(
        zip(np.array_split(out, count, axis), np.array_split(source, count, axis), strict=True)
    )

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                np.copyto(*pieces.popleft())

    helpers = []
    try:
        threads = min(count // _PIECES_A_THREAD, _MAX_THREADS, len(os.sched_getaffinity(0)))
        with contextlib.suppress(RuntimeError):  # No more threads are to be had.
            for _ in range(threads - 1):
                helper = threading.Thread(target=work)
                helper.start()
                helpers.append(helper)
        work()
    finally:
        pieces.clear()
        for helper in helpers:
            helper.join()


class _Pickler(ForkingPickler):
    """Takes copies of torch's tensors, out of band. multiprocessing would share their memory."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value)
        if (torch := sys.modules.get("torch")) is None:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if type(value) is torch.UntypedStorage and not _is_shared(value):
            return _reduce_storage(value)
        return NotImplemented


def _reduce_array(array: Array) -> Any:
    # Out of band, a read-only one would arrive read-only, which it does not over the standard pipe.
    # NumPy would copy a large one with gaps in a single step, which cannot be interrupted.
    if array.flags.writeable and (array.flags.forc or array.nbytes <= _PIECE_BYTES):
        return NotImplemented
    return (dense_copy(array.T).T if array.flags.f_contiguous else dense_copy(array)).__reduce_ex__(
        5
    )


def _is_shared(memory: Any) -> bool:
    """Whether it is in shared memory already, so that both ends are to have that very memory."""
    return bool(memory.device.type == "cpu" and memory.is_shared())


def _reduce_tensor(tensor: Any) -> Any:
    torch = _interop.import_torch()
    is_plain = type(tensor) is torch.Tensor
    if is_plain and (tensor.layout != torch.strided or tensor.is_nested):
        return NotImplemented  # multiprocessing takes it apart, and each part comes back here.
    if _is_one_block(tensor):
        elements = _elements(tensor)  # This also refuses a subclass whose storage is too small.
        if is_plain and not _is_shared(tensor):
            dense = elements if elements.flags.c_contiguous else dense_copy(elements)
            raw = dense.reshape(-1).view(np.uint8)
            traits = tensor.dtype, tuple(tensor.shape), tensor.device, tensor.requires_grad
            return _rebuild_tensor, (raw, *traits, vars(tensor) or None)
    return tensor.__reduce_ex__(5)  # Its storage, or the tensors that it wraps, come back here.


def _is_one_block(tensor: Any) -> bool:
    torch = _interop.import_torch()
    return bool(
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and type(tensor).__reduce_ex__ is torch.Tensor.__reduce_ex__
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _elements(tensor: Any) -> Array:
    """By the way in that `send` uses, which checks the storage and resolves what is lazy."""
    torch = _interop.import_torch()
    if str(tensor.dtype).removeprefix("torch.") not in _dtypes.BY_NAME:
        if tensor.is_conj() or tensor.is_neg():
            raise InvalidArgument(f"a lazy {tensor.dtype} tensor cannot be sent. Resolve it first")
        tensor = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return _core.host_elements("in the pipe", tensor)


def _rebuild_tensor(
    raw: Bytes,
    dtype: Any,
    shape: tuple[int, ...],
    device: Any,
    requires_grad: bool,
    attributes: dict[str, Any] | None,
) -> Any:
    torch = _interop.import_torch()
    if len(raw) == 0:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    else:
        tensor = torch.from_numpy(raw).view(dtype).view(shape).detach().to(device)
    vars(tensor).update(attributes or {})
    return tensor.requires_grad_(requires_grad)


def _reduce_storage(storage: Any) -> Any:
    torch = _interop.import_torch()
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return _rebuild_storage, (as_bytes.cpu(), storage.device)


def _rebuild_storage(as_bytes: Any, device: Any) -> Any:
    return as_bytes.to(device).untyped_storage()
