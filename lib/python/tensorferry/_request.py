"""What a stage's handler is told of a request."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from tensorferry import _core, _dtypes, _interop
from tensorferry.errors import Closed, Error, InvalidArgument


class Request:
    """One request, as one stage sees it. `emit`, `empty` and `state` are for the handler's call."""

    options: Mapping[str, Any]
    """The stage's `options` in the pipeline file."""

    def __init__(self, job: _core.Job, options: Mapping[str, Any]) -> None:
        self._job = job
        self._open = True
        self._unsent: Exception | None = None
        self.options = options

    @property
    def id(self) -> str:
        """The client's id for it, or one that the gateway made."""
        return self._job.id()

    @property
    def traceparent(self) -> str:
        """The client's W3C traceparent. It may be empty."""
        return self._job.traceparent()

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

    def emit(self, tensors: Mapping[str, Any], meta: bytes = b"", stream: object = None) -> None:
        """Sends a message on, as yielding it does. If this raises, the request fails.

        Several threads may call it at once. The messages of each keep their order.
        """
        job = self._during_call()
        try:
            job.emit(_interop.with_strings(tensors), meta, stream)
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
