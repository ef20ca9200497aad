"""The less common ways in and out. The extension module calls these functions by name."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import struct
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _core, _dtypes
from tensorferry._outcomes import Copy as Copy
from tensorferry.errors import InvalidArgument

_ON_A_GPU = (2, 13)  # DLPack's CUDA and managed CUDA memory.
_LEGACY_STREAM = 1


class Pages:
    """Some places along one axis of a tensor, such as blocks of a paged KV cache, in any order.

    As a source, only those are sent, gathered. As a target, only those are written.
    """

    __slots__ = ("axis", "indices", "tensor")

    def __init__(self, tensor: object, indices: Iterable[int], axis: int = 0) -> None:
        values = list(indices.tolist() if hasattr(indices, "tolist") else indices)
        if {bool, np.bool_} & set(map(type, values)):
            raise InvalidArgument("pages are indices, and not a mask")
        self.tensor = tensor
        self.indices = list(map(operator.index, values))
        self.axis = operator.index(axis)
        if not 0 <= self.axis < 2**31 or max(map(abs, self.indices), default=0) >= 2**63:
            raise InvalidArgument("pages and their axis count from 0, within the tensor's shape")


class Strings:
    """An array of byte strings to send, which is BYTES to a gateway's clients. Text becomes UTF-8.

    It takes one string, nested lists of them, or a NumPy array. `Tensor.strings` reads it.
    """

    __slots__ = ("encoded",)

    def __init__(self, values: object) -> None:
        array = np.asarray(values, dtype=object)
        parts = [struct.pack(f"<I{array.ndim}q", array.ndim, *array.shape)]
        for value in array.ravel():
            data = value.encode() if isinstance(value, str) else value
            if not isinstance(data, bytes):
                raise InvalidArgument(f"strings are str or bytes, not {type(value).__name__}")
            parts += (struct.pack("<I", len(data)), data)
        self.encoded = b"".join(parts)


def with_strings(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """For handlers and clients, to whom a str, a list or an array of text is a tensor."""

    def is_text(value: object) -> bool:
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "OSTU"
        return is_array or isinstance(value, str | list)

    converted = dict(tensors.items())
    for name, value in converted.items():
        try:
            converted[name] = Strings(value) if is_text(value) else value
        except ValueError as error:
            raise InvalidArgument(f"tensor {name!r}: {error}") from None
    return converted


def object_array(values: list[bytes], shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    return np.array(values, dtype=object).reshape(shape)


class Adapted(NamedTuple):
    carrier: object  # An ndarray of a built-in dtype, a DLPack capsule, a Tensor or a Buffer.
    dtype: _dtypes.Triple | None = None  # In place of the carrier's, which is as wide.
    pages: list[int] | None = None
    axis: int = 0


class _Unfit(Exception):
    """Says why an object cannot be carried."""


def adapt(name: str, value: Any, stream: object, for_writing: bool) -> Adapted:
    if isinstance(value, Pages):
        inner = adapt(name, value.tensor, stream, for_writing)
        if inner.pages is not None:
            raise InvalidArgument(f"tensor {name!r}: it has pages of pages")
        return inner._replace(pages=value.indices, axis=value.axis)
    if isinstance(value, Strings):
        return Adapted(np.frombuffer(value.encoded, np.uint8), _dtypes.STRINGS)
    torch = sys.modules.get("torch")
    try:
        if isinstance(value, _core.Tensor | _core.Buffer):
            return Adapted(value)
        if isinstance(value, np.ndarray | np.generic):
            return _from_numpy(value, for_writing)
        if torch is not None and isinstance(value, torch.Tensor):
            return _from_torch(value, stream, for_writing)
        if hasattr(value, "__dlpack__"):
            return Adapted(_from_dlpack(value, stream))
        return _from_numpy(_from_buffer(value), for_writing)
    except (_Unfit, BufferError, RuntimeError, TypeError, ValueError) as error:
        cause = None if isinstance(error, _Unfit) else error
        raise InvalidArgument(f"tensor {name!r}: {error}") from cause


def _from_buffer(value: Any) -> Any:
    try:
        view = memoryview(value)
    except TypeError:
        raise _Unfit(
            f"a {type(value).__name__} has neither DLPack nor the buffer protocol. "
            "tensorferry.pack takes plain and nested values"
        ) from None
    return np.asarray(view.cast("B") if view.format.endswith("c") else view)


def _from_numpy(value: Any, for_writing: bool) -> Adapted:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise _Unfit("a masked array would lose its mask. Send its data and its mask")
    array = np.asarray(value)
    triple = _dtypes.BY_NAME.get(array.dtype.name)
    if triple is None:
        raise _Unfit(f"DLPack has no type for the elements of a {array.dtype} array")
    odd_strides = any(stride % array.itemsize for stride in array.strides)
    if odd_strides or not array.dtype.isnative or isinstance(value, np.generic):
        if for_writing:
            raise _Unfit(
                "a target must be an array of whole elements, in this machine's byte order"
            )
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return Adapted(array.view(f"u{array.itemsize}") if array.itemsize < 16 else array, triple)


def _from_torch(tensor: Any, stream: object, for_writing: bool) -> Adapted:
    torch = import_torch()
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _Unfit("sparse, nested and quantized tensors cannot be carried. Send their parts")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise _Unfit(
            f"a {type(tensor).__name__} may have no memory of its own. Send a plain tensor"
        )
    tensor = tensor.detach()  # This one keeps the memory, even if the caller's is given other.
    if tensor.is_conj() or tensor.is_neg():
        if for_writing:
            raise _Unfit("a lazily conjugated or negated tensor cannot be a target")
        with _on_stream(tensor.device, stream):
            tensor = tensor.resolve_conj().resolve_neg()
    triple = _dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if triple is None:
        raise _Unfit(f"DLPack has no type for {tensor.dtype}")
    if tensor.element_size() == 1:  # Older versions of torch export no fp8.
        tensor = tensor.view(torch.uint8)
    return Adapted(torch.utils.dlpack.to_dlpack(tensor), triple)


def _from_dlpack(value: Any, stream: object) -> object:
    kind, ordinal = value.__dlpack_device__()
    options = {}
    if kind in _ON_A_GPU:
        options["stream"] = stream_handle(stream, ordinal) or _LEGACY_STREAM
    try:
        return value.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return value.__dlpack__(**options)


def stream_handle(stream: Any, ordinal: int) -> int:
    """The CUstream of a call's `stream` argument, for a tensor on this device."""
    if stream is None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return 0
        stream = torch.cuda.current_stream(ordinal)
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise InvalidArgument(f"{stream!r} is neither a CUDA stream nor a stream's handle")
    return handle


