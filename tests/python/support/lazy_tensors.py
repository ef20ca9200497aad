"""Tensors whose value is not simply the memory that they point to. It is also a stage's handler."""

import warnings

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

COMPLEX = [1 + 2j, 3 - 4j]


class Subclass(torch.Tensor):
    pass


class ArraySubclass(np.ndarray):
    pass


class Metres(np.ndarray):
    def __array_ufunc__(self, *_, **__):
        return NotImplemented


def with_storage_of(nbytes, view, dtype=torch.float32):
    whole = torch.arange(4096).to(dtype)
    part = view(whole)
    whole.untyped_storage().resize_(nbytes)
    return part


def fake():
    with FakeTensorMode():
        return torch.ones(8)[2:]


def quietly(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()


# How to make each, and its value.
CARRIED = {
    "conjugated": (lambda: torch.tensor(COMPLEX).conj(), [1 - 2j, 3 + 4j]),
    "negated": (lambda: torch.tensor(COMPLEX).conj().imag, [-2, 4]),
    "both": (lambda: torch._neg_view(torch.tensor(COMPLEX).conj()), [-1 + 2j, -3 - 4j]),
    "lazy parameter": (lambda: torch.nn.Parameter(torch.tensor(COMPLEX).conj()), [1 - 2j, 3 + 4j]),
    "lazy subclass": (lambda: torch.tensor(COMPLEX).as_subclass(Subclass).conj().imag, [-2, 4]),
    "expanded": (lambda: torch.arange(2).expand(2, 2), [[0, 1], [0, 1]]),
    "copy on write": (lambda: torch._lazy_clone(torch.arange(2)), [0, 1]),
    "inference": (torch.inference_mode()(lambda: torch.arange(2)), [0, 1]),
    "just covered": (lambda: with_storage_of(28, lambda t: t[2:8:2]), [2, 4, 6]),
    "freed and empty": (lambda: with_storage_of(0, lambda t: t[9:9]), []),
    "array subclass": (lambda: np.arange(4).view(ArraySubclass)[::-2], [3, 1]),
}

# No way in can give these a value.
WITHOUT_MEMORY = {
    "freed": lambda: with_storage_of(0, lambda t: t[1024:2048]),
    "freed from the start": lambda: with_storage_of(0, lambda t: t),
    "one byte short": lambda: with_storage_of(27, lambda t: t[2:8:2]),
    "short and transposed": lambda: with_storage_of(16380, lambda t: t.view(64, 64).T),
    "freed parameter": lambda: with_storage_of(0, lambda t: torch.nn.Parameter(t[1024:])),
    "freed subclass": lambda: with_storage_of(0, lambda t: t[1024:].as_subclass(Subclass)),
    "freed and lazy": lambda: with_storage_of(0, lambda t: t[1024:].conj(), torch.complex64),
    "zero": lambda: torch._efficientzerotensor(8)[2:],
    "functional": lambda: torch._to_functional_tensor(torch.ones(8)[2:]),
}

# A message cannot hold these, though a pickle may.
NOT_DENSE = {
    "meta": lambda: torch.ones(8, device="meta")[2:],
    "fake": fake,
    "wrapper": lambda: TwoTensor(torch.ones(2), torch.ones(2)),
    "uninitialised": torch.nn.UninitializedParameter,
    "mkldnn": lambda: torch.ones(2).to_mkldnn(),
    "csr": lambda: quietly(torch.eye(2).to_sparse_csr),
    "nested": lambda: quietly(lambda: torch.nested.nested_tensor([torch.ones(2)])),
    "uint4": lambda: torch.ones(2, dtype=torch.uint8).view(torch.uint4),
    "int1": lambda: torch.ones(2, dtype=torch.uint8).view(torch.int1),
    "bits8": lambda: torch.ones(2, dtype=torch.uint8).view(torch.bits8),
    "units": lambda: np.ones(2).view(Metres),
    "masked": lambda: np.ma.array([1, 2], mask=[0, 1]),
    "masked text": lambda: np.ma.array(["a", "b"], mask=[0, 1]),
}

REFUSED = WITHOUT_MEMORY | NOT_DENSE


def emit(message, request):
    case = request.parameters.get("case")
    if case is None:
        return message
    return {"culprit": REFUSED[case]() if case in REFUSED else CARRIED[case][0]()}
