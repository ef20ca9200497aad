"""Pickles for Pipe: a stream and its out-of-band buffers, laid out in one block."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

import numpy as np

from tensorferry import _interop

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

_LEAST_OUT_OF_BAND = 4096
_ALIGNMENT = 64
_BYTES_A_THREAD = 16 << 20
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
            _copy(np.asarray(piece), stream[done : done + len(piece)])
            done += len(piece)
        for buffer, place in zip(self.buffers, buffers, strict=True):
            _copy(np.asarray(buffer), place)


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


def load(places: Sequence[Bytes], views: bool) -> Any:
    buffers = places[1:] if views else map(_own, places[1:])
    return pickle.loads(places[0].data, buffers=buffers)


def _own(view: Bytes) -> Bytes:
    copy = np.empty_like(view)
    _copy(view, copy)
    return copy


def _copy(source: Bytes, out: Bytes) -> None:
    """Most of a large copy's time goes to page faults, which several cores take side by side."""
    count = len(out) // _BYTES_A_THREAD
    if count < 2:
        out[:] = source
        return
    count = min(count, _MAX_THREADS, len(os.sched_getaffinity(0)))
    shares = list(zip(np.array_split(out, count), np.array_split(source, count), strict=True))
    helpers = []
    try:
        while len(shares) > 1:
            helper = threading.Thread(target=np.copyto, args=shares[-1])
            helper.start()
            helpers.append(helper)
            shares.pop()
    except RuntimeError:  # No more threads are to be had.
        pass
    for share in shares:
        np.copyto(*share)
    for helper in helpers:
        helper.join()


class _Pickler(ForkingPickler):
    """Takes torch's tensors out of band. torch itself would copy them, or share them."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.writeable:
            # It would arrive read-only, which it does not over the standard pipe.
            return value.copy(order="K").__reduce_ex__(5)
        torch = sys.modules.get("torch")
        if torch is None or type(value) is not torch.Tensor:
            return NotImplemented
        if value.device.type != "cpu" or value.layout != torch.strided:
            return NotImplemented
        if value.is_quantized or value.is_nested or not value.is_leaf or value.numel() == 0:
            return NotImplemented
        if value.is_shared():  # The caller wants both sides to have this very memory.
            return NotImplemented
        flat = (
            value.detach()
            .resolve_conj()
            .resolve_neg()
            .contiguous()
            .as_strided([value.numel()], [1])
        )
        raw = flat.view(torch.uint8).numpy()
        return _rebuild_torch, (raw, value.dtype, tuple(value.shape), value.requires_grad)


def _rebuild_torch(raw: Bytes, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    tensor = _interop.import_torch().from_numpy(raw).view(dtype).view(shape)
    return tensor.detach().requires_grad_(requires_grad)
