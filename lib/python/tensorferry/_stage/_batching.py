"""Turns a function of a list into one that is awaited with one item."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from tensorferry._stage import _outputs
from tensorferry._stage._thread_modes import ThreadModes
from tensorferry.errors import InvalidArgument

_Batched = Callable[..., Coroutine[Any, Any, Any]]


class _Batcher:
    """The items that wait for one function, and the task that takes them a batch at a time."""

    def __init__(self, call: Callable[[list[Any]], Awaitable[Any]], most: int, wait: float) -> None:
        self._call = call
        self._most = most
        self._wait = wait
        self._waiting: dict[asyncio.Future[Any], Any] = {}
        self._is_full = asyncio.Event()

    async def submit(self, item: object) -> Any:
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = item
        if len(self._waiting) >= self._most:
            self._is_full.set()
        try:
            return await future
        finally:
            self._waiting.pop(future, None)
            del future  # It may hold an exception that holds this frame.

    async def run(self, on_idle: Callable[[], object]) -> None:
        try:
            while await self._gather():
                futures = [future for future in self._waiting if not future.done()][: self._most]
                if futures:
                    await self._answer(futures, [self._waiting.pop(future) for future in futures])
        finally:
            on_idle()

    async def _gather(self) -> bool:
        """Callers of the last batch get this time to come back, too."""
        self._is_full.clear()
        await asyncio.sleep(0)
        if len(self._waiting) < self._most:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._is_full.wait(), self._wait)
        return bool(self._waiting)

    async def _answer(self, futures: list[asyncio.Future[Any]], items: list[Any]) -> None:
        try:
            results = await self._call(list(items))
            if not isinstance(results, list | tuple) or len(results) != len(items):
                raise TypeError(f"a batched function must return a list of {len(items)} results")
        except Exception as error:
            results = [error] * len(items)
        except BaseException:
            for future in (*futures, *self._waiting):
                future.cancel()
            raise
        for future, result in zip(futures, results, strict=True):
            if future.done():
                continue
            if isinstance(result, StopIteration):  # A future cannot hold one.
                future.set_exception(RuntimeError("the batched function raised StopIteration"))
            elif isinstance(result, BaseException):
                future.set_exception(result)
            else:
                future.set_result(result)
        _outputs.forget_locals(results)
        items.clear()


def _call_in_modes(modes: ThreadModes, function: Callable[..., Any], *arguments: Any) -> Any:
    with modes.enter():
        try:
            return function(*arguments)
        except StopIteration as error:
            return [error] * len(arguments[-1])


def batched(*, max: int, wait: float = 0.005) -> Callable[[Callable[..., Any]], _Batched]:
    """Decorates a function or method that takes a list, and returns a list of as many results.

    The result is awaited with one item. Calls that come together make a batch of up to `max`, which
    waits up to `wait` seconds to fill. One batch runs at a time: on a thread of its own with the
    caller's torch modes, unless the function is async. An exception in the list is raised to its
    caller alone, and one that the function raises to all. A caller that is cancelled leaves.
    """
    if isinstance(max, bool) or not isinstance(max, int) or max < 1:
        raise InvalidArgument(f"max is a whole number from 1, and not {max!r}")
    if not isinstance(wait, int | float) or not wait >= 0:
        raise InvalidArgument(f"wait is a number of seconds, and not {wait!r}")

    def decorate(function: Callable[..., Any]) -> _Batched:
        thread = concurrent.futures.ThreadPoolExecutor(1, "batched")
        # One for each loop and `self`, for as long as it has work.
        batchers: dict[tuple[int, ...], tuple[_Batcher, asyncio.Task[None]]] = {}

        async def call(owner: list[Any], items: list[Any]) -> Any:
            if inspect.iscoroutinefunction(function):
                return await function(*owner, items)
            run = functools.partial(_call_in_modes, ThreadModes.current(), function, *owner, items)
            return await asyncio.get_running_loop().run_in_executor(thread, run)

        @functools.wraps(function)
        async def submit(*arguments: Any) -> Any:
            *owner, item = arguments
            loop = asyncio.get_running_loop()
            key = (id(loop), *map(id, owner))
            if key not in batchers:
                batcher = _Batcher(functools.partial(call, owner), max, wait)
                running = batcher.run(lambda: batchers.pop(key))
                # The batch belongs to no one caller's context.
                batchers[key] = batcher, contextvars.Context().run(loop.create_task, running)
            return await batchers[key][0].submit(item)

        return submit

    return decorate
