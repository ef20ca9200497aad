from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

from tensorferry import _core, _dtypes, _events, _log, _settings, _waiting
from tensorferry._core import Buffer, Message, Peer
from tensorferry._outcomes import Delivery
from tensorferry.errors import Error, InvalidArgument

Target: TypeAlias = str | Peer
Select: TypeAlias = Mapping[str, slice | tuple[slice, ...] | None] | Iterable[str] | None

_MAX_READERS = 2**32 - 1


@dataclass(frozen=True)
class PeerStatus:
    """One row of `Endpoint.peers`."""

    peer: Peer
    up: bool
    path: str | None
    """The best path to it. None if the two allow none in common."""
    reason: str
    """Why that is not shm."""
    held_bytes: int
    """Of ours, that it has yet to release."""
    channel: str
    """The channel behind that path."""


class Endpoint:
    """A named place that sends and receives messages of tensors.

    Every call is thread-safe, drops the GIL to wait or to copy much, and can be ended by Ctrl-C.
    A `timeout` is in seconds: 0 never blocks, and None is the `send_timeout` setting, except that
    a receive then waits until `close`.

    Args:
        name: Unique in its group on this node. None asks for a unique one.
        group: The `group` setting, which is "default" unless set.
        listen: "tcp://HOST:PORT", for peers on other nodes. Port 0 takes a free one.
        config: Settings, as a nested dict or the path of a YAML file. They beat the environment.
    """

    def __init__(
        self,
        name: str | None = None,
        group: str | None = None,
        listen: str | None = None,
        config: _settings.Config = None,
    ) -> None:
        file, settings = _settings.split(config)
        self._open(name, file, settings | _settings.split({"group": group, "listen": listen})[1])

    @classmethod
    def _with(cls, file: str | None, settings: dict[str, str], name: str | None = None) -> Endpoint:
        """One from both a file and settings that beat it."""
        endpoint = cls.__new__(cls)
        endpoint._open(name, file, settings)
        return endpoint

    def _open(self, name: str | None, file: str | None, settings: dict[str, str]) -> None:
        _events.start()
        self._core = _core.Endpoint(name, file, settings)
        self._async = _waiting.AsyncWaiter()
        _events.flush_at_exit(self)

    @property
    def name(self) -> str:
        return self._core.name()

    @property
    def address(self) -> str:
        """What peers pass as `to`: tcp://HOST:PORT when listening, else local://GROUP/NAME."""
        return self._core.address()

    @property
    def metrics_address(self) -> str | None:
        """HOST:PORT of the metrics server, if `metrics.listen` is set."""
        return self._core.metrics_address() or None

    def send(
        self,
        to: Target | Sequence[Target],
        tensors: Mapping[str, Any],
        request_id: str = "",
        key: str = "",
        meta: bytes = b"",
        ttl: float | None = None,
        stream: object = None,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Delivery:
        """Copies the tensors, and returns once they may be overwritten. If it raises, nothing went.

        Args:
            to: A name on this node, an address, a message's sender, or a list of those.
            tensors: DLPack or buffer-protocol objects, or `Pages` of them, on the host or GPUs.
            ttl: How many seconds it may wait in the inbox. None: the `ttl` setting.
            stream: The CUDA stream whose work comes first. None: torch's current one.
            blocking: False returns at once. Leave the tensors alone until `Delivery.staged`.
        """
        return Delivery(
            self._core.send(to, tensors, request_id, key, meta, ttl, stream, blocking, timeout)
        )

    def recv(
        self,
        request_id: str | None = None,
        key: str | None = None,
        sender: Target | None = None,
        timeout: float | None = None,
    ) -> Message:
        """The oldest message that matches. Where one was lost or has expired, raises once.

        With a `sender` or a `request_id`, raises PeerLost rather than wait for one that has gone.
        """
        return self._core.recv(request_id, key, sender, timeout, True)

    def try_recv(
        self,
        request_id: str | None = None,
        key: str | None = None,
        sender: Target | None = None,
        timeout: float | None = None,
    ) -> Message | None:
        """As `recv`, but None instead of Timeout, and it waits only if given a timeout."""
        return self._core.recv(request_id, key, sender, timeout, False)

    async def recv_async(
        self,
        request_id: str | None = None,
        key: str | None = None,
        sender: Target | None = None,
        timeout: float | None = None,
    ) -> Message:
        """As `recv`. A message leaves the inbox only as this returns, so a cancel loses nothing."""
        return await self._async.wait(self._core.begin_recv(request_id, key, sender, timeout))

    def empty(
        self, shape: SupportsIndex | Iterable[int], dtype: object, timeout: float | None = None
    ) -> Buffer:
        """An uninitialised tensor in the arena. A message of only these is not copied.

        It can be sent only once.
        `dtype` is a name, a NumPy or torch dtype, or DLPack's (code, bits, lanes).
        """
        extents = [operator.index(n) for n in (shape if isinstance(shape, Iterable) else [shape])]
        if any(abs(extent) >= 2**63 for extent in extents):
            raise InvalidArgument(f"the shape {extents} overflows 64 bits")
        return self._core.empty(extents, _dtypes.parse(dtype), timeout)

    def put(
        self,
        tensors: Mapping[str, Any],
        request_id: str = "",
        key: str | None = None,
        meta: bytes = b"",
        readers: int | Iterable[str] | None = 1,
        ttl: float | None = None,
        stream: object = None,
        timeout: float | None = None,
        *,
        replace: bool = False,
    ) -> bytes:
        """Stages tensors for others to `get`, and returns their ticket.

        The ticket lives until its readers have it, or until `drop`, `cancel` or its TTL.

        Args:
            key: Lets readers ask by that instead.
            readers: A number of distinct endpoints, their names, or None for any number.
            replace: Ends the ticket that has this key, in the same instant. A get by key has the
                old tensors whole, or the new ones.
        """
        count, names = _readers(readers)
        return self._core.put(
            tensors, request_id, key, meta, count, ttl, stream, timeout, names, bool(replace)
        )

    def get(
        self,
        ticket: bytes | Target,
        select: Select = None,
        key: str | None = None,
        timeout: float | None = None,
        *,
        into: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> Message:
        """Fetches a ticket. Given an owner and a `key` instead, it waits for that to be put.

        Args:
            select: The tensors wanted, each perhaps with slices, as in `np.s_[:, 2:4]`.
            into: Targets by name, on the host or GPUs. Those tensors are written there, and left
                out of the message. After an error a target may be partly written, but never later.
            stream: The CUDA stream whose work comes first. It does not wait for the copies.
        """
        return self._core.get(ticket, key, _selections(select), into, stream, timeout, None)

    def try_get(
        self,
        owner: Target,
        key: str,
        select: Select = None,
        timeout: float | None = None,
        *,
        into: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> Message | None:
        """As `get` by key, but None if that has not been put yet, or the owner is not up."""
        return self._core.try_get(owner, key, _selections(select), into, stream, timeout)

    async def get_async(
        self,
        ticket: bytes | Target,
        select: Select = None,
        key: str | None = None,
        timeout: float | None = None,
        *,
        into: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> Message:
        """As `get`. After a cancel, retry in the same form: by the same ticket, or the same key."""
        call = self._core.begin_get(ticket, key, _selections(select), into, stream, timeout)
        return await self._async.wait(call, lands=bool(into))

    def renew(self, ticket: bytes, ttl: float | None = None, timeout: float | None = None) -> None:
        """Restarts a ticket's TTL, or gives it a new one. Raises Expired once it has ended."""
        self._core.renew(ticket, ttl, timeout)

    def drop(self, ticket: bytes, timeout: float | None = None) -> None:
        """Ends a ticket, if it has not ended."""
        self._core.drop(ticket, timeout)

    def cancel(self, request_id: str) -> None:
        """Drops a request's messages and tickets, here and at every peer that it has touched."""
        self._core.cancel(request_id)

    def discard(self, request_id: str) -> int:
        """Empties this inbox of a request, and nothing more. Returns how many messages went."""
        return self._core.discard(request_id)

    def flush(self, timeout: float | None = None) -> None:
        """Waits for every send so far, then raises any failure or expiry that nobody has seen."""
        self._core.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flushes, and wakes every waiting call with Closed. It closes even when it raises.

        The senders of messages that are still unread are told.
        """
        self._core.close(timeout)

    def peers(self) -> list[PeerStatus]:
        """The peers that it is in touch with, and the path to each."""
        return [PeerStatus(*row) for row in self._core.peers()]

    def fileno(self) -> int:
        """A descriptor that is readable while an unfiltered `recv` would not wait."""
        return self._core.fileno()

    def stats(self) -> dict[str, float]:
        """The metrics without their prefix, each summed over its labels."""
        return self._core.stats()

    def metrics_text(self) -> str:
        """The metrics in Prometheus's text format."""
        return self._core.metrics_text()

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close(0 if isinstance(error, KeyboardInterrupt) else None)
        except Error as failure:
            if error is None:
                raise
            _log.logger.error("%r closed with a failure: %s", self, failure)

    def __repr__(self) -> str:
        return f"<Endpoint {self.name!r} at {self.address!r}>"


def _readers(readers: Any) -> tuple[int | None, list[str]]:
    if isinstance(readers, str | bytes):
        raise InvalidArgument(f"readers is a number or a list of names, such as [{readers!r}]")
    if isinstance(readers, Iterable) and getattr(readers, "ndim", None) != 0:
        if names := list(readers):
            return None, names
        raise InvalidArgument("readers names nobody")
    count = _optional_index(readers)
    if count is not None and not 1 <= count <= _MAX_READERS:
        raise InvalidArgument(f"readers must be None or 1 to {_MAX_READERS}, not {count}")
    return count, []


def _optional_index(number: SupportsIndex | None) -> int | None:
    """nanobind's own conversion would swallow a KeyboardInterrupt from inside `__index__`."""
    return None if number is None else operator.index(number)


def _selections(select: Select) -> list[tuple[str, list[tuple[int | None, int | None]]]]:
    if select is None:
        return []
    names = [select] if isinstance(select, str) else select
    wanted = select if isinstance(select, Mapping) else dict.fromkeys(names)
    if not wanted:
        raise InvalidArgument("select names no tensor. None selects them all")
    selections = []
    for name, given in wanted.items():
        axes = (given if isinstance(given, tuple) else (given,)) if given is not None else ()
        if not all(isinstance(one, slice) and one.step in (None, 1) for one in axes):
            raise InvalidArgument(
                f"tensor {name!r}: select takes slice(a, b), or one for each axis, not {given!r}"
            )
        bounds = [(_optional_index(one.start), _optional_index(one.stop)) for one in axes]
        selections.append((name, bounds or [(None, None)]))
    return selections
