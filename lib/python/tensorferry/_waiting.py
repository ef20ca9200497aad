"""Waits for a message in asyncio."""

import asyncio
import contextlib
from collections.abc import Iterator

from tensorferry import _core


class _Changes:
    """Wakes the tasks of one event loop when an endpoint may have something for them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.watch = _core.Watch()
        self._loop = loop
        self._waiters: dict[asyncio.Event, None] = {}  # In the order in which they came.

    @contextlib.contextmanager
    def waiter(self) -> Iterator[asyncio.Event]:
        if not self._waiters:
            self._loop.add_reader(self.watch.fileno(), self._wake)
        changed = asyncio.Event()
        self._waiters[changed] = None
        try:
            yield changed
        finally:
            del self._waiters[changed]
            if not self._waiters and not self._loop.is_closed():
                self._loop.remove_reader(self.watch.fileno())

    def _wake(self) -> None:
        self.watch.clear()
        for changed in self._waiters:
            changed.set()


class AsyncWaiter:
    """Drives one endpoint's receives and gets, on any number of event loops."""

    def __init__(self, endpoint: _core.Endpoint) -> None:
        self._endpoint = endpoint
        self._changes: dict[asyncio.AbstractEventLoop, _Changes] = {}

    async def wait(self, call: _core.PolledWait) -> _core.Message:
        """Takes the message only as it returns, so that a cancel loses nothing."""
        with contextlib.closing(call):
            if (message := call.poll()) is not None:
                return message
            loop = asyncio.get_running_loop()
            changes = self._changes_on(loop)
            with changes.waiter() as changed:
                while True:
                    changed.clear()
                    changes.watch.arm(self._endpoint)
                    if (message := call.poll()) is not None:
                        return message
                    timer = loop.call_later(call.seconds_to_next_poll(), changed.set)
                    try:
                        await changed.wait()
                    finally:
                        timer.cancel()

    def _changes_on(self, loop: asyncio.AbstractEventLoop) -> _Changes:
        if loop not in self._changes:
            for other in list(self._changes):
                if other.is_closed():
                    self._changes.pop(other, None)
            self._changes[loop] = _Changes(loop)
        return self._changes[loop]
