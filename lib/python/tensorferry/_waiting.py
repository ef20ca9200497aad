"""Waits for asyncio."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from tensorferry import _core

_Result = TypeVar("_Result")


class Changes:
    """Wakes the tasks of one event loop when an endpoint may have something for them."""

    def __init__(self, endpoint: _core.Endpoint, loop: asyncio.AbstractEventLoop) -> None:
        self._endpoint = endpoint
        self._loop = loop
        self._watch = _core.Watch()
        self._waiters: dict[asyncio.Event, None] = {}  # In the order in which they came.

    def arm(self) -> None:
        """Has the next change, from now, set every waiter's event."""
        self._watch.arm(self._endpoint)

    @contextlib.contextmanager
    def waiter(self) -> Iterator[asyncio.Event]:
        if not self._waiters:
            self._loop.add_reader(self._watch.fileno(), self._wake)
        changed = asyncio.Event()
        self._waiters[changed] = None
        try:
            yield changed
        finally:
            del self._waiters[changed]
            if not self._waiters and not self._loop.is_closed():
                self._loop.remove_reader(self._watch.fileno())

    def _wake(self) -> None:
        self._watch.clear()
        for changed in self._waiters:
            changed.set()


async def in_thread(call: Callable[[Callable[[], None]], _Result]) -> _Result:
    """Runs `call` on a thread of its own, with a check that raises once this is cancelled.

    The loop's executor has few threads, which calls that wait for long would use up.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_Result] = loop.create_future()

    ended = asyncio.Event()

    def check() -> None:
        if future.cancelled() or loop.is_closed():
            raise asyncio.CancelledError

    def settle(result: list[_Result], error: Exception | None) -> None:
        if future.cancelled():
            return
        if error is None:
            future.set_result(result.pop())
        else:
            future.set_exception(error)

    def run() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            try:
                result = [call(check)]
            except asyncio.CancelledError:
                pass
            except Exception as error:
                loop.call_soon_threadsafe(settle, [], error)
            else:
                loop.call_soon_threadsafe(settle, result, None)
            loop.call_soon_threadsafe(ended.set)

    threading.Thread(target=run, name="tensorferry-get", daemon=True).start()
    try:
        return await future
    except asyncio.CancelledError:
        await ended.wait()  # Until then the call could still take what a retry is meant to.
        raise
