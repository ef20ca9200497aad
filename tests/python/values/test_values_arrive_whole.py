"""Through pack and through Pipe, a value arrives equal and independent, or is refused."""

import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import pickle
import threading
from typing import Generic, TypeVar

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry
from helpers import PATIENT
from lazy_tensors import ArraySubclass, Subclass, quietly
from random_values import Clip, Frozen, Values, describe, overwrite
from tensorferry import InvalidArgument, pack, unpack

SEEDS = range(150)


@pytest.fixture
def through(sender, receiver):
    def through(value, default=None, **options):
        tensors, meta = pack(value, default)
        sender.send("receiver", tensors, meta=meta)
        return unpack(receiver.recv(timeout=PATIENT), **options)

    return through


def check(carry, seed, exact):
    """The oracle is a second value from the same seed, which shares nothing with the first."""
    sent, sources = Values(seed).value(), []
    describe(sent, exact, sources)
    got = carry(sent)
    overwrite(sources)
    assert describe(got, exact, []) == describe(Values(seed).value(), exact, []), seed


def test_random_values_through_pack(through):
    for seed in SEEDS:
        check(through, seed, exact=False)


@pytest.mark.parametrize("views", [False, True])
def test_random_values_through_a_pipe(views):
    reader, writer = tensorferry.Pipe(duplex=False)

    def send(value):
        try:
            writer.send(value)
        except BaseException:
            writer.close()
            raise

    def carry(value):
        sending = pool.submit(send, value)
        try:
            return reader.recv(views)
        finally:
            sending.result()

    with concurrent.futures.ThreadPoolExecutor(1) as pool, reader, writer:
        for seed in SEEDS[views::2]:
            check(carry, seed, exact=True)


class Doubling:
    def __get__(self, instance, owner):
        return 0 if instance is None else vars(instance)["gain"]

    def __set__(self, instance, value):
        vars(instance)["gain"] = 2 * value


T = TypeVar("T")


@dataclasses.dataclass
class Amplifier(Generic[T]):
    gain: int = Doubling()

    @functools.cached_property
    def label(self):
        return "computed"


class Slotted(Frozen):
    __slots__ = ("extra", "unset")


def test_state_outside_the_fields_arrives(through):
    assert through(Clip([1], rate=48000)).rate == 48000
    amplifier = Amplifier[int](3)
    amplifier.label = "assigned"
    assert vars(through(amplifier)) == {"gain": 6, "label": "assigned"}
    slotted = Slotted(1)
    object.__setattr__(slotted, "extra", 2)
    got = through(slotted)
    assert (got.value, got.extra, hasattr(got, "unset")) == (1, 2, False)


def test_a_hugging_face_output_keeps_its_added_items(through):
    from transformers.utils import ModelOutput

    @dataclasses.dataclass
    class Output(ModelOutput):
        logits: object = None
        loss: object = None
        states: object = None

    sent = Output(torch.ones(2), states=(torch.zeros(1),))
    sent["added"] = 3
    got = through(sent, types=[Output])
    assert (list(got), got.added, got.loss) == (["logits", "states", "added"], 3, None)
    assert got.states is got["states"]
    assert got[0].tolist() == [1, 1]


@dataclasses.dataclass
class Batch(list):
    name: str = ""


@dataclasses.dataclass
class Unset:
    late: int = dataclasses.field(init=False)


def with_scale(value):
    value.scale = 0.5
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: Clip([], threading.Lock()),
        Batch,
        Unset,
        lambda: with_scale(np.ones(2).view(ArraySubclass)),
        lambda: with_scale(torch.ones(2).as_subclass(Subclass)),
        lambda: with_scale(type("Tagged", (bytes,), {})(b"a")),
    ],
)
def test_state_that_cannot_be_packed_is_refused_or_given_to_default(through, make):
    with pytest.raises(InvalidArgument, match="cannot pack"):
        pack(make())
    got = through(make(), lambda _: "replaced", hook=str)
    assert (got.rate if isinstance(got, Clip) else got) == "replaced"


@pytest.mark.parametrize(
    "value",
    ["\ud83d" + "\ude00", 10**5000, {float("nan"): 1, float("nan"): 2}],
    ids=["surrogates", "digits", "keys"],
)
def test_what_json_would_change_is_refused(through, value):
    with pytest.raises(InvalidArgument):
        through(value)


def test_classes_of_one_name_are_told_apart_by_module(through):
    kinds = [dataclasses.make_dataclass("Config", []) for _ in range(2)]
    kinds[0].__module__ = "first"
    assert [type(got) for got in through([kind() for kind in kinds], types=kinds)] == kinds


def test_attributes_in_a_message_run_no_setter(sender, receiver):
    tree = ["record", __name__, "Amplifier", {"gain": 1}, {"gain": 5, "__class__": 1}, None]
    sender.send("receiver", {}, meta=json.dumps(["tensorferry.pack/1", tree]).encode())
    got = unpack(receiver.recv(timeout=PATIENT))
    assert (type(got), got.gain) == (Amplifier, 5)


