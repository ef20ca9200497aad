"""A write through a view never changes what another endpoint reads."""

import numpy as np
import pytest
import torch

import tensorferry
from helpers import MIB, PATIENT, slots_return
from remote import Remote
from services import fails, stage
from tensorferry import InvalidArgument

pytestmark = pytest.mark.filterwarnings("ignore:The given .* is not writable")

SIZES = [100, 20_001, 2 * MIB + 300]
PATHS = {
    "shm": {},
    "file": {"paths": ["file"]},
    "inline": {"paths": ["inline"]},
}
# Each gives a torch tensor that can be written, whatever the flags say.
VIEWS = [
    lambda source: torch.from_numpy(source.numpy()),
    lambda source: torch.from_numpy(source.raw()),
    lambda source: torch.from_numpy(np.asarray(source)),
    lambda source: source.torch(),
    lambda source: source.torch(copy=False),
    lambda source: source.torch("cpu", copy=False),
    lambda source: torch.from_dlpack(source.__dlpack__(max_version=(1, 0), copy=False)),
]


def values(tensor):
    return set(np.unique(tensor.numpy()).tolist())


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("way", ["ticket", "fan-out"])
def test_a_readers_write_reaches_no_other_reader(receiver, path, way):
    with tensorferry.Endpoint("owner", config=PATHS[path]) as owner, Remote("other") as other:
        for size in SIZES:
            for view in VIEWS:
                tensors = {"first": np.ones(3, np.uint8), "x": np.ones(size, np.uint8)}
                if way == "ticket":
                    ticket = owner.put(tensors, readers=2)
                    message = receiver.get(ticket, timeout=PATIENT)
                    theirs = f"endpoint.get({ticket!r}, timeout={PATIENT})"
                else:
                    owner.send(["receiver", "other"], tensors).wait(PATIENT)
                    message = receiver.recv(timeout=PATIENT)
                    theirs = f"endpoint.recv(timeout={PATIENT})"
                written = view(message["x"][1:]).mul_(9)
                assert written.min() == written.max() == 9
                assert other.value(f"bool(({theirs}['x'].numpy() == 1).all())")
        assert message.path == path


def test_a_readers_write_reaches_no_neighbour_or_later_message(sender, receiver):
    size = MIB + 300  # Neighbours share a page.
    first = sender.put({"x": np.full(size, 1, np.uint8)}, readers=None)
    written = torch.from_numpy(receiver.get(first)["x"].numpy()).mul_(9)
    second = sender.put({"x": np.full(size, 2, np.uint8)}, readers=None)
    assert values(receiver.get(second)["x"]) == {2}
    assert values(receiver.get(first)["x"]) == values(sender.get(first)["x"]) == {1}
    del written
    sender.drop(first)
    sender.drop(second)
    slots_return(sender)
    assert values(receiver.get(sender.put({"x": np.full(size, 3, np.uint8)}, readers=2))["x"]) == {
        3
    }


def test_a_reader_with_few_descriptors_left_is_isolated_too(sender):
    with Remote("other") as other:
        other.run("import ctypes, resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
        other.run("files = [open('/dev/null') for _ in range(128)]")
        ticket = sender.put({"x": np.ones(MIB, np.uint8)}, readers=None)
        other.run(f"x = endpoint.get({ticket!r}, timeout={PATIENT})['x'].numpy()")
        assert other.value("bool((x == 1).all())")
        other.run("ctypes.memset(x.ctypes.data, 9, x.size)")
        assert values(sender.get(ticket)["x"]) == {1}


def test_a_tickets_only_reader_cannot_change_the_owners_buffer(sender, receiver):
    buffer = sender.empty(MIB, "uint8")
    buffer.numpy()[:] = 1
    torch.from_numpy(receiver.get(sender.put({"x": buffer}))["x"].numpy()).mul_(9)
    assert values(buffer) == {1}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("way", ["send", "put"])
@pytest.mark.parametrize("made", ["before", "after"])
def test_a_sent_buffer_cannot_change_what_arrives(receiver, path, way, made):
    with tensorferry.Endpoint("owner", config=PATHS[path]) as owner:
        for size in SIZES:
            for view in VIEWS:
                buffer = owner.empty(size, "uint8")
                buffer.numpy()[:] = 1
                early = view(buffer)[1:] if made == "before" else None
                sent = owner.put({"x": buffer}) if way == "put" else None
                if way == "send":
                    owner.send("receiver", {"x": buffer})
                (view(buffer) if early is None else early).fill_(2)
                message = receiver.get(sent) if sent else receiver.recv(timeout=PATIENT)
                assert values(message["x"]) == {1}


def test_a_sent_buffer_is_read_only_and_was_not_copied(sender, receiver):
    buffer = sender.empty(MIB, "float32")
    buffer.torch().normal_()
    expected = buffer.numpy(copy=True)
    with pytest.raises(tensorferry.Timeout):
        sender.send("nobody", {"x": buffer}, timeout=0)
    assert buffer.writable
    sender.send("receiver", {"x": buffer})
    assert sender.stats()["arena_live_slots"] == 1
    assert not buffer.writable
    with pytest.raises(ValueError, match="read-only"):
        buffer.numpy()[0] = 2
    np.testing.assert_array_equal(buffer.numpy(), expected)
    with pytest.raises(InvalidArgument, match="read-only"):
        tensorferry.copy_tensor(np.zeros(MIB, np.float32), buffer)
    np.testing.assert_array_equal(receiver.recv(timeout=PATIENT)["x"].numpy(), expected)


def test_a_handler_that_fills_its_buffer_again(site):
    (site.directory / "refill.py").write_text(
        f"""
def through_a_view(message, request):
    out = request.empty({MIB}, "uint8")
    view = out.numpy()
    view[:] = 1
    yield {{"x": out}}
    view[:] = 2
    yield {{"x": view}}
    out.numpy()[:] = 3
"""
    )
    outputs = site.serve(stage("a", "refill:through_a_view")).stream("p", {})
    assert [set(np.unique(next(outputs)["x"])) for _ in range(2)] == [{1}, {2}]
    with fails("INTERNAL", "read-only"):
        next(outputs)
