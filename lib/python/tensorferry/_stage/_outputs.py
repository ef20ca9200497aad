"""What a handler's call gives, as messages."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Mapping
from typing import Any

from tensorferry._core import Message


def outputs(result: Any) -> Generator[Any, None, None]:
    """Each is a message, a list of them, or None. What a generator returns comes last."""
    if isinstance(result, Generator):
        yield from outputs((yield from result))
    elif isinstance(result, Iterator):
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


def is_one_message(value: Any) -> bool:
    """Rather than an iterable of them."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], bytes)
    return is_pair or hasattr(value, "items")


def forget_locals(results: Iterable[object]) -> None:
    """An exception's frames hold their messages, in a cycle that only the collector would end."""
    errors = [result for result in results if isinstance(result, BaseException)]
    seen = set()
    while errors:
        error = errors.pop()
        if id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            errors += [one for one in (error.__cause__, error.__context__) if one is not None]
