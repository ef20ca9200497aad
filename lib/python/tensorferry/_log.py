"""The package's log. A thread of its own passes the records to `logging`, whose handlers block."""

import logging
import os
import queue
import threading

from tensorferry import _core

_MAX_WAITING_RECORDS = 4096

_public = logging.getLogger("tensorferry")


class _QueuedLogger(logging.Logger):
    """Takes the place of the public logger, and never waits for its handlers."""

    _records: queue.Queue[logging.LogRecord] | None = None

    def start(self) -> None:
        """Makes sure that the thread runs."""
        if self._records is not None:
            return
        records: queue.Queue[logging.LogRecord] = queue.Queue(_MAX_WAITING_RECORDS)
        threading.Thread(target=_serve, args=[records], name="tensorferry-log", daemon=True).start()
        self._records = records

    def flush(self) -> None:
        """Waits until the handlers have taken every record so far."""
        if self._records is not None:
            self._records.join()

    def forget_parent(self) -> None:
        self._records = None

    def isEnabledFor(self, level: int) -> bool:
        return _public.isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        if self._records is None:
            _public.handle(record)
            return
        # A waiting record must not keep a message alive through its arguments or its traceback.
        record.msg, record.args = record.getMessage(), None
        if record.exc_info:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
            record.exc_info = None
        try:
            self._records.put_nowait(record)
        except queue.Full:
            _core.count_dropped_log_line()


def _serve(records: queue.Queue[logging.LogRecord]) -> None:
    while True:
        try:
            _public.handle(records.get())
        except Exception:
            _core.count_dropped_log_line()
        finally:
            records.task_done()


logger = _QueuedLogger(_public.name)
os.register_at_fork(after_in_child=logger.forget_parent)
