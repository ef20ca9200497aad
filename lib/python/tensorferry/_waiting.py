"""Waits for a message in asyncio."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tensorferry import _core


class _Tasks:
    """The tasks of one event loop that wait on an endpoint. Each is woken only for its own call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._woken = _core.WakeQueue()
        self._loop = loop
        self._events: dict[int, asyncio.Event] = {}

    @contextlib.contextmanager
    def watch(self, call: _core.PolledWait) -> Iterator[asyncio.Event]:
        """An event that is set when `call` is worth polling again."""
        if not self._events:
            self._loop.add_reader(self._woken.fileno(), self._wake)
        changed = self._events[id(call)] = asyncio.Event()
        try:
            call.wake_through(self._woken, id(call))
            yield changed
        finally:
            del self._events[id(call)]
            if not self._events and not self._loop.is_closed():
                self._loop.remove_reader(self._woken.fileno())

    def _wake(self) -> None:
        for token in self._woken.take_all():
            if changed := self._events.get(token):
                changed.set()


async def _land(call: _core.PolledWait, message: _core.Message) -> _core.Message:
    """Copies a get's tensors to their targets on a thread. A cancel waits until that has ended."""
    thread = ThreadPoolExecutor(1, "tensorferry-land")  # The loop's own may be busy for long.
    try:
        landing = asyncio.get_running_loop().run_in_executor(thread, call.land, message)
        try:
            return await asyncio.shield(landing)
        except asyncio.CancelledError:
            while not landing.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([landing])
            landing.exception()  # Or asyncio would log that nobody has seen it.
            raise
    except BaseException:
        call.put_back()
        raise
    finally:
        thread.shutdown(wait=False)


class AsyncWaiter:
    """Drives one endpoint's receives and gets, on any number of event loops."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.AbstractEventLoop, _Tasks] = {}

    async def wait(self, call: _core.PolledWait, lands: bool = False) -> _core.Message:
        """Takes the message only as it returns, so that a cancel loses nothing."""
        with contextlib.closing(call):
            message = await self._poll(call)
            return await _land(call, message) if lands else message

    async def _poll(self, call: _core.PolledWait) -> _core.Message:
        if (message := call.poll()) is not None:
            return message
        loop = asyncio.get_running_loop()
        with self._tasks_of(loop).watch(call) as changed:
            while True:
                changed.clear()
                if (message := call.poll()) is not None:
                    return message
                timer = loop.call_later(call.seconds_to_next_poll(), changed.set)
                try:
                    await changed.wait()
                finally:
                    timer.cancel()

    def _tasks_of(self, loop: asyncio.AbstractEventLoop) -> _Tasks:
        if loop not in self._tasks:
            for other in list(self._tasks):
                if other.is_closed():
                    self._tasks.pop(other, None)
            self._tasks[loop] = _Tasks(loop)
        return self._tasks[loop]
