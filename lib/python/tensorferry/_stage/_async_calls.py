"""Runs a worker's tasks on an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from tensorferry import _core
from tensorferry._stage import _calls, _outputs
from tensorferry._stage._handlers import Handler
from tensorferry._stage._request import Request


async def awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


async def emit_all(request: Request, result: Any) -> None:
    async with contextlib.aclosing(_outputs.async_outputs(result)) as outputs:
        del result
        async for output in outputs:
            if request.cancelled:
                return
            if isinstance(output, list):
                request._emit_list(output)
            elif output is not None:
                await request.emit_async(*_outputs.split(output))
            del output
            # A generator that never awaits must not keep the loop to itself.
            await asyncio.sleep(0)


class _AsyncCall:
    """One call of the handler, as an asyncio task. While it is paused, it has no worker's task."""

    def __init__(self, worker: _core.Worker, handler: Handler, task: _core.Task) -> None:
        self._worker = worker
        self._task = task
        self._is_cancel_hook = task.kind() == "cancel"
        self._loop = asyncio.get_running_loop()
        self._runner: asyncio.Task[None] | None = None  # While the handler runs.
        self._batch_ended: asyncio.Event | None = None
        self._has_task = asyncio.Event()
        self._has_task.set()
        self.request = Request(task.job(), handler.options, self._pause)

    async def run(
        self, produce: Callable[[], Any], batch_ended: asyncio.Event | None = None
    ) -> None:
        self._batch_ended = batch_ended
        request = self.request
        _calls.current.set(request._job)
        self._runner = asyncio.current_task()
        if not self._is_cancel_hook:
            self._task.on_cancel(self._on_cancel)
        outcome: _calls.Outcome = 0, None
        try:
            await emit_all(request, produce())
            request._raise_unsent()
        except BaseException as error:
            is_expected = request.cancelled and not self._is_cancel_hook
            outcome = _calls.describe_failure(error, is_expected)
        self._runner = None
        if batch_ended:
            await batch_ended.wait()  # It may still use this request.
        request._open = False
        request._unsent = None
        await self._has_task.wait()
        self._worker.finish(self._task, *outcome)

    def _on_cancel(self, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(lambda: self._runner and self._runner.cancel())

    async def _pause(self) -> None:
        if self._batch_ended and not self._batch_ended.is_set():
            return  # The rest of its batch must go on.
        if self._runner and self._has_task.is_set():
            self._has_task.clear()
            self._task.pause(self)
            self._worker.finish(self._task, 0, None)
        await self._has_task.wait()

    def resume(self, task: _core.Task) -> None:
        self._task = task
        self._has_task.set()


class _Batch:
    """One call for several requests. One that is cancelled leaves, and the last to go ends it."""

    def __init__(self, call: Callable[[], Awaitable[Sequence[Any]]], count: int) -> None:
        self._call = call
        self._results: list[Any] = []
        self._count = self._waiting = count
        self._all_taken = asyncio.Event()
        self.call_ended = asyncio.Event()
        self.on_all_gone: Callable[[], object] = lambda: None

    async def run(self, free_batches: asyncio.Semaphore) -> None:
        try:
            async with free_batches:
                try:
                    self._results = list(await self._call())
                except BaseException as error:
                    self._results = [error] * self._count
                self.call_ended.set()
                # The next batch could change the results before they have been copied.
                await self._all_taken.wait()
        finally:
            self.call_ended.set()
            _outputs.forget_locals(self._results)
            self._results = []

    async def result_at(self, index: int) -> Any:
        try:
            await self.call_ended.wait()
            return self._results[index]
        finally:
            self._waiting -= 1
            if self._waiting == 0:
                self._all_taken.set()
                if not self.call_ended.is_set():
                    self.on_all_gone()


class _Server:
    def __init__(self, worker: _core.Worker, handler: Handler, batches: int) -> None:
        self._worker = worker
        self._handler = handler
        self._has_batches = batches > 0
        self._free_batches = asyncio.Semaphore(batches)
        self._running: set[asyncio.Task[Any]] = set()  # The loop holds its tasks only weakly.

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        running = asyncio.create_task(coroutine)
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        return running

    def start(self, tasks: list[_core.Task]) -> None:
        batch, others = (
            _calls.split_batch(self._worker, tasks) if self._has_batches else ([], tasks)
        )
        for task in others:
            if paused := task.take_paused():
                paused.resume(task)
                continue
            call = _AsyncCall(self._worker, self._handler, task)
            self._spawn(call.run(functools.partial(self._call_one, task, call.request)))
        if not batch:
            return
        calls = [_AsyncCall(self._worker, self._handler, task) for task in batch]
        requests = [call.request for call in calls]
        shared = _Batch(functools.partial(self._call_batch, batch, requests), len(calls))
        running = self._spawn(shared.run(self._free_batches))
        for index, call in enumerate(calls):
            self._spawn(call.run(functools.partial(shared.result_at, index), shared.call_ended))
        shared.on_all_gone = running.cancel

    def _call_one(self, task: _core.Task, request: Request) -> Any:
        return self._handler.start(task.kind(), task.take_message(), request)

    async def _call_batch(self, tasks: list[_core.Task], requests: list[Request]) -> Sequence[Any]:
        results = self._handler.call([task.take_message() for task in tasks], requests)
        return self._handler.check_batch(await awaited(results), len(tasks))


async def serve(worker: _core.Worker, handler: Handler, batches: int) -> None:
    """Until the worker has stopped and closed. So many `batches` may run at once: 0 for none."""
    loop = asyncio.get_running_loop()
    server = _Server(worker, handler, batches)
    closed = asyncio.Event()

    def feed() -> None:
        while tasks := worker.next():
            loop.call_soon_threadsafe(server.start, tasks)
            del tasks
        worker.await_stop()
        loop.call_soon_threadsafe(closed.set)

    threading.Thread(target=feed, daemon=True).start()
    await closed.wait()
