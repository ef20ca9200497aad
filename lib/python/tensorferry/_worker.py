"""The process of a Python stage, which `tensorferry worker` becomes."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any, NoReturn

from tensorferry import _core, _events, errors
from tensorferry._handlers import Handler
from tensorferry._request import Request
from tensorferry._thread_modes import ThreadModes

_current: contextvars.ContextVar[_core.Job | None] = contextvars.ContextVar("job", default=None)
_WORKER_PID = os.getpid()


class _ServiceLog(logging.Handler):
    """Gives Python's records the service's format, and the request that each is about."""

    def emit(self, record: logging.LogRecord) -> None:
        level = sum(record.levelno >= n for n in (logging.INFO, logging.WARNING, logging.ERROR))
        job = _current.get()
        about = f"{_core.describe_request(job)}: " if job else ""
        try:
            message = record.getMessage()
        except Exception:
            self.handleError(record)
            return
        trace = traceback.format_exception(record.exc_info[1]) if record.exc_info else []
        for line in (message, *"".join(trace).splitlines()):
            _core.log(level, about + line.encode(errors="backslashreplace").decode())


class _Call:
    """One call of the handler. It runs in parts if its outputs are not read fast enough."""

    def __init__(self, handler: Handler, task: _core.Task, options: Mapping[str, Any]) -> None:
        self.request = Request(task.job(), options)
        self._steps = handler.handle(task.take_message(), self.request, task.job().is_blocked)
        self._own_modes = contextlib.ExitStack()
        self._context = contextvars.copy_context()
        self._context.run(_current.set, self.request._job)

    def go_on(self) -> bool:
        """Runs the next part. Returns whether another is to come."""
        thread_modes = ThreadModes.current()
        self._own_modes.close()
        is_paused = self._context.run(next, self._steps, "done") is None
        if is_paused:
            self._own_modes = thread_modes.enter()
        return is_paused


def _run(handler: Handler, task: _core.Task, options: Mapping[str, Any]) -> tuple[int, str | None]:
    """Returns the failure, if any, with its place in C++'s ErrorCode."""
    call: _Call = task.take_paused() or _Call(handler, task, options)
    request = call.request
    token = _current.set(request._job)
    is_paused = False
    try:
        is_paused = call.go_on()
        if is_paused:
            task.pause(call)
        if request._unsent is not None:
            raise request._unsent
    except BaseException as error:
        if os.getpid() != _WORKER_PID:
            _end_forked_child(error)
        code = errors._BY_CODE.index(type(error)) if type(error) in errors._BY_CODE else 0
        if not request.cancelled and not isinstance(error, errors.InvalidArgument):
            _events.logger.exception("the handler raised")
        lines = traceback.format_exception_only(error)
        text = "".join(lines).strip().removeprefix(f"{type(error).__module__}.")
        return code, text.encode(errors="backslashreplace").decode()
    finally:
        request._open = is_paused
        request._unsent = None  # Its traceback holds the message, in a cycle through the request.
        _current.reset(token)
    return 0, None


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return os.EX_CONFIG if isinstance(error, errors.ConfigError) else 1


def _flush_output() -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It is broken, closed or None.
        sys.stdout.flush()


def _end_forked_child(error: BaseException) -> NoReturn:
    """A child of `os.fork` that exits or raises must not go on as a second worker."""
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    _flush_output()
    os._exit(_exit_status(error))


def _serve(worker: _core.Worker, handler: Handler, options: Mapping[str, Any]) -> None:
    while task := worker.next():
        worker.finish(task, *_run(handler, task, options))


def _start_thread(
    worker: _core.Worker, handler: Handler, options: Mapping[str, Any]
) -> threading.Thread:
    """Returns once the handler's hook has run on the new thread, or raises what that raised."""
    started: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        try:
            handler.start_thread()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            _serve(worker, handler, options)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    started.result()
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
    worker.set_ready(numbers, handler.handles_end)


def _decode_keys(entries: list[tuple[str, Any]]) -> dict[Any, Any]:
    """Each key of the options is JSON itself, since it need not be text."""
    return {json.loads(key): value for key, value in entries}


def _work(worker: _core.Worker) -> None:
    directory, name, options_text, concurrency = worker.stage()
    options = json.loads(options_text, object_pairs_hook=_decode_keys)
    handler = Handler(name, directory, options)
    threads = []
    if concurrency == 1:
        # What the handler has set for this thread, such as torch's grad mode, holds in its calls.
        handler.start_thread()
        _set_ready(worker, handler)
        _serve(worker, handler, options)
    else:
        threads = [_start_thread(worker, handler, options) for _ in range(concurrency)]
        _set_ready(worker, handler)
    worker.await_stop()
    for thread in threads:
        thread.join()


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
        _core.exit_soon(_exit_status(error))
        if not isinstance(error, errors.ConfigError):
            raise
        _events.logger.error("%s", error)
        return os.EX_CONFIG
    finally:
        _flush_output()  # A thread of the handler's may keep Python from doing it.
    return 0
