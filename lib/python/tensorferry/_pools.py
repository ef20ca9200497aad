"""Many small leaves of a packed value, as one tensor for each kind, dtype and shape."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorferry import _dtypes

_LARGEST_LEAF = 16 << 10
_HIGHEST_RANK = 16


def form_of(value: Any, family: str) -> Hashable | None:
    """Equal for leaves that can be stacked. None for one that must stay a tensor of its own."""
    if family in ("bytes", "bytearray"):
        return (family, len(value)) if len(value) <= _LARGEST_LEAF else None
    if family == "torch":
        is_plain = memory_of(value) and value.is_cpu and _is_known(value.dtype)
    else:
        is_plain = (family == "scalar" or type(value) is np.ndarray) and _is_known(value.dtype)
    if is_plain and value.nbytes <= _LARGEST_LEAF and value.ndim <= _HIGHEST_RANK:
        return family, value.dtype, value.shape
    return None


@functools.cache
def _is_known(dtype: object) -> bool:
    """Another byte order has another name."""
    name = str(dtype).removeprefix("torch.")
    return name in _dtypes.BY_NAME and not name.startswith("float4")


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
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return torch.stack(leaves)
    if family in ("bytes", "bytearray"):
        return np.frombuffer(b"".join(leaves), np.uint8).reshape(len(leaves), len(leaves[0]))
    stacked = np.array(leaves, leaves[0].dtype)
    stacked.flags.writeable = False  # As a target, it would reach none of the leaves.
    return stacked


def leaf_of(family: str, stacked: Any, index: int) -> object:
    if family in ("bytes", "bytearray"):
        return (bytes if family == "bytes" else bytearray)(stacked[index].data)
    if family == "torch":
        # Views would share autograd's version counter, and each would pickle the whole stack.
        return stacked[index].clone()
    return stacked[index, ...] if family == "numpy" else stacked[index]
