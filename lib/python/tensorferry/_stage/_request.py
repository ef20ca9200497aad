"""What a stage's handler is told of a request."""

from __future__ import annotations

import asyncio
import functools
import json
import operator
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, SupportsIndex

from tensorferry import _core, _dtypes, _interop
from tensorferry._stage import _outputs
from tensorferry.errors import Closed, Error, InvalidArgument


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Request:
    """One request, as one stage sees it. `emit`, `empty` and `state` are for the handler's call."""

    options: Mapping[str, Any]
    """The stage's `options` in the pipeline file."""

    def __init__(
        self,
        job: _core.Job,
        options: Mapping[str, Any],
        pause: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`pause` is for a call on an event loop. It returns once the outputs are being read."""
        self._job = job
        self._pause = pause
        self._open = True
        self._unsent: Exception | None = None
        self.options = options

    @property
    def id(self) -> str:
        """The client's id for it, or one that the gateway made."""
        return self._job.id()

    @property
    def traceparent(self) -> str:
        """The W3C traceparent for the handler's own spans. It may be empty."""
        return self._job.traceparent()

    @property
    def replica(self) -> int:
        """This worker's index among its stage's replicas."""
        return self._job.replica()

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        """The client's parameters."""
        parameters: dict[str, Any] = json.loads(self._job.parameters())
        return parameters

    @property
    def remaining(self) -> float:
        """Seconds until the deadline."""
        return self._job.remaining()

    @property
    def cancelled(self) -> bool:
        """Whether the client has gone, the deadline has passed, or another stage has failed."""
        return self._job.cancelled()

    def wait_cancelled(self, seconds: float) -> bool:
        """Sleeps until that, for at most this long. Returns whether it has come."""
        return self._job.wait_cancelled(seconds)

    @property
    def state(self) -> dict[str, Any]:
        """The handler's, from the request's first message until its end or its cancel."""
        return self._during_call().state()

    def emit(
        self,
        tensors: Mapping[str, Any],
        meta: bytes = b"",
        stream: object = None,
        to: str | None = None,
    ) -> None:
        """Sends a message on, as yielding it does, or only `to` that stage or "$client".

        If this raises, the request fails. Several threads may call it at once. The messages of each
        keep their order. On an event loop it does not wait for a slow receiver: see `emit_async`.
        """
        self._emit(tensors, meta, stream, to, self._pause is None or not _is_on_a_loop())

    async def emit_async(
        self,
        tensors: Mapping[str, Any],
        meta: bytes = b"",
        stream: object = None,
        to: str | None = None,
    ) -> None:
        """`emit` for an async handler. Other requests go on while it waits for a slow receiver."""
        # The copy comes before any await, or another request could change the tensors first.
        self._emit(tensors, meta, stream, to, self._pause is None)
        if self._pause and self._job.is_blocked():
            await self._pause()

    def _emit_list(self, outputs: list[Any]) -> None:
        """A list that a handler has returned. No other call may change it first, so none runs."""
        for output in outputs:
            if output is not None and not self.cancelled:
                may_wait = self._pause is None and self._job.is_far_behind()
                self._emit(*_outputs.split(output), None, None, may_wait)

    def _raise_unsent(self) -> None:
        """A request with a missing output fails, even if its handler has caught the error."""
        # The error's traceback holds the message, in a cycle through this request.
        error, self._unsent = self._unsent, None
        if error is not None:
            raise error

    def _emit(
        self,
        tensors: Mapping[str, Any],
        meta: bytes,
        stream: object,
        to: str | None,
        may_wait: bool,
    ) -> None:
        job = self._during_call()
        try:
            job.emit(_interop.with_strings(tensors), meta, stream, to or "", may_wait)
        except Exception as error:
            if isinstance(error, Error) and not isinstance(error, InvalidArgument):
                self._unsent = error
                raise
            # Not the client's fault, which InvalidArgument would say.
            self._unsent = Error(f"cannot emit: {error}")
            raise self._unsent from error

    def empty(self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: object) -> _core.Buffer:
        """`Endpoint.empty`, for an output that is not to be copied."""
        extents = shape if isinstance(shape, Iterable) else [shape]
        return self._during_call().empty([*map(operator.index, extents)], _dtypes.parse(dtype))

    def _during_call(self) -> _core.Job:
        if not self._open:
            raise Closed("the handler's call has returned, and its Request with it")
        return self._job
