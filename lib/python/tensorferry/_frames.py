"""Frames over a pipe or a socket, which an exception from a signal handler cannot damage.

A frame is its body's length, the body, and a trailer of two bytes. A writer that was interrupted
completes the frame with a void trailer before it writes the next, and the reader skips it. The
reader leaves the last byte unread until it is done with the frame, so the descriptor stays readable
after an interrupted receive.

Python runs signal handlers as a call returns, and then drops the call's result. So each system call
here is made by `list.extend(map(...))`, which has stored the result by then.

From Python 3.11, signal handlers run only as a function starts, as a loop repeats, and after a call
to C or with `*arguments`. None of those follows the write of a frame's last byte, so a `write` that
raises has not completed its frame.
"""

from __future__ import annotations

import os
import struct
from multiprocessing.connection import Connection

_LENGTH = struct.Struct("<Q")
_VALID = b"\1\1"
_VOID = b"\0\0"


class Frames:
    """One end of a standard connection, of which only the descriptor is used."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._read: list[bytes] = []  # The frame being read, as far as it has come.
        self._size = 0  # Of that frame, once its length has come.
        self._writing: tuple[bytes, list[int]] | None = None  # A frame, and each write's count.

    def write(self, pieces: list[bytes | memoryview]) -> None:
        descriptor = self.connection.fileno()
        if not self.connection.writable:
            raise OSError("connection is read-only")
        if interrupted := self._writing:
            frame, counts = interrupted
            if counts:
                _write_rest(descriptor, frame[: -len(_VOID)] + _VOID, counts)
        frame = b"".join([_LENGTH.pack(sum(map(len, pieces))), *pieces, _VALID])
        counts = []
        self._writing = frame, counts
        _write_rest(descriptor, frame, counts)
        self._writing = None

    def peek(self) -> memoryview:
        """The body of the next frame, which stays the next until `finish`. Raises EOFError."""
        descriptor = self.connection.fileno()
        if not self.connection.readable:
            raise OSError("connection is write-only")
        while True:
            _read_up_to(descriptor, _LENGTH.size, self._read)
            end = _LENGTH.size + _LENGTH.unpack_from(b"".join(self._read))[0]
            self._size = end + len(_VALID)
            _read_up_to(descriptor, end + 1, self._read)
            frame = b"".join(self._read)
            if frame[end] == _VALID[0]:
                return memoryview(frame)[_LENGTH.size : end]
            self.finish()

    def finish(self) -> bool:
        """After `peek`, moves on. False if the writer was interrupted before the last byte."""
        _read_up_to(self.connection.fileno(), self._size, self._read)
        is_valid = self._read[-1][-1] == _VALID[-1]
        self._read = []
        return is_valid

    def poll(self, timeout: float | None) -> bool:
        is_in_hand = 0 < self._size == sum(map(len, self._read))
        return is_in_hand or self.connection.poll(timeout)


def _read_up_to(descriptor: int, size: int, pieces: list[bytes]) -> None:
    while (missing := size - sum(map(len, pieces))) > 0:
        pieces.extend(map(os.read, [descriptor], [missing]))
        if not pieces[-1]:
            pieces.pop()
            raise EOFError("the other end of the pipe has gone")


def _write_rest(descriptor: int, frame: bytes, counts: list[int]) -> None:
    rest = memoryview(frame)[sum(counts) :]
    while rest:
        counts += map(os.write, [descriptor], [rest])  # Unlike `extend`, this is not a call.
        rest = rest[counts[-1] :]
        if not rest:
            return  # Before the loop repeats, where a signal handler could run.
