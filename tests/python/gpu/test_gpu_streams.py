"""A stream of one GPU never orders a copy on another. These run on the stand-in driver."""

import contextlib
import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensorferry
from helpers import PATIENT
from stand_in import POINTER, STAND_IN, DeviceArray, Driver
from tensorferry import InvalidArgument

VALUES = np.arange(1024, dtype=np.int32)


class Gpu(Driver):
    """Makes each call in the context of one device."""

    def __init__(self, ordinal):
        self.ordinal, self._context = ordinal, None
        super().__init__()
        context = POINTER()
        self.call("cuCtxPopCurrent", 4000, ctypes.byref(context))
        self.call("cuDevicePrimaryCtxRetain", 7000, ctypes.byref(context), ordinal)
        self._context = context

    def call(self, *arguments):
        if self._context is None:
            return super().call(*arguments)
        super().call("cuCtxPushCurrent", 4000, self._context)
        super().call(*arguments)
        return super().call("cuCtxPopCurrent", 4000, ctypes.byref(POINTER()))

    def new_stream(self):
        handle = POINTER()
        self.call("cuStreamCreateWithPriority", 5050, ctypes.byref(handle), 1, 0)
        return handle.value

    def torch_stream(self, handle):
        return SimpleNamespace(cuda_stream=handle, device=torch.device("cuda", self.ordinal))


class ArrayOn(DeviceArray):
    def __dlpack_device__(self):
        return 2, self.driver.ordinal

    def __dlpack__(self, stream):
        capsule = super().__dlpack__(stream)
        get = ctypes.PYFUNCTYPE(POINTER, ctypes.py_object, ctypes.c_char_p)
        address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(address + 12).value = self.driver.ordinal
        return capsule


@pytest.fixture
def gpus():
    if not STAND_IN.exists():
        pytest.skip("this build has no CUDA")
    return Gpu(0), Gpu(1)


