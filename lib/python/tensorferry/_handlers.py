"""Loads a stage's `module:function`, and calls it."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from tensorferry._core import Message
from tensorferry._request import Request
from tensorferry.errors import ConfigError


class Handler:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        target = _find(name)
        self._end = None
        if inspect.isclass(target):
            try:
                inspect.signature(target).bind(**options)
            except TypeError as error:
                raise ConfigError(f"the stage's options do not fit {name}: {error}") from None
            target = target(**options)
            self._end = getattr(target, "end", None)
        self._call = target
        self._takes_request = _takes_request(name, target)

    def handle(self, message: Message | None, request: Request) -> None:
        """A message of the request, or with None its end."""
        if message is not None:
            result = self._call(message, request) if self._takes_request else self._call(message)
        else:
            result = self._end(request) if self._end else None
        if not isinstance(result, Iterator | list):
            _emit(result, request)
            return
        is_generator = isinstance(result, Generator)
        with contextlib.closing(result) if is_generator else contextlib.nullcontext():  # type: ignore[type-var]
            for output in result:
                if request.cancelled:
                    return
                _emit(output, request)


def _find(name: str) -> Any:
    module_name, _, path = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"cannot load {name}: {error}") from None
    try:
        return operator.attrgetter(path)(module)
    except AttributeError as error:
        raise ConfigError(f"cannot load {name}: {error}") from None


def _takes_request(name: str, target: Callable[..., object]) -> bool:
    if callable(target):
        for call in (target, type(target).__call__):
            if inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call):
                raise ConfigError(f"{name} is async. Handlers run on threads: see `concurrency`")
        for count in (2, 1):
            with contextlib.suppress(TypeError):
                inspect.signature(target).bind(*range(count))
                return count == 2
    raise ConfigError(f"{name} must be callable with (message) or (message, request)")


def _emit(output: Any, request: Request) -> None:
    match output:
        case None:
            pass
        case Message():
            request.emit(output, output.meta)
        case Mapping():
            request.emit(output)
        case (Mapping() as tensors, meta):
            request.emit(tensors, meta)
        case _:
            raise TypeError(
                "a handler gives a mapping of tensors, (tensors, meta) or None, "
                f"and not a {type(output).__name__}"
            )
