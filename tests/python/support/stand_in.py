"""The stand-in CUDA driver, and arrays in its device memory."""

import ctypes
import os
from pathlib import Path

import numpy as np

STAND_IN = Path(os.environ.get("BUILD_DIR", ""), "stand-in/libcuda.so.1")
POINTER = ctypes.c_void_p


class Driver:
    def __init__(self):
        self._library = ctypes.CDLL(str(STAND_IN))
        context = POINTER()
        self.call("cuInit", 2000, 0)
        self.call("cuDevicePrimaryCtxRetain", 7000, ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent", 4000, context)

    def call(self, name, version, *arguments):
        entry = POINTER()
        self._library.cuGetProcAddress(
            name.encode(), ctypes.byref(entry), version, ctypes.c_uint64()
        )
        assert ctypes.CFUNCTYPE(ctypes.c_int)(entry.value)(*arguments) == 0


class DeviceArray:
    """A NumPy array's DLPack capsule, with its data and device changed."""

    ALLOCATE = ("cuMemAlloc", 3020)

    def __init__(self, driver, values):
        self.driver, self.like, self.pointer, self.streams = driver, values, POINTER(), []
        self.size = ctypes.c_size_t(values.nbytes)
        driver.call(*self.ALLOCATE, ctypes.byref(self.pointer), self.size, 1)
        driver.call(
            "cuMemcpyHtoDAsync", 3020, self.pointer, POINTER(values.ctypes.data), self.size, None
        )

    def read(self, stream=None):
        out = np.empty_like(self.like)
        arguments = POINTER(out.ctypes.data), self.pointer, self.size, POINTER(stream)
        self.driver.call("cuMemcpyDtoHAsync", 3020, *arguments)
        return out

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.streams.append(stream)
        capsule = self.like.__dlpack__()
        get = ctypes.PYFUNCTYPE(POINTER, ctypes.py_object, ctypes.c_char_p)
        address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        POINTER.from_address(address).value = self.pointer.value
        ctypes.c_int32.from_address(address + 8).value = self.__dlpack_device__()[0]
        return capsule
