"""Every way in gives a tensor's logical value, or refuses it."""

import shutil

import numpy as np
import pytest
import torch

import lazy_tensors
import tensorferry
from helpers import PATIENT, run_script
from lazy_tensors import CARRIED, REFUSED, WITHOUT_MEMORY, Subclass
from services import fails, stage
from tensorferry import InvalidArgument, Pages, Strings


@pytest.fixture
def ways_in(sender, receiver, carry):
    def packed(value):
        tensors, meta = tensorferry.pack([value])
        sender.send("receiver", tensors, meta=meta)
        return tensorferry.unpack(receiver.recv(timeout=PATIENT))[0]

    carry(torch.ones(1))  # No tensor is checked only because it is the first.
    return {
        "send": lambda value: carry(value).numpy(),
        "send without blocking": lambda value: carry(value, blocking=False).numpy(),
        "put": lambda value: receiver.get(sender.put({"x": value}))["x"].numpy(),
        "pack": packed,
    }


def piped(value):
    reader, writer = tensorferry.Pipe(duplex=False)
    with reader, writer:
        writer.send(value)
        return reader.recv()


@pytest.mark.parametrize("case", CARRIED)
def test_the_logical_value_arrives(ways_in, case):
    make, expected = CARRIED[case]
    for name, way in (ways_in | {"Pipe": piped}).items():
        assert way(make()).tolist() == expected, name


@pytest.mark.parametrize("case", REFUSED)
def test_what_has_no_value_to_carry_is_refused(ways_in, case):
    for way in [*ways_in.values(), *([piped] if case in WITHOUT_MEMORY else [])]:
        with pytest.raises(InvalidArgument):
            way(REFUSED[case]())


@pytest.mark.parametrize("case", WITHOUT_MEMORY)
def test_it_is_no_target_and_has_no_pages_and_no_pin(carry, case):
    culprit = WITHOUT_MEMORY[case]()
    source = carry(torch.ones(culprit.shape, dtype=culprit.dtype))
    for call in (source.copy_to, tensorferry.pin, lambda value: carry(Pages(value, [0]))):
        with pytest.raises(InvalidArgument):
            call(culprit)


def test_handlers_and_the_client_do_the_same(site):
    shutil.copy(lazy_tensors.__file__, site.directory)
    client = site.serve(stage("a", "lazy_tensors:emit"))
    for case, (make, expected) in CARRIED.items():
        assert client.infer("p", {"x": make()})["x"].numpy().tolist() == expected, case
        emitted = client.infer("p", {}, parameters={"case": case})
        assert emitted["culprit"].numpy().tolist() == expected, case
    for case, make in REFUSED.items():
        with pytest.raises(InvalidArgument, match="'culprit'"):
            client.infer("p", {"culprit": make()})
        with fails("INTERNAL", "'culprit'"):
            client.infer("p", {}, parameters={"case": case})


def test_the_first_tensor_of_a_process_is_checked_too_and_a_dtensor_is_refused(tmp_path):
    run_script(
        tmp_path,
        """
        import pytest, tensorferry, torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        sharded = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
        whole = torch.ones(4096)
        freed = whole[1024:2048]
        whole.untyped_storage().resize_(0)
        with tensorferry.Endpoint() as endpoint:
            for value, why in [(freed, "storage of 0 bytes"), (sharded, "DTensor")]:
                with pytest.raises(tensorferry.InvalidArgument, match=why):
                    endpoint.put({"x": value})
        """,
    )


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_a_tensor_inside_a_transform_is_refused(carry, transform):
    with pytest.raises(InvalidArgument, match="'x'"):
        transform(lambda x: carry(x[1:]))(torch.ones(3, 4))


def test_a_function_mode_is_not_run_and_stays_on(carry):
    calls = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    value = torch.arange(3)
    carry(value)
    with Counting():
        assert carry(value).numpy().tolist() == [0, 1, 2]
        torch.neg(value)
    assert calls == [torch.neg]


@pytest.mark.parametrize(
    "write",
    [
        lambda message, weight: message["x"].copy_to(weight),
        lambda message, weight: message.copy_to({"x": weight.detach()}),
        lambda message, weight: message["x"][:1].copy_to(weight[1:]),
        lambda message, weight: message["x"].copy_to(weight.as_subclass(Subclass)),
        lambda message, weight: message["x"].copy_to(Pages(weight, [1, 0])),
        lambda message, weight: torch.inference_mode()(message["x"].copy_to)(weight),
        lambda message, weight: tensorferry.copy_tensor(message["x"], weight),
    ],
)
def test_autograd_learns_that_a_target_has_changed(sender, receiver, write):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * weight).sum()
    sender.send("receiver", {"x": torch.full([2], 5.0), "read": weight})
    loss.backward(retain_graph=True)
    write(receiver.recv(timeout=PATIENT), weight)
    assert weight[1] == 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_target_may_be_an_inference_tensor_or_a_lazy_clone(carry):
    original = torch.zeros(2)
    for target in (torch.inference_mode()(torch.zeros)(2), torch._lazy_clone(original)):
        carry(torch.ones(2)).copy_to(target)
        assert (target.tolist(), original.tolist()) == ([1, 1], [0, 0])
    with pytest.raises(InvalidArgument, match="cannot be a target"):
        carry(torch.ones(2)).copy_to(torch._neg_view(original))


@pytest.mark.parametrize("values", [["a", "bb", "ccc"], [["a"], ["é"]], []])
def test_a_tensor_of_strings_has_the_shape_of_its_strings(carry, values):
    tensor = carry(carry(Strings(values)))
    assert (len(tensor), tensor.shape) == (len(values), np.shape(values))
    assert f"strings{list(tensor.shape)}" in repr(tensor)


def test_the_bytes_of_strings_are_never_taken_for_rows(sender, receiver, carry):
    strings = Strings(["a", "bb", "ccc"])
    assert carry(Strings("one")).shape == ()
    for cut in (
        lambda: carry(strings)[:2],
        lambda: carry(Pages(strings, [0])),
        lambda: carry(Pages(carry(strings), [0])),
        lambda: receiver.get(sender.put({"x": strings}), select={"x": slice(0, 2)}),
    ):
        with pytest.raises(InvalidArgument, match="strings have no"):
            cut()