@pytest.mark.parametrize(
    "wrap", [lambda v: {"k": v}, lambda v: [v], Frozen], ids=["dict", "list", "record"]
)
def test_deep_nesting_arrives_or_is_refused(through, wrap):
    value, arrived = None, []
    for depth in range(1, 2001):
        value = wrap(value)
        if depth % 20 != 0:
            continue
        try:
            got = through(value)
        except InvalidArgument as error:
            reason = str(error)
        else:
            for _ in range(depth):
                got = got.value if wrap is Frozen else got["k" if isinstance(got, dict) else 0]
            assert got is None
            arrived.append(depth)
    assert 200 in arrived
    assert "nested" in reason


@pytest.mark.parametrize("depth", [900, 100_000])
def test_meta_that_is_nested_too_deep_is_refused_as_such(sender, receiver, depth):
    tree = b'["record","%s","Frozen",{"value":' % __name__.encode()
    tree = tree * (depth // 2) + b"0" + b"}]" * (depth // 2)
    sender.send("receiver", {}, meta=b'["tensorferry.pack/1",%s]' % tree)
    with pytest.raises(InvalidArgument, match="nested too deep"):
        unpack(receiver.recv(timeout=PATIENT))


def test_a_small_value_cannot_stand_for_a_vast_meta():
    with pytest.raises(InvalidArgument, match="16 MiB"):
        pack(["x" * 10_000] * 3000)
    doubled = []
    for _ in range(60):
        doubled = [doubled, doubled]
    with pytest.raises(InvalidArgument, match="16 MiB"):
        pack(doubled)


def ones():
    return torch.ones(2, 2)


def fill(tensor, value):
    tensor.detach().fill_(value)


def fill_values(tensor, value):
    tensor.detach().values().fill_(value)


def quantized():
    return quietly(lambda: torch.quantize_per_tensor(ones(), 1.0, 0, torch.qint8))


# How to make each, how to fill it, and how to read its first element.
KINDS = {
    "weight": (lambda: torch.nn.Linear(2, 2).weight, fill, lambda t: t[0, 0]),
    "module": (lambda: torch.nn.Linear(2, 2), lambda m, v: fill(m.bias, v), lambda m: m.bias[0]),
    "not a leaf": (lambda: ones().requires_grad_() * 2, fill, lambda t: t[0, 0]),
    "subclass": (
        lambda: with_scale(ones().as_subclass(Subclass)),
        fill,
        lambda t: t[0, 0] * t.scale * 2,
    ),
    "attribute": (lambda: with_scale(ones()), fill, lambda t: t[0, 0] * t.scale * 2),
    "wrapper": (lambda: TwoTensor(ones(), ones()), fill, lambda t: t.b[0, 0]),
    "sparse": (lambda: ones().to_sparse(), fill_values, lambda t: t.to_dense()[0, 0]),
    "csr": (lambda: quietly(ones().to_sparse_csr), fill_values, lambda t: t.to_dense()[0, 0]),
    "nested": (
        lambda: quietly(lambda: torch.nested.nested_tensor([ones()])),
        fill,
        lambda t: t[0][0, 0],
    ),
    "quantized": (quantized, fill, lambda t: t.dequantize()[0, 0]),
    "uint4": (
        lambda: torch.ones(2, dtype=torch.uint8).view(torch.uint4),
        lambda t, v: fill(t.view(torch.uint8), v),
        lambda t: t.view(torch.uint8)[0] if t.dtype == torch.uint4 else None,
    ),
    "storage": (lambda: ones().untyped_storage(), lambda s, v: s.fill_(v), lambda s: s[0]),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_a_pipe_sends_a_copy_that_outlives_its_sender(kind):
    make, write, read = KINDS[kind]
    value = make()
    reader, writer = tensorferry.Pipe(duplex=False)

    def send_three():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        for number in range(3):
            write(value, number)
            writer.send(value)

    child = multiprocessing.get_context("fork").Process(target=send_three, daemon=True)
    child.start()
    writer.close()
    child.join(PATIENT)
    got = [reader.recv() for _ in range(3)]
    assert [type(one) for one in got] == [type(value)] * 3
    assert [int(read(one)) for one in got] == [0, 1, 2]


def test_a_pipe_agrees_with_pickle_on_what_is_one_object():
    layer = torch.nn.Linear(2, 2)
    sent = [layer, layer.weight, torch.ones(2, device="meta"), np.ma.array([1, 2], mask=[0, 1])]
    reader, writer = tensorferry.Pipe(duplex=False)
    writer.send(sent)
    got = reader.recv()
    assert repr(got) == repr(pickle.loads(pickle.dumps(sent)))
    assert got[0].weight is got[1]
    assert not layer.weight.is_shared()
