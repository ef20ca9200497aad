import collections
import dataclasses
import datetime
import enum
import json
import math
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch

from helpers import PATIENT
from tensorferry import Corrupt, InvalidArgument, pack, unpack


class Phase(enum.IntEnum):
    DECODE = 2


class Span(NamedTuple):
    begin: int
    end: int


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    span: Span
    scale: int = 1

    def __post_init__(self):
        object.__setattr__(self, "scale", self.scale * 2)


@pytest.fixture
def through(sender, receiver):
    def through(packed, **options):
        tensors, meta = packed
        sender.send("receiver", tensors, meta=meta)
        with receiver.recv(timeout=PATIENT) as message:
            return unpack(message, **options)

    return through


@pytest.mark.parametrize(
    "value",
    [
        None,
        [
            True,
            1,
            1.0,
            -0.0,
            2**80,
            math.inf,
            math.nan,
            1 - 2j,
            "é\udc80",
            b"\xff",
            bytearray(b"a"),
        ],
        {1: (), (1, "a"): [], None: {}, b"k": {3}, "list": ["tensor", "numpy", "0:"]},
        [Step(Span(1, 2)), Phase.DECODE, frozenset([4]), np.float32(1.5), np.bool_(True)],
    ],
)
def test_plain_values_come_back_the_same_in_type_and_value(through, value):
    assert repr(through(pack(value))) == repr(value)


def test_tensors_come_back_as_what_they_were_and_are_sent_once(through):
    keys, mask = torch.randn(4, 8).bfloat16(), np.eye(3, dtype=bool)
    packed = pack(collections.OrderedDict(layers=[(keys, keys)], mask=mask))
    assert len(packed[0]) == 2
    got = through(packed)
    assert torch.equal(got["layers"][0][0], keys)
    assert got["layers"][0][0] is got["layers"][0][1]
    np.testing.assert_array_equal(got["mask"], mask, strict=True)


def test_other_leaves_need_the_hooks(through):
    value = {"when": [datetime.date(2026, 1, 2)]}
    with pytest.raises(InvalidArgument, match=r"date at \['when'\]\[0\]"):
        pack(value)
    packed = pack(value, default=datetime.date.toordinal)
    assert through(packed, hook=datetime.date.fromordinal) == value
    with pytest.raises(InvalidArgument, match="hook"):
        through(packed)


def test_a_value_that_holds_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(InvalidArgument, match="holds itself"):
        pack(value)


def test_a_local_class_is_given_in_types(through):
    @dataclasses.dataclass
    class Local:
        x: int

    with pytest.raises(InvalidArgument, match="types"):
        through(pack(Local(1)))
    assert through(pack(Local(1)), types=[Local]) == Local(1)


@pytest.mark.parametrize(
    ("tree", "error"),
    [
        (["record", "wave", "Wave_read", {}], InvalidArgument),
        (["record", "os", "system", {}], InvalidArgument),
        (["record", "subprocess", "Popen", {"args": "true"}], InvalidArgument),
        (["enum", "subprocess", "Popen", "true"], InvalidArgument),
        (["record", __name__, "Span", {"begin": 1}], InvalidArgument),
        (["tensor", "numpy", "absent"], InvalidArgument),
        (["deflated", "AAAA"], Corrupt),
        (["dtype", "load"], InvalidArgument),
        (["dict", [[["list", []], 1]]], Corrupt),
        (["dict", [1]], Corrupt),
        ({}, Corrupt),
    ],
)
def test_meta_imports_and_calls_nothing(through, tree, error):
    with pytest.raises(error):
        through(({}, json.dumps(["tensorferry.pack/1", tree]).encode()))
    assert "wave" not in sys.modules


@pytest.mark.parametrize("meta", [b"", b"\xff", b"3", b"[1,2]", b"[" * 100_000])
def test_other_meta_is_refused(through, meta):
    with pytest.raises(InvalidArgument, match="not made by"):
        through(({}, meta))


def test_a_trajectory_costs_about_its_bytes(sender, receiver):
    rng = np.random.default_rng(0)
    steps = [
        {"obs": rng.random(8, np.float32), "action": np.int64(i), "reward": torch.tensor(i / 7)}
        for i in range(25_000)
    ]
    tensors, meta = pack(steps)
    message = receiver.get(sender.put(tensors, meta=meta))
    assert message.nbytes + len(meta) < 1.3 * 25_000 * (32 + 8 + 4)
    for got, step in zip(unpack(message), steps, strict=True):
        assert got["obs"].tobytes() == step["obs"].tobytes()
        assert (type(got["action"]), got["action"]) == (np.int64, step["action"])
        assert (got["reward"].shape, got["reward"].item()) == ((), step["reward"].item())


def test_small_leaves_among_many_come_back_as_they_would_alone(through):
    row, weight = np.arange(6.0), torch.ones(2, 3, requires_grad=True)
    leaves = [
        b"",
        b"ab",
        bytearray(b"c"),
        np.array(True),
        np.zeros((0, 2)),
        row[::2],
        row.astype(">f4"),
        np.float16(1.5),
    ]
    leaves += [
        weight,
        weight.T,
        torch.ones(2).bfloat16(),
        torch.tensor([1j]).conj(),
        torch.zeros(0),
        row,
        row,
    ]
    alone = through(pack(leaves))
    among = through(pack([np.int16(i) for i in range(2000)] + leaves))[2000:]
    assert repr(among) == repr(alone)
    assert among[-1] is among[-2]


def test_a_packed_model_is_its_own_memory():
    weights = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(200))).state_dict()
    assert [one.data_ptr() for one in pack(weights)[0].values()] == [
        one.data_ptr() for one in weights.values()
    ]


def test_stacked_torch_leaves_come_back_apart(through):
    with torch.autocast("cpu", torch.bfloat16):
        packed = pack([torch.ones(2, dtype=torch.float16) for _ in range(2000)])
    first, second = through(packed)[:2]
    first.mul_(torch.ones(2, requires_grad=True))
    assert not second.requires_grad
    assert second.untyped_storage().nbytes() == 4


def test_torchs_sizes_and_dtypes(through):
    value = {"shape": torch.Size([2, 3]), "dtype": torch.bfloat16}
    assert repr(through(pack(value))) == repr(value)


def test_a_refusal_names_the_place_and_the_type():
    with pytest.raises(InvalidArgument, match=r"torch.device at \[1\]\['on'\]"):
        pack([{}, {"on": torch.device("cpu")}])
    with pytest.raises(InvalidArgument, match=r"numpy.ndarray of object at \[0\]"):
        pack([np.array([None])])
    with pytest.raises(InvalidArgument, match=r"at \[65536\]. A message holds 65536 tensors"):
        pack([memoryview(b"x") for _ in range(70_000)])


def test_a_selection_unpacks_or_says_why_not(sender, receiver):
    tensors, meta = pack({"a": np.arange(4), "b": np.arange(6)})
    ticket = sender.put(tensors, meta=meta, readers=None)
    rows = unpack(receiver.get(ticket, dict.fromkeys(tensors, slice(1, 3))))
    assert [value.tolist() for value in rows.values()] == [[1, 2], [1, 2]]
    with pytest.raises(InvalidArgument, match=r"without its tensor .*\['b'\].*`select`"):
        unpack(receiver.get(ticket, list(tensors)[:1]))
