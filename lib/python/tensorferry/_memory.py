"""Pinning and copying memory of the caller's."""

from __future__ import annotations

import operator

from tensorferry import _core, _events
from tensorferry._outcomes import Copy


class Pin:
    """Host memory that is locked, faulted in and registered with CUDA, as far as is granted."""

    def __init__(self, buffer: object, device: int | None = None) -> None:
        _events.start()
        self._core = _core.Pin(buffer, None if device is None else operator.index(device))

    @property
    def locked(self) -> bool:
        """Whether all of it is locked."""
        return self._core.locked()

    @property
    def registered(self) -> bool:
        """Whether all of it is registered with CUDA."""
        return self._core.registered()

    @property
    def reason(self) -> str:
        """Why either is false. Empty if both are true."""
        return self._core.reason()

    def close(self) -> None:
        """Unpins, once the library's own copies from and to it have ended."""
        self._core.close()

    def __enter__(self) -> Pin:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def pin(buffer: object, device: int | None = None) -> Pin:
    """Pins an array, a tensor or an mmap, and holds it, until the result is closed or dropped.

    A refusal is no error: see `reason`. `device` starts registration, as `cuda.device` does.
    """
    return Pin(buffer, device)


def copy_tensor(
    source: object, out: object, stream: object = None, timeout: float | None = None
) -> Copy:
    """Copies within this process: on the host, to a GPU or from one. Either may be `Pages`."""
    _events.start()
    return Copy(_core.copy_tensor(source, out, stream, timeout))
