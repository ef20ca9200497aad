"""Work that ends later: a send's delivery, and a copy on a GPU."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from tensorferry import _core, _log
from tensorferry.errors import Error

_Handle = TypeVar("_Handle", _core.Delivery, _core.Copy)
_Self = TypeVar("_Self", bound="_Outcome[Any]")


class _Outcome(Generic[_Handle]):
    __slots__ = ("_handle",)

    def __init__(self, handle: _Handle) -> None:
        self._handle: _Handle = handle

    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return self._handle.done()

    def wait(self, timeout: float | None = None) -> None:
        """Returns once it has succeeded, or raises its failure.

        A Timeout while it is not `done` leaves it under way.
        """
        self._handle.wait(timeout)

    def exception(self) -> Error | None:
        """Its failure. None if it has succeeded, or is not done."""
        try:
            if self.done():
                self.wait(0)
        except Error as error:
            return error
        return None

    def add_done_callback(self: _Self, callback: Callable[[_Self], object]) -> None:
        """Calls `callback` with this object: at once if done, else on the package's thread.

        Its failure then counts as seen, so look at `exception`.
        """
        if self.done():
            self.exception()
            callback(self)
        else:
            self._handle.on_done(lambda _: callback(self))

    def __await__(self) -> Generator[Any, None, None]:
        if not self.done():
            yield from self._ended().__await__()
        self.wait(0)

    async def _ended(self) -> None:
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: Error | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(ended.set)

        self._handle.on_done(wake)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self._handle.on_done(_log_unseen)
            raise


def _log_unseen(failure: Error | None) -> None:
    if failure is not None:
        _log.logger.error("a wait was cancelled, and so nobody has seen: %s", failure)


class Delivery(_Outcome[_core.Delivery]):
    """The outcome of one send, which succeeds when the message is in every receiver's inbox.

    It can be awaited. Dropping it loses nothing: `flush` and `close` raise what nobody has seen.
    """

    __slots__ = ()

    @property
    def staged(self) -> bool:
        """Whether the sources may be overwritten. True from the start for a blocking send."""
        return self._handle.staged()

    def wait_staged(self, timeout: float | None = None) -> None:
        """Returns once `staged` is true."""
        self._handle.wait_staged(timeout)

    def outcomes(self, timeout: float | None = None) -> list[Error | None]:
        """Waits, and returns None or its error for each receiver, in the order given to `send`."""
        return self._handle.outcomes(timeout)


class Copy(_Outcome[_core.Copy]):
    """A copy that may still be running on a GPU.

    It can be awaited. Dropping it is safe: a failure that nobody has seen is logged.
    """

    __slots__ = ()