def _on_stream(device: Any, stream: object) -> contextlib.AbstractContextManager[object]:
    if device.type != "cuda" or stream is None:
        return contextlib.nullcontext()
    cuda = import_torch().cuda
    if not isinstance(stream, cuda.Stream):
        handle = stream_handle(stream, device.index)
        is_default = handle <= _LEGACY_STREAM
        stream = cuda.default_stream(device) if is_default else cuda.ExternalStream(handle, device)
    context: contextlib.AbstractContextManager[object] = cuda.stream(stream)
    return context


@functools.cache
def import_torch() -> Any:
    torch = importlib.import_module("torch")
    _core.know_torch(torch.Tensor, importlib.import_module("torch.utils.dlpack").to_dlpack)
    return torch


def torch_importer() -> Any:
    torch = import_torch()
    return getattr(torch._C, "_from_dlpack", torch.from_dlpack)  # The public one wraps it.


def to_torch(view: _core.Tensor, device: Any, copy: bool | None, stream: object) -> Any:
    torch = import_torch()
    dtype = getattr(torch, view.dtype, None) if view.dtype in _dtypes.BY_NAME else None
    if dtype is None:
        raise InvalidArgument(f"this torch has no {view.dtype}. raw() gives the bytes")
    place = torch.device("cpu" if device is None else device)
    if place.type != "cpu" and copy is False:
        raise InvalidArgument(
            f"the tensor is in host memory, and cannot be on {place} without a copy"
        )
    if place.type == "cpu" and not copy and (view.writable or copy is False) and view.nbytes:
        if device is not None:
            return view.torch(copy=False)
        # Only older versions of torch come this far, for a dtype that they cannot import.
        return torch.frombuffer(view.raw(), dtype=dtype).view(view.shape)
    with _on_stream(place, stream):
        out = torch.empty(view.shape, dtype=dtype, device=place if place.type == "cuda" else "cpu")
        if isinstance(view, _core.Tensor):
            view.copy_to(out, stream)
        else:
            _core.copy_tensor(view, out, stream, None).wait(None)
    return out.to(place)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "strings":
        raise InvalidArgument("the tensor holds strings, which strings() gives")
    if not name.startswith(("bfloat16", "float8_")) or name not in _dtypes.BY_NAME:
        raise InvalidArgument(f"NumPy has no {name}. raw() gives the bytes")
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise InvalidArgument(
            f"NumPy needs a recent ml_dtypes for {name}. Install it, or use torch() or raw()"
        ) from None
    return dtype


def convert_array(array: np.ndarray[Any, Any], dtype: Any, copy: bool | None) -> object:
    if dtype is None or array.dtype == dtype:
        return array
    if copy is False:
        raise ValueError(f"{array.dtype} cannot become {dtype} without a copy")
    return array.astype(dtype)
