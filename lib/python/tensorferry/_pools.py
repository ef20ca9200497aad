"""Many small leaves of a packed value, as one tensor for each kind, dtype and shape."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorferry import _dtypes

_LARGEST_LEAF = 16 << 10
# Reading a dtype's name is slow.
_PLAIN_DTYPES = {np.dtype(code) for code in "?bhiqBHIQefdFD"}


def form_of(value: Any, family: str) -> Hashable | None:
    """Equal for leaves that can be stacked. None for one that must stay a tensor of its own."""
    if family in ("bytes", "bytearray"):
        return (family, len(value)) if len(value) <= _LARGEST_LEAF else None
    if family in ("numpy", "scalar"):
        is_known = value.dtype in _PLAIN_DTYPES or (
            value.dtype.kind == "V" and value.dtype.name in _dtypes.BY_NAME
        )
        is_plain = is_known and (family == "scalar" or type(value) is np.ndarray)
        return (
            (family, value.dtype, value.shape)
            if is_plain and value.nbytes <= _LARGEST_LEAF
            else None
        )
    if family == "torch" and memory_of(value) and value.is_cpu and value.nbytes <= _LARGEST_LEAF:
        return family, value.dtype, value.shape
    return None


def memory_of(tensor: Any) -> Hashable | None:
    """Equal for torch tensors that are the same memory. None unless torch can safely read it."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_quantized:
        return None
    try:
        reach = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
        if not tensor.data_ptr() or needed > tensor.untyped_storage().nbytes():
            return None
    except RuntimeError:  # It has no memory of its own, and the send will say so.
        return None
    return (
        tensor.data_ptr(),
        tensor.device,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def stack(family: str, leaves: list[Any]) -> object:
    if family == "torch":
        torch = sys.modules["torch"]
        with torch.no_grad():
            return torch.stack(leaves)
    if family in ("bytes", "bytearray"):
        return np.frombuffer(b"".join(leaves), np.uint8).reshape(len(leaves), len(leaves[0]))
    return np.array(leaves, leaves[0].dtype)


def leaf_of(family: str, stacked: Any, index: int) -> object:
    if family in ("bytes", "bytearray"):
        return (bytes if family == "bytes" else bytearray)(stacked[index].data)
    return stacked[index, ...] if family == "numpy" else stacked[index]
