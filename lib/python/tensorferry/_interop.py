"""Converts the less common kinds of tensor. The extension module calls these functions by name."""

from __future__ import annotations

import functools
import importlib
import operator
import struct
import sys
from array import array as typed_array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _core, _dtypes, _streams
from tensorferry._outcomes import Copy as Copy
from tensorferry.errors import InvalidArgument

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's kinds of device.


class Pages:
    """Some places along one axis of a tensor, such as blocks of a paged KV cache, in any order.

    As a source, only those are sent, gathered. As a target, only those are written.
    """

    __slots__ = ("axis", "indices", "tensor")

    def __init__(self, tensor: object, indices: Iterable[int], axis: int = 0) -> None:
        self.tensor = tensor
        self.indices = _page_indices(indices)
        self.axis = operator.index(axis)
        if not 0 <= self.axis < 2**31:
            raise InvalidArgument("the axis of pages counts from 0, within the tensor's shape")


def _page_indices(indices: Any) -> np.ndarray[Any, np.dtype[np.int64]]:
    """Another `Pages`' indices, or any other array of int64, take no Python work for each page."""
    if type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1:
        return indices.copy()
    values = list(indices.tolist() if hasattr(indices, "tolist") else indices)
    if {bool, np.bool_} & set(map(type, values)):
        raise InvalidArgument("pages are indices, and not a mask")
    try:
        return np.frombuffer(typed_array("q", values), np.int64)
    except OverflowError:
        raise InvalidArgument("pages count from 0, within the tensor's shape") from None


class Strings:
    """An array of byte strings to send, which is BYTES to a gateway's clients. Text becomes UTF-8.

    It takes one string, nested lists of them, or a NumPy array. `Tensor.strings` reads it.
    """

    __slots__ = ("encoded",)

    def __init__(self, values: object) -> None:
        _refuse_masked(values)
        array = np.asarray(values, dtype=object)
        parts = [struct.pack(f"<I{array.ndim}q", array.ndim, *array.shape)]
        for value in array.ravel():
            try:
                data = value.encode() if isinstance(value, str) else value
            except UnicodeEncodeError as error:
                raise InvalidArgument(f"a string has no UTF-8 form: {error}") from None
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
            raise _refusal(name, error) from None
    return converted


def object_array(values: list[bytes], shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    return np.array(values, dtype=object).reshape(shape)


class Adapted(NamedTuple):
    # An ndarray of a built-in dtype, a plain torch tensor, a DLPack capsule, a Tensor or a Buffer.
    carrier: object
    dtype: _dtypes.Triple | None = None  # In place of the carrier's, which is as wide.
    pages: bytes | None = None  # As int64.
    axis: int = 0


# What another library raises for a tensor that it cannot give up.
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)


def _refusal(name: str, error: Exception) -> InvalidArgument:
    return InvalidArgument(f"tensor {name!r}: {error}")


def adapt(name: str, value: Any, stream: object, for_writing: bool) -> Adapted:
    """Turns a value into one that the extension module reads, and checks, itself."""
    if isinstance(value, Pages):
        inner = adapt(name, value.tensor, stream, for_writing)
        if inner.pages is not None:
            raise InvalidArgument(f"tensor {name!r}: it has pages of pages")
        return inner._replace(pages=value.indices.tobytes(), axis=value.axis)
    if isinstance(value, Strings):
        return Adapted(np.frombuffer(value.encoded, np.uint8), _dtypes.STRINGS)
    torch = sys.modules.get("torch")
    try:
        if isinstance(value, _core.Tensor | _core.Buffer):
            return Adapted(value)
        if isinstance(value, np.ndarray | np.generic):
            return _from_numpy(value, for_writing)
        if torch is not None and isinstance(value, torch.Tensor):
            return Adapted(plain_torch_tensor(value))
        if hasattr(value, "__dlpack__"):
            return Adapted(_from_dlpack(value, stream))
        return _from_numpy(_from_buffer(value), for_writing)
    except _EXPORT_ERRORS as error:
        raise _refusal(name, error) from (None if isinstance(error, InvalidArgument) else error)


def _from_buffer(value: Any) -> Any:
    try:
        view = memoryview(value)
    except TypeError:
        raise InvalidArgument(
            f"a {type(value).__name__} has neither DLPack nor the buffer protocol. "
            "tensorferry.pack takes plain and nested values"
        ) from None
    return np.asarray(view.cast("B") if view.format.endswith("c") else view)


def _refuse_masked(value: object) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise InvalidArgument("a masked array would lose its mask. Send its data and its mask")


def _from_numpy(value: Any, for_writing: bool) -> Adapted:
    _refuse_masked(value)
    own_ufuncs = getattr(type(value), "__array_ufunc__", np.ndarray.__array_ufunc__)
    if own_ufuncs is not np.ndarray.__array_ufunc__:
        raise InvalidArgument(
            f"a {type(value).__name__} gives its numbers a meaning of its own, such as a unit, "
            "which would be lost. np.asarray gives the bare numbers"
        )
    array = np.asarray(value)
    triple = _dtypes.BY_NAME.get(array.dtype.name)
    if triple is None:
        raise InvalidArgument(f"DLPack has no type for the elements of a {array.dtype} array")
    odd_strides = any(stride % array.itemsize for stride in array.strides)
    if odd_strides or not array.dtype.isnative or isinstance(value, np.generic):
        if for_writing:
            raise InvalidArgument(
                "a target must be an array of whole elements, in this machine's byte order"
            )
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return Adapted(array.view(f"u{array.itemsize}") if array.itemsize < 16 else array, triple)


def plain_torch_tensor(tensor: Any) -> Any:
    """A torch.Tensor or a Parameter with the same memory and the same version counter."""
    torch = import_torch()
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgument(
            f"a {type(tensor).__name__} may have no memory of its own. Send a plain tensor"
        )
    return torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)


def resolve_lazy(name: str, tensor: Any, stream: object) -> Any:
    """A copy of a torch tensor that has its conjugation and negation carried out."""
    try:
        with _streams.made_current(tensor.device, stream):
            return tensor.detach().resolve_conj().resolve_neg()
    except InvalidArgument as error:
        raise _refusal(name, error) from None


def _from_dlpack(value: Any, stream: object) -> object:
    kind, ordinal = value.__dlpack_device__()
    options = {}
    if kind in (_CUDA, _CUDA_MANAGED):
        options["stream"] = _streams.for_dlpack(ordinal if kind == _CUDA else None, stream)
    try:
        return value.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return value.__dlpack__(**options)


stream_device = _streams.ordinal_of


def stream_handle(name: str, stream: object, ordinal: int | None) -> int:
    try:
        return _streams.handle_on(ordinal, stream)
    except InvalidArgument as error:
        raise _refusal(name, error) from None


@functools.cache
def import_torch() -> Any:
    torch = importlib.import_module("torch")
    known = {name: triple for name, triple in _dtypes.BY_NAME.items() if hasattr(torch, name)}
    _core.register_torch(torch, {getattr(torch, name): triple for name, triple in known.items()})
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
    if place.type == "cuda" and place.index is None:
        # Decided here, because making a stream current also makes its device current.
        place = torch.device("cuda", torch.cuda.current_device())
    with _streams.made_current(place, stream):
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