STREAMS = {
    "handle": lambda gpu: gpu.new_stream(),
    "torch": lambda gpu: gpu.torch_stream(gpu.new_stream()),
    "torch's default": lambda gpu: gpu.torch_stream(0),
    "CuPy": lambda gpu: SimpleNamespace(ptr=gpu.new_stream(), device_id=gpu.ordinal),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_of_another_gpu_is_refused(gpus, sender, receiver, carry, kind):
    stream = STREAMS[kind](gpus[1])
    first, second = (ArrayOn(gpu, VALUES) for gpu in gpus)
    np.testing.assert_array_equal(carry(second, stream=stream), VALUES)
    for call in (
        lambda: sender.send("receiver", {"fine": second, "x": first}, stream=stream),
        lambda: sender.put({"x": first}, stream=stream),
        lambda: carry(-VALUES).copy_to(first, stream),
    ):
        with pytest.raises(InvalidArgument, match=r"'x'.* device 0, and its stream is on device 1"):
            call()
    np.testing.assert_array_equal(first.read(), VALUES)
    assert receiver.try_recv() is None


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_torch_refuses_to_fill_one_gpu_on_a_stream_of_another(gpus, carry, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(InvalidArgument, match="device 0, and its stream is on device 1"):
        carry(VALUES).torch(device, stream=gpus[1].torch_stream(0))


def test_without_a_stream_each_gpu_follows_its_own(gpus, sender, receiver, monkeypatch):
    streams = [gpu.torch_stream(gpu.new_stream()) for gpu in gpus]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    arrays = {str(gpu.ordinal): ArrayOn(gpu, np.zeros_like(VALUES)) for gpu in gpus}
    opened = threading.Event()
    gate = ctypes.CFUNCTYPE(None, POINTER)(lambda _: opened.wait(PATIENT))
    for gpu, stream, array in zip(gpus, streams, arrays.values(), strict=True):
        gpu.call("cuLaunchHostFunc", 10000, POINTER(stream.cuda_stream), gate, None)
        tensorferry.copy_tensor(VALUES, array, stream)
    sender.send("receiver", arrays, blocking=False)
    opened.set()
    message = receiver.recv(timeout=PATIENT)
    np.testing.assert_array_equal([message["0"], message["1"]], [VALUES, VALUES])


def test_a_send_from_two_gpus_on_one_stream_is_right_or_refused(gpus, sender, receiver):
    """The second GPU's default stream has handle 0, as the first's has."""
    arrays = {str(gpu.ordinal): ArrayOn(gpu, np.zeros_like(VALUES)) for gpu in gpus}
    own = gpus[0].torch_stream(gpus[0].new_stream())
    opened = threading.Event()
    gate = ctypes.CFUNCTYPE(None, POINTER)(lambda _: opened.wait(PATIENT))
    gpus[0].call("cuLaunchHostFunc", 10000, POINTER(own.cuda_stream), gate, None)
    copy = tensorferry.copy_tensor(VALUES, arrays["0"], own)
    try:
        with contextlib.suppress(tensorferry.InvalidArgument):
            sender.send("receiver", arrays, stream=gpus[1].torch_stream(0))
            np.testing.assert_array_equal(receiver.recv(timeout=PATIENT)["0"], VALUES)
    finally:
        opened.set()
        copy.wait(PATIENT)


def test_torch_does_not_fill_one_gpu_on_a_stream_of_another(gpus, carry, monkeypatch):
    """Torch cannot use the stand-in driver, so its part is played here."""
    out = ArrayOn(gpus[0], np.zeros_like(VALUES))
    out.to = lambda _: out
    monkeypatch.setattr(torch, "empty", lambda *_, **__: out)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    with pytest.raises(tensorferry.InvalidArgument, match="its stream is on device 1"):
        carry(VALUES).torch("cuda", stream=gpus[1].torch_stream(0))


@contextlib.contextmanager
def held(gpu, handle):
    """Holds up a stream, as a long kernel would."""
    opened = threading.Event()
    gate = ctypes.CFUNCTYPE(None, POINTER)(lambda _: opened.wait(PATIENT))
    gpu.call("cuLaunchHostFunc", 10000, POINTER(handle), gate, None)
    try:
        yield
    finally:
        opened.set()
        gpu.call("cuStreamSynchronize", 2000, POINTER(handle))


def test_a_mark_lets_a_load_pass_later_work(gpus, sender, receiver):
    handle, target = gpus[1].new_stream(), ArrayOn(gpus[1], np.zeros_like(VALUES))
    target.read()
    ticket, mark = sender.put({"x": VALUES}), tensorferry.mark_stream(1, handle)
    with held(gpus[1], handle):
        with pytest.raises(tensorferry.Timeout):
            receiver.get(ticket, into={"x": target}, stream=handle, timeout=0.1)
        with pytest.raises(InvalidArgument, match="its stream is on device 1"):
            receiver.get(ticket, into={"x": ArrayOn(gpus[0], VALUES)}, stream=mark)
        receiver.get(ticket, into={"x": target}, stream=mark)
        np.testing.assert_array_equal(target.read(), VALUES)


class Managed(DeviceArray):
    """DLPack gives managed memory the id 0, whatever GPU uses it."""

    ALLOCATE = ("cuMemAllocManaged", 6000)

    def __dlpack_device__(self):
        return 13, 0


@pytest.mark.parametrize("kind", ["default", "handle", "object"])
def test_managed_memory_follows_the_stream_of_its_own_gpu(gpus, sender, receiver, kind):
    source, handle = Managed(gpus[1], VALUES), 0 if kind == "default" else gpus[1].new_stream()
    source.read()
    stream = {"default": None, "handle": handle, "object": gpus[1].torch_stream(handle)}[kind]
    with held(gpus[1], handle):
        delivery = sender.send("receiver", {"x": source}, stream=stream, blocking=False)
        assert receiver.try_recv(timeout=0.2) is None
    delivery.wait(PATIENT)
    np.testing.assert_array_equal(receiver.recv()["x"], VALUES)


def test_a_generic_stream_of_torch_is_taken(gpus, sender, receiver, monkeypatch):
    handle, source = gpus[1].new_stream(), ArrayOn(gpus[1], VALUES)
    source.read()
    stream = torch.Stream(stream_id=35, device_index=1, device_type=1)
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda stream_id, **_: gpus[1].torch_stream({35: handle}[stream_id])
    )
    sender.send("receiver", {"x": source}, stream=stream)
    assert source.streams == [handle]
