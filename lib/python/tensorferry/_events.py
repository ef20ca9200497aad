"""The thread that takes log lines and callbacks from the library, and the end of the process."""

import atexit
import contextlib
import logging
import os
import select
import sys
import threading
import weakref
from typing import Protocol

from tensorferry import _core, _log
from tensorferry.errors import Closed, Error, Exhausted

logger = logging.getLogger("tensorferry")

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)


class _Flushable(Protocol):
    def flush(self) -> None: ...

    def close(self, timeout: float | None = None) -> None: ...


class _Process:
    """The state that a forked child must not inherit."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.delivering = threading.RLock()
        self.started = False
        self.endpoints: weakref.WeakSet[_Flushable] = weakref.WeakSet()


_process = _Process()


def start() -> None:
    """Makes sure that the thread runs."""
    if _process.started:
        return
    with _process.lock:
        if not _process.started:
            arguments = [_core.event_queue_fileno()]
            thread = threading.Thread(
                target=_serve, args=arguments, name="tensorferry", daemon=True
            )
            try:
                _log.logger.start()
                thread.start()
            except RuntimeError as error:
                raise Exhausted(f"cannot start the package's threads: {error}") from error
            # A child of multiprocessing ends without running atexit's functions.
            if util := sys.modules.get("multiprocessing.util"):
                util.Finalize(None, _finish_child, exitpriority=-1)
            _process.started = True


def flush_at_exit(endpoint: _Flushable) -> None:
    with _process.lock:
        _process.endpoints.add(endpoint)


def _deliver() -> None:
    with _process.delivering:
        lines, dropped, calls = _core.take_events()
        for level, line in lines:
            _log.logger.log(_LEVELS[level], "%s", line)
    dropped.clear()
    for callback, failure in calls:
        try:
            callback(failure)
        except BaseException:
            _log.logger.exception("a callback raised")


def _serve(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while poller.poll():
        _deliver()


def _finish() -> list[_Flushable]:
    # Closing would raise in daemon threads that still wait, so the library does that afterwards.
    with _process.lock:
        endpoints = list(_process.endpoints)
        _process.endpoints.clear()
    for endpoint in endpoints:
        try:
            endpoint.flush()
        except Closed:
            pass
        except Error as error:
            _log.logger.error("%r ends with a failure that nobody has seen: %s", endpoint, error)
    _deliver()
    _log.logger.flush()
    return endpoints


def _finish_child() -> None:
    """Also closes the endpoints, or their peers would take this process for killed.

    The library closes them when the interpreter ends, but a child of multiprocessing exits sooner.
    """
    endpoints = _finish()
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    if sys.modules["multiprocessing"].parent_process() is None or not all(t.daemon for t in others):
        return
    report = threading.excepthook
    threading.excepthook = lambda raised: None if raised.exc_type is Closed else report(raised)
    for endpoint in endpoints:
        with contextlib.suppress(Error):
            endpoint.close(0.5)


def _forget_parent() -> None:
    global _process
    _process = _Process()


atexit.register(_finish)
os.register_at_fork(after_in_child=_forget_parent)
