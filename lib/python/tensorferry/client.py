"""A client for a gateway's own call, which takes tensors of any size and dtype.

It needs the `client` extra. A failed request raises `grpc.RpcError`, with its code and details.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorferry import _core, _events, _interop
from tensorferry._core import Message
from tensorferry.errors import Corrupt, InvalidArgument

try:
    import grpc
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
except ImportError as error:
    raise ImportError("tensorferry.client needs: pip install 'tensorferry[client]'") from error

__all__ = ["AsyncClient", "Client"]

_PACKAGE = "tensorferry.gateway.v1"
_CHUNK_BYTES = 1 << 20
_OPTIONS = [("grpc.max_receive_message_length", -1)]


@functools.cache
def _message_class(name: str) -> Any:
    # In a pool of its own, so that it cannot collide with code that the caller has generated.
    schema = Path(_core.__file__).with_name("gateway.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(schema).file[0])
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


def _requests(first: Any, chunker: _core.Chunker) -> Iterator[Any]:
    first.chunk = chunker.read(_CHUNK_BYTES)
    yield first
    while chunk := chunker.read(_CHUNK_BYTES):
        yield type(first)(chunk=chunk)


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
            self._partial = _core.Assembler(header, self._request_id, response.header.meta)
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
        count = "several messages" if messages else "no message"
        raise InvalidArgument(f"the pipeline {pipeline!r} emitted {count}. Use stream()")
    return messages[0]


class _Base:
    _api: Any

    def __init__(
        self, address: str = "127.0.0.1:8001", credentials: Any = None, token: str | None = None
    ) -> None:
        """Connects when first used.

        Args:
            address: The gateway's HOST:PORT.
            credentials: For TLS, from `grpc.ssl_channel_credentials`.
            token: The gateway's bearer token.
        """
        _events.start()
        if credentials is None:
            self._channel = self._api.insecure_channel(address, _OPTIONS)
        else:
            self._channel = self._api.secure_channel(address, credentials, _OPTIONS)
        self._headers = [("authorization", f"Bearer {token.strip()}")] if token else []
        self._infer = self._channel.stream_stream(
            f"/{_PACKAGE}.GatewayService/Infer",
            _message_class("InferRequest").SerializeToString,
            _message_class("InferResponse").FromString,
        )

    def _start(
        self,
        pipeline: str,
        tensors: Mapping[str, Any],
        *,
        request_id: str = "",
        parameters: Mapping[str, Any] | None = None,
        meta: bytes = b"",
        traceparent: str | None = None,
        timeout: float | None = None,
    ) -> tuple[Any, _Responses]:
        chunker = _core.Chunker(_interop.with_strings(tensors))
        described = [
            {"name": name, "dtype_code": c, "dtype_bits": b, "dtype_lanes": n, "shape": shape}
            for name, (c, b, n), shape in chunker.header()
        ]
        first = _message_class("InferRequest")(
            pipeline=pipeline,
            request_id=request_id,
            parameters=json.dumps(dict(parameters or {})),
            header={"tensors": described, "meta": meta},
        )
        headers = self._headers + ([("traceparent", traceparent)] if traceparent else [])
        call = self._infer(_requests(first, chunker), timeout=timeout, metadata=headers)
        return call, _Responses(request_id)


class Client(_Base):
    """A connection to a gateway, for any number of threads."""

    _api = grpc

    def stream(
        self, pipeline: str, tensors: Mapping[str, Any], **options: Any
    ) -> Generator[Message, None, None]:
        """Yields each message that the pipeline emits. Closing the generator cancels the request.

        The tensors are read while it runs. Options: `request_id`, `parameters` (anything that is
        JSON), `meta`, `traceparent`, and `timeout` in seconds.
        """
        call, responses = self._start(pipeline, tensors, **options)
        try:
            for response in call:
                if message := responses.take(response):
                    yield message
            responses.check_whole()
        finally:
            call.cancel()

    def infer(self, pipeline: str, tensors: Mapping[str, Any], **options: Any) -> Message:
        """As `stream`, for a pipeline that emits one message."""
        return _only(list(itertools.islice(self.stream(pipeline, tensors, **options), 2)), pipeline)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """The same for asyncio. Make it inside the loop that uses it."""

    _api = grpc.aio

    async def stream(
        self, pipeline: str, tensors: Mapping[str, Any], **options: Any
    ) -> AsyncGenerator[Message, None]:
        call, responses = self._start(pipeline, tensors, **options)
        try:
            async for response in call:
                if message := responses.take(response):
                    yield message
            responses.check_whole()
        finally:
            call.cancel()

    async def infer(self, pipeline: str, tensors: Mapping[str, Any], **options: Any) -> Message:
        messages = []
        async with contextlib.aclosing(self.stream(pipeline, tensors, **options)) as stream:
            async for message in stream:
                messages.append(message)
                if len(messages) == 2:
                    break
        return _only(messages, pipeline)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
