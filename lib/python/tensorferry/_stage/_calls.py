"""Runs a worker's tasks on threads."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NoReturn

from tensorferry import _core, _events, errors
from tensorferry._stage import _outputs
from tensorferry._stage._handlers import Handler
from tensorferry._stage._request import Request
from tensorferry._stage._thread_modes import ThreadModes

# The request that this thread or asyncio task works on, for the log.
current: contextvars.ContextVar[_core.Job | None] = contextvars.ContextVar("job", default=None)
_WORKER_PID = os.getpid()

# A place in C++'s ErrorCode, and the text. None is no failure.
Outcome = tuple[int, str | None]


def exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return os.EX_CONFIG if isinstance(error, errors.ConfigError) else 1


def flush_output() -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It is broken, closed or None.
        sys.stdout.flush()


def _end_forked_child(error: BaseException) -> NoReturn:
    """A child of `os.fork` that exits or raises must not go on as a second worker."""
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    flush_output()
    os._exit(exit_status(error))


def describe_failure(error: BaseException, is_expected: bool) -> Outcome:
    """Logs it too, unless it is expected or the client's fault."""
    if os.getpid() != _WORKER_PID:
        _end_forked_child(error)
    code = errors._BY_CODE.index(type(error)) if type(error) in errors._BY_CODE else 0
    if not is_expected and not isinstance(error, errors.InvalidArgument):
        _events.logger.error("the handler raised", exc_info=error)
    _outputs.forget_locals([error])
    error.__traceback__ = None  # It leads to frames that still run.
    lines = traceback.format_exception_only(error)
    text = "".join(lines).strip().removeprefix(f"{type(error).__module__}.")
    return code, text.encode(errors="backslashreplace").decode()


def emit_all(request: Request, produce: Callable[[], Any]) -> Generator[None, None, None]:
    """Emits what `produce` gives. It yields wherever the call should give its thread back."""
    result = produce()
    has_more = isinstance(result, Iterator)
    with contextlib.closing(_outputs.outputs(result)) as outputs:
        del result
        for output in outputs:
            if request.cancelled:
                return
            if isinstance(output, list):
                request._emit_list(output)
            elif output is not None:
                request.emit(*_outputs.split(output))
            del output
            if has_more and request._job.is_blocked():
                yield
                if request.cancelled:
                    return


class _Call:
    """One call of the handler. It runs in parts if its outputs are not read fast enough."""

    def __init__(self, request: Request, produce: Callable[[], Any]) -> None:
        self._request = request
        self._steps = emit_all(request, produce)
        self._own_modes = contextlib.ExitStack()
        self._context = contextvars.copy_context()
        self._context.run(current.set, request._job)

    def run(self, task: _core.Task) -> Outcome:
        return self._context.run(self._run, task)

    def _run(self, task: _core.Task) -> Outcome:
        request = self._request
        is_paused = False
        try:
            thread_modes = ThreadModes.current()
            self._own_modes.close()
            is_paused = next(self._steps, "done") is None
            if is_paused:
                self._own_modes = thread_modes.enter()
                task.pause(self)
            request._raise_unsent()
        except BaseException as error:
            return describe_failure(error, request.cancelled and task.kind() != "cancel")
        finally:
            request._open = is_paused
            request._unsent = None
        return 0, None


def _call_of(handler: Handler, task: _core.Task) -> _Call:
    if paused := task.take_paused():
        call: _Call = paused
        return call
    request = Request(task.job(), handler.options)
    return _Call(request, lambda: handler.start(task.kind(), task.take_message(), request))


def split_batch(worker: _core.Worker, tasks: list[_core.Task]) -> tuple[list[_core.Task], ...]:
    """The tasks that make a batch, and the others. Cancelled requests leave here."""
    batch, others = [], []
    for task in tasks:
        if task.kind() != "message":
            others.append(task)
        elif task.job().cancelled():
            task.leave_out()
            worker.finish(task, 0, None)
        else:
            batch.append(task)
    return batch, others


def _results_of(
    handler: Handler, tasks: list[_core.Task], requests: list[Request]
) -> Sequence[Any]:
    try:
        results = handler.call([task.take_message() for task in tasks], list(requests))
        return handler.check_batch(results, len(tasks))
    except BaseException as error:
        return [error] * len(tasks)


def _run_batch(worker: _core.Worker, handler: Handler, tasks: list[_core.Task]) -> None:
    requests = [Request(task.job(), handler.options) for task in tasks]
    results = list(_results_of(handler, tasks, requests))
    _outputs.forget_locals(results)
    results.reverse()
    for task, request in zip(tasks, requests, strict=True):
        worker.finish(task, *_Call(request, results.pop).run(task))


def serve(worker: _core.Worker, handler: Handler, has_batches: bool) -> None:
    """Until the worker stops."""
    while tasks := worker.next():
        batch, others = split_batch(worker, tasks) if has_batches else ([], tasks)
        for task in others:
            worker.finish(task, *_call_of(handler, task).run(task))
        if batch:
            _run_batch(worker, handler, batch)
