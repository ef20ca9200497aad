"""Loads a stage's `module:function`, and calls it."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorferry import _events
from tensorferry._core import Message
from tensorferry._stage._request import Request
from tensorferry.errors import ConfigError

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Handler:
    """A stage's function or class, with its arguments and hooks worked out."""

    def __init__(
        self, name: str, target: Any, options: Mapping[str, Any], is_instance: bool = False
    ) -> None:
        """`is_instance` says that the caller has made `target` from a handler's class."""
        self.name = name
        self.options = options
        self.is_async = is_async(target)
        self.end = self.cancel = self.health = self.close = self.on_thread_start = None
        has_hooks = inspect.isclass(target) or is_instance
        if inspect.isclass(target):
            try:
                inspect.signature(target).bind(**options)
            except TypeError as error:
                raise ConfigError(f"the stage's options do not fit {name}: {error}") from None
            target = target(**options)
            options = {}
        if has_hooks:
            self.end = self._hook(target, "end", "request")
            self.on_thread_start = self._hook(target, "on_thread_start")
            self.cancel = self._hook(target, "cancel", "request", is_optional=True)
            self.health = self._hook(target, "health", is_optional=True)
            self.close = self._hook(target, "close", is_optional=True)
        self.call = _bind(name, target, options)

    def _hook(
        self, instance: object, method: str, *arguments: str, is_optional: bool = False
    ) -> Callable[..., Any] | None:
        """With `is_optional`, a method that does not fit is taken to be for something else."""
        found = _method(instance, method)
        if found is None:
            return None
        problem = ""
        try:
            inspect.signature(found).bind(*arguments)
        except TypeError:
            problem = f"must be callable with ({', '.join(arguments)})"
        if is_async(found) and not self.is_async:
            problem = "can be async only if __call__ is"
        if not problem:
            return found
        if not is_optional:
            raise ConfigError(
                f"{self.name}.{method} {problem}, since the worker calls it. If it is for "
                "something else, rename it"
            )
        _events.logger.warning("%s.%s is not used as a hook: that %s", self.name, method, problem)
        return None

    def start(self, kind: str, message: Message | None, request: Request) -> Any:
        """Makes the call for a task of that kind."""
        if kind == "message":
            return self.call(message, request)
        hook = self.end if kind == "end" else self.cancel
        return hook(request) if hook else None

    def check_batch(self, results: object, count: int) -> Sequence[Any]:
        if not isinstance(results, list | tuple) or len(results) != count:
            given = len(results) if isinstance(results, list | tuple) else type(results).__name__
            raise TypeError(f"{self.name} must return a list of {count} results, and not {given}")
        return results


def is_async(target: Any) -> bool:
    """For a function, a class or an instance."""
    kind = target if inspect.isclass(target) else type(target)
    calls = (target, inspect.unwrap(target), inspect.unwrap(kind.__call__))
    return any(inspect.iscoroutinefunction(c) or inspect.isasyncgenfunction(c) for c in calls)


def find(name: str, directory: str) -> Any:
    module_name, _, path = name.partition(":")
    package = module_name.partition(".")[0]
    places = [directory] if os.environ.get("PYTHONSAFEPATH") else [directory, ""]
    sys.path[:0] = places
    try:
        _refuse_hidden(name, package, places)
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"cannot load {name}: {error}{_whereabouts(package)}") from None
    try:
        return operator.attrgetter(path)(module)
    except AttributeError as error:
        raise ConfigError(f"cannot load {name}: {error}{_whereabouts(module_name)}") from None


def _whereabouts(module_name: str) -> str:
    return f". Python found {sys.modules[module_name]!r}" if module_name in sys.modules else ""


