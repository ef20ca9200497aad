"""Calls a stage's handler in a unit test or a debugger, with no worker and no gateway."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any

from tensorferry import _core, _events, _interop
from tensorferry._core import Message
from tensorferry._stage import _async_calls, _calls, _handlers, _outputs
from tensorferry._stage._request import Request

__all__ = ["call", "call_async"]


class _Run:
    """One request through a handler."""

    def __init__(self, target: Any, parameters: Any, options: Any, batch: bool) -> None:
        _events.start()
        name = getattr(target, "__name__", type(target).__name__)
        is_instance = not hasattr(target, "__name__")
        self.handler = _handlers.Handler(name, target, options or {}, is_instance)
        self._batch = batch
        self._local = _core.LocalCall(json.dumps(dict(parameters or {})))
        self.request = Request(self._local.job(), self.handler.options)

    def messages(self, given: Any) -> Iterable[Message]:
        for one in [given] if _outputs.is_one_message(given) else given:
            tensors, meta = _outputs.split(one)
            yield self._local.make_input(_interop.with_strings(tensors), meta)

    def start(self, message: Message) -> Any:
        if self._batch:
            return self.handler.call([message], [self.request])
        return self.handler.call(message, self.request)

    def own(self, result: Any) -> Any:
        return self.handler.check_batch(result, 1)[0] if self._batch else result

    def emit(self, result: Any) -> None:
        for _ in _calls.emit_all(self.request, lambda: result):
            pass

    def outputs(self, to: str | None) -> list[Message]:
        self.request._raise_unsent()
        return [one for one, named in self._local.take_outputs() if to is None or named in ("", to)]


def call(
    handler: Any,
    messages: Any,
    *,
    parameters: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    batch: bool = False,
    to: str | None = None,
) -> list[Message]:
    """Runs one request through a handler and its `end`, and returns what they emit.

    It raises what they raise, after the `cancel` hook. A handler that is not async runs on this
    thread.

    Args:
        handler: A function, a class, or an instance that several calls can share.
        messages: A mapping of tensors, or an iterable of mappings or of (tensors, meta).
        parameters: The client's.
        options: The stage's.
        batch: The stage has `batch`. Each message is then a batch of one.
        to: Leave out what is emitted to any other receiver.
    """
    if _handlers.is_async(handler):
        return asyncio.run(
            call_async(
                handler, messages, parameters=parameters, options=options, batch=batch, to=to
            )
        )
    run = _Run(handler, parameters, options, batch)
    if run.handler.on_thread_start:
        run.handler.on_thread_start()
    try:
        for message in run.messages(messages):
            run.emit(run.own(run.start(message)))
    except BaseException:
        run.handler.start("cancel", None, run.request)
        raise
    run.emit(run.handler.start("end", None, run.request))
    return run.outputs(to)


async def call_async(
    handler: Any,
    messages: Any,
    *,
    parameters: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    batch: bool = False,
    to: str | None = None,
) -> list[Message]:
    """`call` on the running loop, where several requests can meet in a `batched` function."""
    run = _Run(handler, parameters, options, batch)
    if run.handler.on_thread_start:
        await _async_calls.awaited(run.handler.on_thread_start())
    try:
        for message in run.messages(messages):
            result = run.own(await _async_calls.awaited(run.start(message)))
            await _async_calls.emit_all(run.request, result)
    except BaseException:
        await _async_calls.awaited(run.handler.start("cancel", None, run.request))
        raise
    await _async_calls.emit_all(run.request, run.handler.start("end", None, run.request))
    return run.outputs(to)
