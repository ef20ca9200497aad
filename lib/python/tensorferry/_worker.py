"""The process of a Python stage, which `tensorferry worker` becomes."""

from __future__ import annotations

import asyncio
import concurrent.futures
import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorferry import _core, _events, errors
from tensorferry._stage import _async_calls, _calls, _handlers
from tensorferry._stage._handlers import Handler

_HEALTH_SECONDS = 1.0


class _ServiceLog(logging.Handler):
    """Gives Python's records the service's format, and the request that each is about."""

    def emit(self, record: logging.LogRecord) -> None:
        level = sum(record.levelno >= n for n in (logging.INFO, logging.WARNING, logging.ERROR))
        job = _calls.current.get()
        about = f"{_core.describe_request(job)}: " if job else ""
        try:
            message = record.getMessage()
        except Exception:
            self.handleError(record)
            return
        trace = traceback.format_exception(record.exc_info[1]) if record.exc_info else []
        for line in (message, *"".join(trace).splitlines()):
            _core.log(level, about + line.encode(errors="backslashreplace").decode())


def _start_thread(worker: _core.Worker, handler: Handler, has_batches: bool) -> threading.Thread:
    """Returns once the handler's hook has run on the new thread, or raises what that raised."""
    started: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        try:
            if handler.on_thread_start:
                handler.on_thread_start()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            _calls.serve(worker, handler, has_batches)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    started.result()
    return thread


def _watch_health(worker: _core.Worker, ask: Callable[[], object]) -> threading.Thread:
    """Asks once now, and then on a thread of its own until the worker stops."""
    was_healthy = True

    def check() -> None:
        nonlocal was_healthy
        try:
            answer = ask()
            is_healthy = answer is None or bool(answer)
        except Exception:
            is_healthy = False
            if was_healthy:
                _events.logger.exception("the handler's health() raised")
        was_healthy = is_healthy
        worker.set_healthy(is_healthy)

    def watch() -> None:
        while not worker.has_stopped(_HEALTH_SECONDS):
            check()

    check()
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return thread


def _on_stop_signal(number: int, _frame: FrameType | None) -> None:
    _core.on_stop_signal(number)


def _restore_default_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is _on_stop_signal:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)


def _set_ready(worker: _core.Worker, handler: Handler) -> None:
    # The library takes these signals over, since Python could not act on one during a long native
    # call. Python's handler is for code that sets its own for a while, and then puts this back.
    numbers = _core.stop_signals()
    for number in numbers:
        signal.signal(number, _on_stop_signal)
    os.register_at_fork(after_in_child=_restore_default_signals)
    worker.set_ready(numbers, handler.end is not None, handler.cancel is not None)


def _decode_keys(entries: list[tuple[str, Any]]) -> dict[Any, Any]:
    """Each key of the options is JSON itself, since it need not be text."""
    return {json.loads(key): value for key, value in entries}


def _work_on_threads(worker: _core.Worker, handler: Handler, count: int, has_batches: bool) -> None:
    threads = []
    if count > 1:
        threads = [_start_thread(worker, handler, has_batches) for _ in range(count)]
    elif handler.on_thread_start:
        handler.on_thread_start()
    watcher = _watch_health(worker, handler.health) if handler.health else None
    _set_ready(worker, handler)
    if not threads:
        # What the handler has set for this thread, such as torch's grad mode, holds in its calls.
        _calls.serve(worker, handler, has_batches)
    worker.await_stop()
    for thread in threads:
        thread.join()
    if watcher:
        watcher.join(_HEALTH_SECONDS)
    if handler.close:
        handler.close()


async def _work_on_loop(worker: _core.Worker, make: Callable[[], Handler], batches: int) -> None:
    loop = asyncio.get_running_loop()
    handler = make()  # An engine's async API may need the loop from the start.
    if handler.on_thread_start:
        await _async_calls.awaited(handler.on_thread_start())
    watcher = None
    if health := handler.health:

        async def ask() -> Any:
            return await _async_calls.awaited(health())

        watcher = await asyncio.to_thread(
            _watch_health, worker, lambda: asyncio.run_coroutine_threadsafe(ask(), loop).result()
        )
    _set_ready(worker, handler)
    await _async_calls.serve(worker, handler, batches)
    if watcher:
        await asyncio.to_thread(watcher.join, _HEALTH_SECONDS)
    if handler.close:
        await _async_calls.awaited(handler.close())


def _work(worker: _core.Worker) -> None:
    directory, name, options_text, concurrency, has_batches = worker.stage()
    options = json.loads(options_text, object_pairs_hook=_decode_keys)
    target = _handlers.find(name, directory)
    if _handlers.is_async(target):
        batches = concurrency if has_batches else 0
        asyncio.run(_work_on_loop(worker, lambda: Handler(name, target, options), batches))
    else:
        _work_on_threads(worker, Handler(name, target, options), concurrency, has_batches)


def main() -> int:
    faulthandler.enable(file=2)
    _core.log_to_stderr()
    logging.basicConfig(level=logging.INFO, handlers=[_ServiceLog()])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _events.start()
    try:
        worker = _core.Worker([os.fsencode(argument) for argument in sys.argv[1:]])
        try:
            _work(worker)
        except BaseException:
            worker.close()
            raise
    except BaseException as error:
        _core.exit_soon(_calls.exit_status(error))
        if not isinstance(error, errors.ConfigError):
            raise
        _events.logger.error("%s", error)
        return os.EX_CONFIG
    finally:
        _calls.flush_output()  # A thread of the handler's may keep Python from doing it.
    return 0
