"""The process of a Python stage, which `tensorferry worker` becomes."""

from __future__ import annotations

import contextvars
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import Any

from tensorferry import _core, _events, errors
from tensorferry._handlers import Handler
from tensorferry._request import Request

_current: contextvars.ContextVar[_core.Job | None] = contextvars.ContextVar("job", default=None)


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


def _run(handler: Handler, task: _core.Task, options: Mapping[str, Any]) -> tuple[int, str | None]:
    """Returns the failure, if any, with its place in C++'s ErrorCode."""
    request = Request(task.job(), options)
    token = _current.set(request._job)
    try:
        handler.handle(task.take_message(), request)
        if request._unsent is not None:
            raise request._unsent
    except BaseException as error:
        code = errors._BY_CODE.index(type(error)) if type(error) in errors._BY_CODE else 0
        if not request.cancelled and not isinstance(error, errors.InvalidArgument):
            _events.logger.exception("the handler raised")
        lines = traceback.format_exception_only(error)
        text = "".join(lines).strip().removeprefix(f"{type(error).__module__}.")
        return code, text.encode(errors="backslashreplace").decode()
    finally:
        request._open = False
        _current.reset(token)
    return 0, None


def _serve(worker: _core.Worker, handler: Handler, options: Mapping[str, Any]) -> None:
    while task := worker.next():
        worker.finish(task, *_run(handler, task, options))


def main() -> int:
    _core.log_to_stderr()
    logging.basicConfig(level=logging.INFO, handlers=[_ServiceLog()])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _events.start()
    try:
        worker = _core.Worker([os.fsencode(argument) for argument in sys.argv[1:]])
        directory, name, options_text, concurrency = worker.stage()
        sys.path.insert(0, directory)
        options = json.loads(options_text)
        handler = Handler(name, options)
    except errors.ConfigError as error:
        _events.logger.error("%s", error)
        return os.EX_CONFIG

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: worker.drain())
    arguments = (worker, handler, options)
    threads = [
        threading.Thread(target=_serve, args=arguments, daemon=True) for _ in range(concurrency)
    ]
    for thread in threads:
        thread.start()
    worker.set_ready()
    worker.await_stop()
    if not worker.close():
        os._exit(1)  # A handler that ignores its cancel cannot be joined.
    for thread in threads:
        thread.join()
    return 0


if __name__ == "__main__":
    sys.exit(main())
