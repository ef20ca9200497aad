"""Seeded nested values, and a description of one that two equal values share."""

import collections
import dataclasses
import enum
import math
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

NUMPY_TYPES = [*"?bhiqBHQefdFD", ">i4", ml_dtypes.bfloat16]
TORCH_TYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32]
TORCH_TYPES += [torch.float8_e4m3fn, torch.uint16, torch.complex64, torch.complex128]


class Colour(enum.Flag):
    RED = 1
    BLUE = 2


class Pair(NamedTuple):
    left: object
    right: object


class NotedPair(Pair):
    """Unlike its base, it has a __dict__."""


@dataclasses.dataclass
class Clip:
    samples: object
    rate: dataclasses.InitVar[object] = 16000

    def __post_init__(self, rate):
        self.rate = rate


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """A dataclass that is also a dict, with a __post_init__ that must run only once."""

    logits: object
    runs: int = 0

    def __post_init__(self):
        self.runs += 1
        self["logits"] = self.logits

    def __reduce__(self):
        return collections.OrderedDict.__new__, (Output,), vars(self), None, iter(self.items())


class Values(random.Random):
    def value(self, depth=3):
        if depth == 0 or self.random() < 0.2:
            return self.choice([self.key, self.array, self.tensor, self.tensor, self.mutable])()
        first, second = self.value(depth - 1), self.value(depth - 1)
        match self.randrange(9):
            case 0:
                return [first, second, first]
            case 1:
                return first, second
            case 2:
                return {self.key(): first, self.key(): second}
            case 3:
                return Pair(first, second)
            case 4:
                return Clip(first, second)
            case 5:
                made = NotedPair(first, None)
                made.note = second
            case 6:
                made = Output(first)
                made["more"] = second
            case 7:
                made = Frozen(first)
            case _:
                made = Clip(None)
                made.later = first
        return made

    def key(self):
        numbers = [True, 0, -(2**70), -0.0, 0.1, math.inf, 1 - 2j, np.float16(1.5), np.int8(-3)]
        texts = ["", "list", "é\0\udc80", "\U0001f600", b"", b"\xff\0"]
        return self.choice([None, *numbers, *texts, Colour.RED | Colour.BLUE, (1, ("a",))])

    def mutable(self):
        return self.choice([bytearray(b"ab"), {1, "a"}, frozenset([2]), [], {}, math.nan])

    def numbers(self):
        shape = [self.choice([0, 1, 2, 3, 5, 5]) for _ in range(self.randrange(4))]
        if self.random() < 0.15:
            shape = [self.choice([40, 400]), 400]  # Out of band, and perhaps through the arena.
        return np.random.default_rng(self.getrandbits(32)).integers(1, 100, shape)

    def array(self):
        array = self.numbers().astype(self.choice(NUMPY_TYPES))
        if array.ndim > 0:
            array = self.choice([array, array.T, array[::-2], array[..., 1:]])
        return np.broadcast_to(array, (2, *array.shape)) if self.random() < 0.2 else array

    def tensor(self):
        tensor = torch.as_tensor(self.numbers())
        dtype = self.choice(TORCH_TYPES)
        tensor = (tensor * (1 + 2j) if dtype.is_complex else tensor).to(dtype)
        if tensor.ndim > 0:
            tensor = self.choice([tensor, tensor.transpose(0, -1), tensor[1::2], tensor[..., 1:]])
        if dtype.is_complex:
            tensor = self.choice([tensor, tensor.conj(), tensor.conj().imag])
        if self.random() < 0.2:
            tensor = tensor.expand(2, *tensor.shape)
        if dtype == torch.float32:
            tensor = self.choice(
                [tensor, torch.nn.Parameter(tensor), torch.nn.Parameter(tensor) * 2]
            )
        return tensor


def describe(value, exact, arrays):
    """Also adds each array to `arrays`. `exact` includes a torch tensor's class and its flag."""

    def inner(item):
        return describe(item, exact, arrays)

    if isinstance(value, torch.Tensor):
        arrays.append(value)
        plain = value.detach().resolve_conj().resolve_neg()
        elements = plain.to(torch.complex128).numpy().tobytes()
        return value.dtype, value.shape, elements, exact and (type(value), value.requires_grad)
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return value.dtype.name, value.shape, value.astype(np.complex128).tobytes()
    state = {name: inner(item) for name, item in getattr(value, "__dict__", {}).items()}
    if isinstance(value, dict):
        return type(value), [(inner(k), inner(v)) for k, v in value.items()], state
    if isinstance(value, list | tuple):
        return type(value), list(map(inner, value)), state
    if isinstance(value, Frozen):
        return type(value), inner(value.value)
    if isinstance(value, set | frozenset):
        return type(value), value
    return type(value), state if isinstance(value, Clip) else repr(value)


def overwrite(arrays):
    for array in arrays:
        if isinstance(array, torch.Tensor):
            array.untyped_storage().fill_(0)
            continue
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        owner[...] = 0
