"""Device tensors through DLPack: on the stand-in driver, and with torch where there is a GPU."""

import ctypes
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT, run_script
from stand_in import POINTER, STAND_IN, DeviceArray, Driver

VALUES = np.arange(MIB, dtype=np.int32).reshape(1024, 1024)


@pytest.fixture
def driver():
    if not STAND_IN.exists():
        pytest.skip("this build has no CUDA")
    return Driver()


def test_device_tensors_go_in_and_come_out(driver, carry):
    source = DeviceArray(driver, VALUES)
    tensor = carry(tensorferry.Pages(source, range(1023, 1000, -2)))
    np.testing.assert_array_equal(tensor, VALUES[1023:1000:-2])
    assert source.streams == [1]

    target = DeviceArray(driver, np.zeros_like(VALUES))
    carry(source).copy_to(target)
    np.testing.assert_array_equal(target.read(), VALUES)
    host = np.zeros_like(VALUES)
    with tensorferry.pin(host) as pin:
        assert pin.registered, pin.reason
        tensorferry.copy_tensor(target, host).wait(PATIENT)
    np.testing.assert_array_equal(host, VALUES)


def test_copies_follow_the_stream_given(driver, sender, receiver, carry):
    class Stream:
        cuda_stream = None

    handle = POINTER()
    driver.call("cuStreamCreateWithPriority", 5050, ctypes.byref(handle), 1, 0)
    stream = Stream()
    stream.cuda_stream = handle.value
    source, target = DeviceArray(driver, VALUES), DeviceArray(driver, np.zeros_like(VALUES))
    tensor = carry(source)
    opened, ended = threading.Event(), threading.Event()
    gate = ctypes.CFUNCTYPE(None, POINTER)(lambda _: opened.wait(PATIENT))
    driver.call("cuLaunchHostFunc", 10000, handle, gate, None)

    copy = tensor.copy_to(target, stream)
    copy.add_done_callback(lambda _: ended.set())
    delivery = sender.send("receiver", {"x": target}, stream=handle.value, blocking=False)
    assert receiver.try_recv(timeout=0.2) is None
    assert (copy.done(), delivery.staged, target.streams) == (False, False, [handle.value] * 2)
    opened.set()
    np.testing.assert_array_equal(receiver.recv(timeout=PATIENT)["x"], VALUES)
    assert ended.wait(PATIENT)
    with pytest.raises(tensorferry.InvalidArgument, match="stream"):
        carry(source, stream="default")


@pytest.fixture
def real_gpu():
    if not os.path.exists("/dev/nvidiactl"):
        pytest.skip("there is no GPU")
    # The device file is also there with no driver, no GPU, or one that torch was not built for.
    # This process may have loaded the stand-in driver, so another one tries.
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    done = subprocess.run(probe, capture_output=True, text=True, timeout=300, check=False)
    if done.returncode != 0:
        reason = re.findall(r"^[\w.]*Error: .*", done.stderr, re.M) or [f"status {done.returncode}"]
        pytest.skip(f"torch cannot use a GPU: {reason[-1]}")


def test_torch_on_a_real_gpu_uses_the_current_stream(real_gpu, tmp_path):
    run_script(
        tmp_path,
        """
        import torch, tensorferry
        with tensorferry.Endpoint() as ep, torch.cuda.stream(torch.cuda.Stream()):
            source = torch.zeros(1024, 1024, dtype=torch.bfloat16, device="cuda")
            for value in range(1, 4):
                torch.cuda._sleep(10**8)
                ep.send(ep.name, {"x": source.fill_(value).T})
                assert (ep.recv()["x"].torch("cuda") == value).all()
        """,
    )
