"""Torch's modes belong to a thread. A generator that gives its thread back takes its own along."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple

_DEVICES = ("cpu", "cuda")


class ThreadModes(NamedTuple):
    inference: bool = False
    grad: bool = True
    autocast: tuple[tuple[bool, Any], ...] = ()
    stream: Any = None  # It also stands for the current device.

    @classmethod
    def current(cls) -> ThreadModes:
        torch = sys.modules.get("torch")
        # Another thread may be in the middle of importing it.
        if torch is None or getattr(torch.__spec__, "_initializing", False):
            return cls()
        return cls(
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            tuple((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES),
            torch.cuda.current_stream() if torch.cuda.is_initialized() else None,
        )

    def enter(self) -> contextlib.ExitStack:
        """Puts this thread in these modes. Closing the result puts any thread in its old ones."""
        undo = contextlib.ExitStack()
        before = ThreadModes.current()
        if before == self or not before.autocast:
            return undo
        undo.callback(before._set)
        if before.inference != self.inference:
            undo.enter_context(sys.modules["torch"].inference_mode(self.inference))
        self._set()
        return undo

    def _set(self) -> None:
        torch = sys.modules["torch"]
        torch.set_grad_enabled(self.grad)
        for index, device in enumerate(_DEVICES):
            enabled, dtype = self.autocast[index] if self.autocast else (False, None)
            torch.set_autocast_enabled(device, enabled)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