def _refuse_hidden(name: str, package: str, places: list[str]) -> None:
    """A module that is built in, or already loaded, comes before any file of the same name."""
    own = importlib.machinery.PathFinder.find_spec(package, places)
    if own is None or own.origin is None:
        return
    found = importlib.util.find_spec(package)
    origin = found.origin if found else None
    if origin is None or os.path.realpath(origin) != os.path.realpath(own.origin):
        raise ConfigError(
            f"cannot load {name} from {own.origin}: Python already has a module {package!r} "
            f"({origin}). Rename yours"
        )


def _is_torch_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _method(instance: object, method: str) -> Callable[..., Any] | None:
    """An optional method. Data or a layer of the same name is not one, and does not hide one."""
    found: Any = getattr(instance, method, None)
    if not callable(found) or _is_torch_module(found):
        found = getattr(type(instance), method, None)
        if not inspect.isfunction(found):
            return None
        found = found.__get__(instance)
    call: Callable[..., Any] = found
    return call


def _asks_for_request(parameter: inspect.Parameter) -> bool:
    annotated = re.search(r"\bRequest\b", str(parameter.annotation))
    return parameter.name == "request" or annotated is not None


def _is_request_second(parameters: list[inspect.Parameter], options: Mapping[str, Any]) -> bool:
    if any(p.kind is p.VAR_POSITIONAL for p in parameters[:2]):
        return True
    if len(parameters) < 2 or parameters[1].kind not in _POSITIONAL:
        return False
    second = parameters[1]
    if _asks_for_request(second):
        return True
    has_value = second.default is not second.empty or second.name in options
    return not has_value and not any(map(_asks_for_request, parameters[2:]))


def _options_for(
    parameters: list[inspect.Parameter], rest: list[inspect.Parameter], options: Mapping[str, Any]
) -> dict[str, Any]:
    """The options that the handler takes. `rest` is its parameters after (message, request)."""
    names = {p.name for p in rest if p.kind not in _VARIADIC}
    # A decorator's (*args, **kwargs) does not say which options the function behind it takes.
    is_wrapper = any(p.kind is p.VAR_POSITIONAL for p in parameters[:2])
    if not is_wrapper and any(p.kind is p.VAR_KEYWORD for p in parameters):
        taken = {p.name for p in parameters if p.kind not in _VARIADIC}
        names |= {key for key in options if isinstance(key, str)} - taken
    return {key: value for key, value in options.items() if key in names}


def _bind(name: str, target: Any, options: Mapping[str, Any]) -> Callable[[Any, Any], Any]:
    """Decides, once, what each of the handler's parameters gets."""
    usage = f"{name} must be callable with (message) or (message, request)"
    if not callable(target):
        raise ConfigError(usage)
    signature = inspect.signature(target)
    if _is_torch_module(target) and list(signature.parameters) == ["args", "kwargs"]:
        signature = inspect.signature(target.forward)
    parameters = list(signature.parameters.values())
    count = 2 if _is_request_second(parameters, options) else 1
    rest = [p for i, p in enumerate(parameters) if i >= count or p.kind is p.KEYWORD_ONLY]
    request_names = [p.name for p in rest if p.kind not in _VARIADIC and _asks_for_request(p)]
    values = _options_for(parameters, rest, options)
    for request_name in request_names:
        values.pop(request_name, None)
    if count == 1 and not request_names and (unused := [k for k in options if k not in values]):
        _events.logger.warning("%s has no parameter for the options %s", name, unused)
    by_position = [p for p in rest if p.kind is p.POSITIONAL_ONLY]

    def apply(function: Callable[..., object], message: object, request: object) -> object:
        by_name = values | dict.fromkeys(request_names, request)
        arguments = [message, request][:count]
        for parameter in by_position:
            if parameter.name not in by_name and parameter.default is parameter.empty:
                break  # The check below reports it as missing.
            arguments.append(by_name.pop(parameter.name, parameter.default))
        return function(*arguments, **by_name)

    try:
        apply(signature.bind, None, None)
    except TypeError as error:
        raise ConfigError(f"{usage}, and the stage's options by name: {error}") from None
    return functools.partial(apply, target)
