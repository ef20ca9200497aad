"""multiprocessing.Pipe, with large results going through the arena.

Each end is a standard connection, which carries small results and the tickets of large ones, and
a second one for receipts. Only what comes from that private connection, or by a ticket from it, is
unpickled.

A large result takes three steps: the sender offers a ticket, the reader fetches the block and
answers with a receipt, and the sender commits. The reader returns only what has been committed, and
the commit is the last thing that `send` does. So a `send` that is interrupted has sent nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import select
import struct
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensorferry import _pickling, _settings
from tensorferry._endpoint import Endpoint
from tensorferry._frames import Frames
from tensorferry.errors import Expired, PeerLost

_T = TypeVar("_T")

# More than a socket holds, so that a send of so much would wait for its reader anyway.
_LEAST_IN_ARENA = 512 << 10
_FOR_EVER = float("inf")

# A frame is one of these, and then:
_PLAIN = b"p"  # the stream;
_SMALL = b"s"  # a table of sizes, and the block;
_OFFER = b"o"  # the ticket of a large block;
_COMMIT = b"c"  # a table of sizes, and the ticket that was offered;
_WITHDRAW = b"w"  # nothing. The block that was offered will never be committed.

# A receipt is one of these, and then the ticket.
_TAKEN = b"t"
_MISSED = b"m"

# A peer's end shows on the connection. One that is only paused must not be given up.
_DEFAULTS = {"pin.max": "0", "peer_timeout": "24h"}
_FIXED = {"listen": "", "advertise": "", "tcp.listen": "", "metrics.listen": ""}

_endpoints: weakref.WeakValueDictionary[str, Endpoint] = weakref.WeakValueDictionary()


def Pipe(duplex: bool = True, config: _settings.Config = None) -> tuple[Connection, Connection]:
    """Two connected ends, for a parent and its own child, as from `multiprocessing.Pipe`.

    If `duplex` is false, the first end only receives and the second only sends. `config` is as
    for `Endpoint`, and holds at both ends.
    """
    file, settings = _settings.split(config)
    settings = (_DEFAULTS if file is None else {}) | settings | _FIXED
    left, right = multiprocessing.Pipe(duplex)
    left_receipts, right_receipts = multiprocessing.Pipe()
    file = file and os.path.abspath(file)
    return (
        Connection(left, left_receipts, file, settings),
        Connection(right, right_receipts, file, settings),
    )


class Connection:
    """One end of a `Pipe`. It has the methods of multiprocessing's, and is not thread-safe."""

    def __init__(
        self,
        frames: multiprocessing.connection.Connection,
        receipts: multiprocessing.connection.Connection,
        file: str | None,
        settings: dict[str, str],
    ) -> None:
        self._frames = Frames(frames)
        self._receipts = Frames(receipts)
        self._file = file
        self._settings = settings
        self._shared_endpoint: Endpoint | None = None
        self._has_open_offer = False  # Whether this end has offered a block and not committed it.
        self._offered: dict[bytes, _pickling.Bytes] = {}  # The last block fetched, by its ticket.
        self._committed: _pickling.Bytes | None = None  # The block of the next frame, a commit.

    def __reduce__(self) -> tuple[Any, ...]:
        connections = self._frames.connection, self._receipts.connection
        return Connection, (*connections, self._file, self._settings)

    def send(self, obj: object) -> None:
        """Sends a copy of a picklable object. A large one waits for the other end to take it."""
        self._send(_pickling.Parts.of(obj))

    def recv(self, views: bool = False) -> Any:
        """The next object. Raises EOFError once the other end has closed or died.

        With `views`, its arrays lie in the sender's arena, and hold that memory while they live.
        If the call is interrupted, the next one gets the same object.
        """

        def load(places: list[_pickling.Bytes]) -> Any:
            stream, *buffers = places
            if not views or self._committed is None:
                buffers = list(map(_pickling.dense_copy, buffers))
            try:
                return pickle.loads(stream.data, buffers=buffers)
            except Exception:
                self._finish()  # What cannot be unpickled must not block what follows it.
                raise

        return self._take(load)

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        view = memoryview(buf)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        end = len(view) if size is None else offset + size
        if not 0 <= offset <= end <= len(view):
            raise ValueError(f"bytes {offset} to {end} are not among the buffer's {len(view)}")
        self._send(_pickling.Parts([view[offset:end]]))

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        if maxlength is not None and maxlength < 0:
            raise ValueError("maxlength is negative")

        def load(places: list[_pickling.Bytes]) -> bytes:
            data = _pickling.as_one(places)
            if maxlength is not None and len(data) > maxlength:
                self.close()
                raise OSError(f"a message of {len(data)} bytes is longer than {maxlength}")
            return _pickling.to_bytes(data)

        return self._take(load)

    def recv_bytes_into(self, buf: Any, offset: int = 0) -> int:
        room = memoryview(buf).cast("B")
        if room.readonly:
            raise TypeError("the buffer is read-only")
        if not 0 <= offset <= len(room):
            raise ValueError(f"offset {offset} is not within the buffer's {len(room)} bytes")

        def load(places: list[_pickling.Bytes]) -> int:
            data = _pickling.as_one(places)
            if offset + len(data) > len(room):
                whole = _pickling.to_bytes(data)
                self._finish()
                raise multiprocessing.BufferTooShort(whole)
            _pickling.copy(data, np.asarray(room[offset : offset + len(data)]))
            return len(data)

        try:
            return self._take(load)
        except BaseException:
            room.release()  # The traceback must not keep the caller from resizing the buffer.
            raise

    def poll(self, timeout: float | None = 0.0) -> bool:
        return self._frames.poll(timeout)

    def fileno(self) -> int:
        return self._frames.connection.fileno()

    def close(self) -> None:
        self._frames.connection.close()
        self._receipts.connection.close()
        self._shared_endpoint = self._committed = None
        self._offered = {}

    @property
    def closed(self) -> bool:
        return self._frames.connection.closed

    @property
    def readable(self) -> bool:
        return self._frames.connection.readable

    @property
    def writable(self) -> bool:
        return self._frames.connection.writable

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _endpoint(self) -> Endpoint:
        """Made at the first large result, and shared by the pipes of a process."""
        key = repr((os.getpid(), self._file, self._settings))
        self._shared_endpoint = _endpoints.get(key)
        if self._shared_endpoint is None:
            self._shared_endpoint = _endpoints[key] = Endpoint._with(self._file, self._settings)
        return self._shared_endpoint

    def _send(self, parts: _pickling.Parts) -> None:
        """No call may follow the last frame's `write`, here or in a caller. See _frames.py."""
        if self._has_open_offer:
            self._frames.write([_WITHDRAW])  # The reader then frees the block.
            self._has_open_offer = False
        sizes = parts.sizes()
        total = _pickling.block_size(sizes)
        if total < _LEAST_IN_ARENA and not parts.buffers:
            self._frames.write([_PLAIN, *parts.stream])
            return
        table = struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes)
        if total < _LEAST_IN_ARENA or self.closed or not self.writable:  # Those two then raise.
            block = np.zeros(total, np.uint8)
            parts.fill(block)
            self._frames.write([_SMALL, table, block.data])
            return
        while (ticket := self._offer(parts, total)) is None:
            pass
        self._frames.write([_COMMIT, table, ticket])
        self._has_open_offer = False

    def _offer(self, parts: _pickling.Parts, total: int) -> bytes | None:
        """Returns the ticket once the reader has the block, or None if it must be offered again.

        That happens when the reader is interrupted while it fetches the block.
        """
        endpoint = self._endpoint()
        buffer = endpoint.empty(total, "uint8")
        parts.fill(buffer.raw())
        no_names: list[str] = []
        puts = [({"block": buffer}, "", None, b"", 1, _FOR_EVER, None, None, no_names, False)]
        tickets: list[bytes] = []
        try:
            # This stores the ticket before a signal handler can run, so it is always dropped.
            tickets.extend(itertools.starmap(endpoint._core.put, puts))
            del buffer, puts
            self._has_open_offer = True
            self._frames.write([_OFFER, tickets[0]])
            while True:
                receipt = self._receipts.peek()
                # A receipt with another ticket is for a send that was interrupted.
                if self._receipts.finish() and receipt[1:] == tickets[0]:
                    return tickets[0] if receipt[:1] == _TAKEN else None
        except (EOFError, ConnectionResetError):
            raise BrokenPipeError("the other end of the pipe has closed") from None
        finally:
            if tickets:
                endpoint._core.drop(tickets[0], None)

    def _take(self, load: Callable[[list[_pickling.Bytes]], _T]) -> _T:
        """Gives `load` the next stream and its buffers. If anything raises, they stay the next."""
        while True:
            places = self._peek()
            result = load(places)
            # Nothing is called after this, so no signal handler runs before the caller has it.
            if self._finish():
                return result

    def _finish(self) -> bool:
        is_valid = self._frames.finish()
        self._committed = None
        return is_valid

    def _peek(self) -> list[_pickling.Bytes]:
        while True:
            try:
                frame = self._frames.peek()
            except (EOFError, ConnectionResetError):
                self._offered = {}  # It will never be committed.
                raise
            kind = frame[:1]
            if kind == _PLAIN:
                return [np.frombuffer(frame, np.uint8, offset=1)]
            if kind == _OFFER:
                self._answer_offer(bytes(frame[1:]))
            elif kind == _WITHDRAW:
                self._offered = {}
                self._finish()
            else:
                break
        (count,) = struct.unpack_from("<Q", frame, 1)
        sizes = struct.unpack_from(f"<{count}Q", frame, 9)
        rest = frame[9 + 8 * count :]
        if kind == _SMALL:
            return _pickling.cut(np.frombuffer(rest, np.uint8), sizes)
        if self._committed is None:
            self._committed, self._offered = self._offered.get(bytes(rest)), {}
        if self._committed is None:
            self._finish()
            raise OSError("an object is lost, because two processes used one end of a pipe at once")
        return _pickling.cut(self._committed, sizes)

    def _answer_offer(self, ticket: bytes) -> None:
        """Fetches the block, tells the sender whether that worked, and moves past the offer."""
        if ticket not in self._offered:
            try:
                block = self._fetch(ticket)
            except EOFError:
                self._finish()
                if self._frames.poll(0):  # It may have sent more, after an interrupted send.
                    return
                raise
            self._offered = {} if block is None else {ticket: block}
        with contextlib.suppress(ConnectionError):  # The sender has gone.
            self._receipts.write([_TAKEN if self._offered else _MISSED, ticket])
        self._finish()

    def _fetch(self, ticket: bytes) -> _pickling.Bytes | None:
        """None if its send was interrupted, or an earlier try to fetch it was."""
        try:
            self._require_sender()
            message = self._endpoint()._core.get(
                ticket, None, [], None, None, _FOR_EVER, self._require_sender
            )
            return message["block"].raw()
        except Expired:
            return None
        except PeerLost as error:
            raise EOFError("the other end of the pipe has gone") from error

    def _require_sender(self) -> None:
        poller = select.poll()
        poller.register(self._receipts.connection, select.POLLRDHUP)
        if poller.poll(0):
            raise EOFError("the other end of the pipe has gone")
