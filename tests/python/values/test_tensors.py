"""What goes in, and the views that come out."""

import array
import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry
from helpers import MIB, PATIENT, eventually, slots_return
from tensorferry import InvalidArgument, Pages

GRID = np.arange(96 * 80, dtype=np.int32).reshape(96, 80)


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OnlyLegacyDlpack(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize(
    "dtype",
    [*"?bhilqBHILQefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
)
def test_numpy_dtypes(carry, dtype):
    sent = (GRID % 7).astype(dtype).T
    tensor = carry(sent)
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == (sent.dtype.name, sent.shape, sent.nbytes)
    np.testing.assert_array_equal(tensor.numpy(), sent, strict=True)


@pytest.mark.parametrize(
    "name",
    ["bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"],
)
def test_torch_dtypes(carry, name):
    sent = torch.from_numpy(GRID % 7).to(getattr(torch, name))[::2]
    for value in (sent, torch.nn.Parameter(sent, requires_grad=False)):
        tensor = carry(value)
        assert tensor.dtype == name
        for got in (tensor.torch(), tensor.torch("cpu"), tensor.torch(copy=True)):
            assert got.dtype == sent.dtype
            assert torch.equal(got.view(torch.uint8), sent.view(torch.uint8))


def test_packed_fp4_has_a_torch_view_and_raw_bytes(carry):
    raw = torch.arange(64, dtype=torch.uint8)
    tensor = carry(raw.view(torch.float4_e2m1fn_x2))
    assert tensor.torch().dtype == torch.float4_e2m1fn_x2
    assert tensor.raw().tolist() == raw.tolist()
    with pytest.raises(InvalidArgument, match="NumPy has no float4_e2m1fn_x2"):
        tensor.numpy()


def field_of_records():
    records = np.zeros(5, [("flag", "u1"), ("value", "<i4")])
    records["value"] = range(5)
    return records["value"]


COMPLEX = torch.tensor([1 + 2j, 3 - 4j])
CASES = {
    "reversed": (GRID[::-1, ::-3], GRID[::-1, ::-3]),
    "broadcast": (np.broadcast_to(GRID[0], (3, 80)), np.tile(GRID[0], (3, 1))),
    "big-endian": (GRID.astype(">i4"), GRID),
    "field": (field_of_records(), np.arange(5, dtype=np.int32)),
    "0-d": (np.array(2.5), np.array(2.5)),
    "scalar": (np.float32(2.5), np.array(2.5, np.float32)),
    "empty": (np.zeros((4, 0)), np.zeros((4, 0))),
    "subclass": (GRID.view(np.recarray), GRID),
    "bytes": (b"ab\0", np.array([97, 98, 0], np.uint8)),
    "no bytes": (b"", np.zeros(0, np.uint8)),
    "array": (array.array("h", [1, -2]), np.array([1, -2], np.int16)),
    "memoryview": (memoryview(b"abcdef")[::2], np.array([97, 99, 101], np.uint8)),
    "dlpack": (OnlyDlpack(GRID.T), GRID.T),
    "legacy dlpack": (OnlyLegacyDlpack(GRID[3:]), GRID[3:]),
    "requires_grad": (torch.ones(3, requires_grad=True) * 2, np.full(3, 2, np.float32)),
    "torch offset": (torch.from_numpy(GRID)[5:, 7:].T, GRID[5:, 7:].T),
    "torch 0-d": (torch.tensor(3), np.array(3)),
    "torch empty": (torch.zeros(0, 3), np.zeros((0, 3), np.float32)),
    "conjugated": (COMPLEX.conj(), np.array([1 - 2j, 3 + 4j], np.complex64)),
    "negated": (COMPLEX.conj().imag, np.array([-2, 4], np.float32)),
    "pages": (Pages(GRID, torch.tensor([5, 1, 2]), axis=1), GRID[:, [5, 1, 2]]),
}


@pytest.mark.parametrize("case", CASES)
def test_sources(carry, case):
    source, expected = CASES[case]
    carry(torch.ones(1))  # From the second on, torch's tensors take a shorter way.
    tensor = carry(source)
    for got in (tensor.numpy(), tensor.torch().numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        np.testing.assert_array_equal(got, expected, strict=True)


UNFIT = {
    "objects": lambda: np.array([{}, 1]),
    "strings": lambda: np.array(["a"]),
    "dates": lambda: np.zeros(1, "M8[s]"),
    "records": lambda: np.zeros(1, "i4,f4"),
    "long double": lambda: np.zeros(1, np.longdouble),
    "padded": lambda: np.zeros(2, ml_dtypes.int4),
    "masked": lambda: np.ma.array([1, 2], mask=[0, 1]),
    "sparse": lambda: torch.eye(2).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
    "meta": lambda: torch.ones(2, device="meta"),
    "list": lambda: [1, 2],
    "str": lambda: "text",
    "None": lambda: None,
    "rank": lambda: torch.ones([1] * 33),
    "page": lambda: Pages(GRID, [96]),
}


@pytest.mark.parametrize("case", UNFIT)
def test_what_cannot_be_carried_is_named(sender, receiver, case):
    with pytest.raises(InvalidArgument, match="'culprit'"):
        sender.send("receiver", {"fine": torch.ones(1), "culprit": UNFIT[case]()})
    sender.flush()
    assert receiver.try_recv() is None


def test_views_share_memory_and_outlive_everything(sender, receiver):
    sender.send("receiver", {"x": np.arange(MIB)})
    with receiver.recv(timeout=PATIENT) as message:
        tensor = message["x"]
        views = [tensor.numpy(), tensor.torch(), torch.from_dlpack(tensor), np.from_dlpack(tensor)]
        copies = [
            tensor.numpy(copy=True),
            tensor.torch(copy=True),
            np.from_dlpack(tensor, copy=True),
        ]
    views[0][5] = -1
    assert [int(view[5]) for view in views + copies] == [-1] * 4 + [5] * 3
    del tensor
    receiver.close()
    while views:
        assert sender.stats()["held_bytes"] == 8 * MIB
        assert int(views.pop()[-1]) == MIB - 1
    slots_return(sender)


def test_memory_that_others_read_cannot_be_written(sender, receiver):
    with tensorferry.Endpoint("other") as other:
        sender.send(["receiver", "other"], {"x": GRID})
        tensor, theirs = receiver.recv(timeout=PATIENT)["x"], other.recv(timeout=PATIENT)["x"]
    assert not tensor.writable
    with pytest.raises(ValueError, match="WRITEABLE"):
        tensor.numpy().flags.writeable = True
    assert not np.from_dlpack(tensor, copy=False).flags.writeable
    for copy in (tensor.torch(), tensor.torch("cpu"), torch.from_dlpack(tensor)):
        copy.zero_()
    assert tensor.torch(copy=False).data_ptr() == tensor.numpy().ctypes.data
    with pytest.raises(InvalidArgument, match="read-only"):
        theirs.copy_to(tensor)
    np.testing.assert_array_equal(theirs.numpy(), GRID)


def test_slices_and_sending_on(carry):
    tensor = carry(GRID)
    assert len(tensor) == 96
    np.testing.assert_array_equal(carry(tensor[8:-2][:500]).numpy(), GRID[8:-2])
    assert tensor[9:3].shape == (0, 80)
    with pytest.raises(InvalidArgument, match="step"):
        tensor[::2]
    with pytest.raises(TypeError, match="numpy"):
        tensor[0]


def test_copy_to(carry):
    tensor = carry(GRID[:3])
    out = torch.zeros(80, 3, dtype=torch.int32).T
    assert tensor.copy_to(out).done()
    np.testing.assert_array_equal(out, GRID[:3])
    cache = np.zeros_like(GRID)
    tensor.copy_to(Pages(cache, [9, 0, 4]))
    np.testing.assert_array_equal(cache[[9, 0, 4]], GRID[:3])
    assert cache.sum() == GRID[:3].sum()

    frozen = np.zeros_like(GRID[:3])
    frozen.flags.writeable = False
    for wrong in (np.zeros((3, 80)), cache, frozen, OnlyDlpack(frozen), np.zeros((3, 80), ">i4")):
        with pytest.raises(InvalidArgument, match="'x'"):
            tensor.copy_to(wrong)
    with pytest.raises(InvalidArgument, match="read-only"):
        carry(b"ab").copy_to(b"cd")


@pytest.mark.parametrize("dtype", ["float16", np.float16, torch.float16, (2, 16, 1)])
def test_a_buffer_is_sent_once_with_no_copy(sender, carry, dtype):
    buffer = sender.empty((512, 1024), dtype)
    buffer.torch().fill_(2)
    tensor = carry(buffer)
    assert sender.stats()["arena_live_slots"] == 1
    assert (tensor.numpy() == 2).all()
    with pytest.raises(InvalidArgument, match="sent already"):
        carry(buffer)


@pytest.mark.parametrize("dtype", ["float33", object, None, (300, 8, 1), ">i4", "U3"])
def test_empty_refuses_what_is_no_dtype(sender, dtype):
    with pytest.raises(InvalidArgument, match="not a dtype"):
        sender.empty(4, dtype)


def test_a_non_blocking_send_holds_its_sources_until_staged():
    with tensorferry.Endpoint() as sender:
        source = np.arange(MIB)
        alive = weakref.ref(source)
        growing = bytearray(b"abc")
        delivery = sender.send("late", {"x": source, "y": growing}, blocking=False)
        del source
        gc.collect()
        assert alive() is not None
        assert not delivery.staged
        with pytest.raises(BufferError):
            growing.append(0)
        with tensorferry.Endpoint("late") as late:
            np.testing.assert_array_equal(late.recv(timeout=PATIENT)["x"], np.arange(MIB))
            delivery.wait_staged()
            assert delivery.staged
            eventually(lambda: alive() is None)


@pytest.mark.parametrize("make", [torch.clone, torch.nn.Parameter])
def test_a_torch_tensor_may_be_given_other_memory_meanwhile(sender, carry, make):
    carry(torch.ones(1))
    source = make(torch.ones(16 * MIB))
    sender.send("late", {"x": source}, blocking=False)
    source.data = torch.empty(0)
    with tensorferry.Endpoint("late") as late:
        assert late.recv(timeout=PATIENT)["x"].numpy().all()


def test_a_mask_is_not_taken_for_pages():
    for mask in (np.array([False, True]), [np.True_], torch.ones(2, dtype=torch.bool)):
        with pytest.raises(InvalidArgument, match="mask"):
            Pages(GRID, mask)


def test_a_blocking_send_keeps_nothing(carry):
    for source in (np.arange(5), torch.arange(5)):
        carry(source)
    alive = weakref.ref(source)
    del source
    assert alive() is None


def test_pin(tmp_path, sender):
    path = tmp_path / "checkpoint"
    path.write_bytes(bytes(16 * mmap.PAGESIZE))
    with path.open() as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        with tensorferry.pin(mapping) as pin:
            assert pin.locked
            assert pin.registered or "CUDA" in pin.reason
            assert sender.stats()["mlocked_bytes"] == len(mapping)
            with pytest.raises(BufferError):
                mapping.close()
        assert not pin.locked
        assert sender.stats()["mlocked_bytes"] == 0
