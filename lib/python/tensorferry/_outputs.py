"""What a handler's call gives, as messages."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from typing import Any

from tensorferry._core import Message


def outputs(result: Any) -> Generator[Any, None, None]:
    """One at a time. What a generator returns comes after its yields."""
    if isinstance(result, Generator):
        yield from outputs((yield from result))
    elif isinstance(result, Iterator | list):
        # Not `yield from`, which would close a shared iterator.
        for output in result:
            yield output
            del output
    elif isinstance(result, BaseException):
        raise result
    elif result is not None:
        yield result


async def async_outputs(result: Any) -> AsyncGenerator[Any, None]:
    """The same for an async handler, whose result may be a coroutine or an async iterator too."""
    if inspect.isawaitable(result):
        result = await result
    if not isinstance(result, AsyncIterator):
        with contextlib.closing(outputs(result)) as each:
            for output in each:
                yield output
                del output
        return
    try:
        async for output in result:
            yield output
            del output
    finally:
        if isinstance(result, AsyncGenerator):
            await result.aclose()


def split(output: Any) -> tuple[Mapping[str, Any], bytes]:
    """A message's tensors and its meta."""
    match output:
        case Message():
            return output, output.meta
        case Mapping():
            return output, b""
        case (Mapping() as tensors, meta):
            return tensors, meta
    raise TypeError(
        f"a message is a mapping of tensors or (tensors, meta), and not a {type(output).__name__}"
    )
