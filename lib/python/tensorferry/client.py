"""A client for a gateway's own call, which takes tensors of any size and dtype.

It needs the `client` extra. A failed request raises `grpc.RpcError`, with its code and details.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import itertools
import json
import re
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from pathlib import Path
from typing import Any

from tensorferry import _core, _events, _interop
from tensorferry._core import Message
from tensorferry._stage import _outputs
from tensorferry.errors import Corrupt, InvalidArgument

try:
    import grpc
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
except ImportError as error:
    raise ImportError(
        "tensorferry.client needs the `client` extra of tensorferry-transport: "
        "pip install grpcio protobuf"
    ) from error

__all__ = ["AsyncClient", "Client"]

# One message, or any number: each a mapping of tensors, or (tensors, meta).
_Inputs = Mapping[str, Any] | Iterable[Any] | AsyncIterable[Any]

_PACKAGE = "tensorferry.gateway.v1"
_CHUNK_BYTES = 1 << 20
_OPTIONS = [("grpc.max_receive_message_length", -1)]
# A gRPC target on this machine, with or without a scheme and a port.
_LOOPBACK = re.compile(
    r"((dns|ipv4|ipv6):(///)?)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])(:\d+)?", re.IGNORECASE
)


@functools.cache
def _message_class(name: str) -> Any:
    # In a pool of its own, so that it cannot collide with code that the caller has generated.
    schema = Path(_core.__file__).with_name("gateway.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(schema).file[0])
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


def _frames(message: Any) -> Iterator[Any]:
    """One message as InferRequests. It checks the tensors now, and reads them as it advances."""
    try:
        tensors, meta = _outputs.split(message)
    except TypeError as error:
        raise InvalidArgument(str(error)) from None
    chunker = _core.Chunker(_interop.with_strings(tensors))
    described = [
        {"name": name, "dtype_code": c, "dtype_bits": b, "dtype_lanes": n, "shape": shape}
        for name, (c, b, n), shape in chunker.header()
    ]
    frame = _message_class("InferRequest")
    first = frame(header={"tensors": described, "meta": meta})

    def read() -> Iterator[Any]:
        first.chunk = chunker.read(_CHUNK_BYTES)
        yield first
        while chunk := chunker.read(_CHUNK_BYTES):
            yield frame(chunk=chunk)

    return read()


async def _as_async(messages: Any) -> AsyncIterator[Any]:
    """A plain iterable may block, so it is read on a thread."""
    if isinstance(messages, AsyncIterable):
        async for message in messages:
            yield message
    elif not isinstance(messages, tuple):
        each, end = iter(messages), object()
        while (message := await asyncio.to_thread(next, each, end)) is not end:
            yield message


class _Request:
    """What a call sends."""

    def __init__(
        self,
        pipeline: str,
        inputs: Any,
        *,
        request_id: str = "",
        parameters: Mapping[str, Any] | None = None,
        meta: bytes = b"",
        traceparent: str | None = None,
        timeout: float | None = None,
        session: str = "",
        priority: int = 0,
    ) -> None:
        if not 0 <= priority < 2**64:
            raise InvalidArgument(f"a priority is 1 or more, or 0 for the last, and not {priority}")
        try:
            parameters_json = json.dumps(dict(parameters or {}))
        except RecursionError:
            raise InvalidArgument("the parameters may be nested 100 deep") from None
        if isinstance(inputs, tuple) and _outputs.is_one_message(inputs) and not meta:
            inputs, meta = inputs
        is_one = hasattr(inputs, "items")
        if not is_one and (meta or not isinstance(inputs, Iterable | AsyncIterable)):
            raise InvalidArgument(
                "give a mapping of tensors, or an iterable of mappings or of (tensors, meta)"
            )
        self.start = _message_class("InferRequest")(
            pipeline=pipeline,
            request_id=request_id,
            parameters=parameters_json,
            session=session,
            priority=priority,
            streams_input=not is_one,
        )
        self.headers = [("traceparent", traceparent)] if traceparent else []
        self.timeout = timeout
        # What the caller's iterable has raised. gRPC would only log it.
        self.error: BaseException | None = None
        self._ready: Iterator[Any] = _frames((dict(inputs.items()), meta)) if is_one else iter(())
        self._later: Any = () if is_one else inputs
        if isinstance(inputs, list | tuple):
            self._ready, self._later = itertools.chain(*map(_frames, inputs)), ()

    def with_inputs_copied(self) -> _Request:
        """For a call that returns before it has sent them. Each chunk is freed once it is sent."""
        frames = collections.deque(self._ready)
        self._ready = (frames.popleft() for _ in range(len(frames)))
        return self

    def _first_frames(self) -> Iterator[Any]:
        first = next(self._ready, type(self.start)())
        first.MergeFrom(self.start)
        return itertools.chain([first], self._ready)

    def frames(self) -> Iterator[Any]:
        yield from self._first_frames()
        try:
            for message in self._later:
                yield from _frames(message)
        except Exception as error:
            self.error = error
            raise

    async def async_frames(self) -> AsyncIterator[Any]:
        for frame in self._first_frames():
            yield frame
        try:
            async for message in _as_async(self._later):
                for frame in _frames(message):
                    yield frame
        except Exception as error:
            self.error = error
            raise

    @contextlib.contextmanager
    def raising_own_error(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, asyncio.CancelledError):
            if self.error is not None:
                raise self.error from None
            raise


class _Responses:
    """Puts messages together from chunks."""

    def __init__(self, request_id: str) -> None:
        self._request_id = request_id
        self._partial: _core.Assembler | None = None

    def take(self, response: Any) -> Message | None:
        if response.HasField("header"):
            self.check_whole()
            header: Any = [
                (t.name, (t.dtype_code, t.dtype_bits, t.dtype_lanes or 1), list(t.shape))
                for t in response.header.tensors
            ]
            self._partial = _core.Assembler(
                header, self._request_id, response.header.meta, response.header.stage
            )
        if self._partial is None:
            raise Corrupt("the gateway has sent a chunk of no message")
        if message := self._partial.write(response.chunk):
            self._partial = None
        return message

    def check_whole(self) -> None:
        if self._partial is not None:
            raise Corrupt("the gateway has left a message unfinished")


def _only(messages: list[Message], pipeline: str) -> Message:
    if len(messages) != 1:
        count = "several messages" if messages else "no message, or skipped its last stage"
        raise InvalidArgument(f"the pipeline {pipeline!r} emitted {count}. Use stream()")
    return messages[0]


class _Base:
    _api: Any

    def __init__(
        self,
        address: str = "127.0.0.1:8001",
        credentials: Any = None,
        token: str | None = None,
        options: Mapping[str, int | str] | Iterable[tuple[str, int | str]] = (),
    ) -> None:
        """Connects when first used.

        Args:
            address: The gateway's HOST:PORT.
            credentials: For TLS, from `grpc.ssl_channel_credentials`.
            token: The gateway's bearer token.
            options: gRPC's channel options, which override the client's own.
        """
        _events.start()
        chosen: dict[str, int | str] = dict(_OPTIONS)
        if _LOOPBACK.fullmatch(address):
            # gRPC would ask the environment's proxy for it, which has another loopback.
            chosen["grpc.enable_http_proxy"] = 0
        chosen.update(options)
        if credentials is None:
            self._channel = self._api.insecure_channel(address, list(chosen.items()))
        else:
            self._channel = self._api.secure_channel(address, credentials, list(chosen.items()))
        self._headers = [("authorization", f"Bearer {token.strip()}")] if token else []
        self._infer = self._channel.stream_stream(
            f"/{_PACKAGE}.GatewayService/Infer",
            _message_class("InferRequest").SerializeToString,
            _message_class("InferResponse").FromString,
        )

    def _start(self, request: _Request, frames: object) -> tuple[Any, _Responses]:
        headers = self._headers + request.headers
        call = self._infer(frames, timeout=request.timeout, metadata=headers)
        return call, _Responses(request.start.request_id)


class Client(_Base):
    """A connection to a gateway, for any number of threads."""

    _api = grpc

    def stream(
        self, pipeline: str, tensors: _Inputs, **options: Any
    ) -> Generator[Message, None, None]:
        """Starts a request, and returns a generator of the messages that the pipeline emits.

        `tensors` is one message or a list of them, which are copied before it returns. Any other
        iterable is read on another thread, while outputs already come. Closing or dropping the
        generator cancels the request. Options: `request_id`, `parameters` (anything that is JSON),
        `meta`, `traceparent`, `timeout` in seconds, `session` and `priority`.
        """
        return self._stream(_Request(pipeline, tensors, **options).with_inputs_copied())

    def infer(self, pipeline: str, tensors: _Inputs, **options: Any) -> Message:
        """As `stream`, for a pipeline that emits one message. It reads the tensors in place."""
        with contextlib.closing(self._stream(_Request(pipeline, tensors, **options))) as stream:
            return _only(list(itertools.islice(stream, 2)), pipeline)

    def _stream(self, request: _Request) -> Generator[Message, None, None]:
        def run() -> Generator[Any, None, None]:
            call, responses = self._start(request, request.frames())
            try:
                yield None
                with request.raising_own_error():
                    for response in call:
                        if message := responses.take(response):
                            yield message
                responses.check_whole()
            finally:
                call.cancel()

        # A generator runs nothing before its first step, and not even `finally` when it is closed.
        stream = run()
        next(stream)
        return stream

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """The same for asyncio. Make it inside the loop that uses it."""

    _api = grpc.aio

    def stream(
        self, pipeline: str, tensors: _Inputs, **options: Any
    ) -> AsyncGenerator[Message, None]:
        return self._stream(_Request(pipeline, tensors, **options).with_inputs_copied())

    def infer(
        self, pipeline: str, tensors: _Inputs, **options: Any
    ) -> Coroutine[Any, Any, Message]:
        """Copies the tensors now, and returns a coroutine that makes the request."""
        return self._infer_one(_Request(pipeline, tensors, **options).with_inputs_copied())

    async def _infer_one(self, request: _Request) -> Message:
        messages = []
        async with contextlib.aclosing(self._stream(request)) as stream:
            async for message in stream:
                messages.append(message)
                if len(messages) == 2:
                    break
        return _only(messages, request.start.pipeline)

    def _stream(self, request: _Request) -> AsyncGenerator[Message, None]:
        async def run() -> AsyncGenerator[Any, None]:
            call, responses = self._start(request, request.async_frames())
            try:
                yield None
                with request.raising_own_error():
                    async for response in call:
                        if message := responses.take(response):
                            yield message
                responses.check_whole()
            finally:
                call.cancel()

        # As in Client. The first step awaits nothing, so it can be taken outside a coroutine.
        stream = run()
        with contextlib.suppress(StopIteration):
            stream.asend(None).send(None)
        return stream

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
