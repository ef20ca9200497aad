"""Nested values as named tensors and JSON, with no pickle.

In the JSON, None, booleans, numbers and strings stand for themselves. Anything else is a list
whose first item says what it is.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensorferry._core import Buffer, Message, Tensor
from tensorferry._interop import Pages
from tensorferry.errors import Corrupt, InvalidArgument

_FORMAT = "tensorferry.pack/1"
_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def pack(
    nested: object, default: Callable[[Any], object] | None = None
) -> tuple[dict[str, Any], bytes]:
    """Splits a nested value into the `tensors` and `meta` of a send or a put. Nothing is copied.

    It takes tensors, None, booleans, numbers, strings, bytes and enums, in dicts, lists, tuples,
    sets, named tuples and dataclasses. `default` is given any other leaf, and returns something
    that can be packed, or NotImplemented.
    """
    packer = _Packer(default)
    try:
        tree = packer.pack(nested, "")
    except RecursionError:
        raise InvalidArgument(
            "cannot pack a value that holds itself, or is nested so deep"
        ) from None
    return packer.tensors, json.dumps([_FORMAT, tree], separators=(",", ":")).encode()


def unpack(
    message: Message,
    hook: Callable[[Any], object] | None = None,
    types: Iterable[type] = (),
    device: Any = None,
) -> Any:
    """Rebuilds what `pack` split. NumPy and torch leaves are as from `numpy()` and `torch()`.

    Args:
        hook: Is given each value that `default` returned, and makes the leaf from it again.
        types: Classes to use, by their names. Others are looked for in modules that this process
            has imported already. Nothing is imported.
        device: Where torch's tensors go. None leaves them in host memory.
    """
    try:
        version, tree = json.loads(message.meta)
    except (ValueError, TypeError, RecursionError):
        version = tree = None
    if version != _FORMAT:
        raise InvalidArgument(f"the meta of {message!r} was not made by tensorferry.pack")
    try:
        return _Unpacker(message, hook, types, device).unpack(tree)
    except RecursionError:
        raise Corrupt(f"{message!r} is nested too deep") from None


def _field_names(kind: type) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields) if issubclass(kind, tuple) and hasattr(kind, "_fields") else None


class _Packer:
    def __init__(self, default: Callable[[Any], object] | None) -> None:
        self.tensors: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._default = default

    def pack(self, value: Any, path: str) -> object:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if _COLLECTIONS.get(kind.__name__) is kind:
            return [
                kind.__name__,
                [self.pack(item, f"{path}[{i}]") for i, item in enumerate(value)],
            ]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if isinstance(value, enum.Enum):
            return ["enum", kind.__module__, kind.__qualname__, self.pack(value.value, path)]
        if (names := _field_names(kind)) is not None:
            fields = {name: self.pack(getattr(value, name), f"{path}.{name}") for name in names}
            return ["record", kind.__module__, kind.__qualname__, fields]
        if isinstance(value, Mapping):
            pairs = [[self.pack(k, path), self.pack(v, f"{path}[{k!r}]")] for k, v in value.items()]
            return ["dict", pairs]
        return self._leaf(value, path)

    def _leaf(self, value: Any, path: str) -> object:
        if family := _family(value):
            if id(value) not in self._names:
                self._names[id(value)] = name = f"{len(self.tensors)}:{path[-200:]}"
                self.tensors[name] = value
            return ["tensor", family, self._names[id(value)]]
        if isinstance(value, np.str_):
            return str(value)
        replacement = NotImplemented if self._default is None else self._default(value)
        if replacement is NotImplemented:
            raise InvalidArgument(
                f"cannot pack the {type(value).__name__} at {path or 'the top'}. "
                "Give `default`, to turn it into something that can be"
            )
        return ["hooked", self.pack(replacement, path)]


def _family(value: Any) -> str | None:
    """What a leaf that travels as a tensor comes back as."""
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "OSUMm" or value.dtype.names is not None:
            return None
        return "numpy" if isinstance(value, np.ndarray) else "scalar"
    if torch is not None and isinstance(value, torch.Tensor):
        return "torch"
    if isinstance(value, bytes | bytearray):
        return "bytes" if isinstance(value, bytes) else "bytearray"
    is_other = isinstance(value, Tensor | Buffer | Pages | memoryview) or hasattr(
        value, "__dlpack__"
    )
    return "view" if is_other else None


class _Unpacker:
    def __init__(
        self,
        message: Message,
        hook: Callable[[Any], object] | None,
        types: Iterable[type],
        device: Any,
    ) -> None:
        self._message = message
        self._hook = hook
        self._types = {kind.__qualname__: kind for kind in types}
        self._device = device
        self._leaves: dict[str, object] = {}

    def unpack(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["list" | "tuple" as kind, list(items)]:
                return _COLLECTIONS[kind](map(self.unpack, items))
            case ["set" | "frozenset" as kind, list(items)]:
                return _COLLECTIONS[kind](map(self._key, items))
            case ["dict", list(pairs)] if all(type(p) is list and len(p) == 2 for p in pairs):
                return {self._key(key): self.unpack(value) for key, value in pairs}
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["tensor", str(family), str(name)] if name in self._message:
                if name not in self._leaves:
                    self._leaves[name] = self._leaf(family, self._message[name])
                return self._leaves[name]
            case ["record", str(module), str(name), dict(fields)]:
                return self._record(self._find(module, name), fields)
            case ["enum", str(module), str(name), value]:
                return self._member(self._find(module, name), self.unpack(value))
            case ["hooked", value]:
                if self._hook is None:
                    raise InvalidArgument(
                        f"{self._message!r} was packed with `default`: give `hook`"
                    )
                return self._hook(self.unpack(value))
        raise self._malformed(node)

    def _malformed(self, node: object) -> Corrupt:
        return Corrupt(f"{self._message!r} has a malformed part: {node!r:.200}")

    def _key(self, node: Any) -> Any:
        key = self.unpack(node)
        try:
            hash(key)
        except TypeError:
            raise self._malformed(node) from None
        return key

    def _leaf(self, family: str, tensor: Tensor) -> object:
        match family:
            case "numpy":
                return tensor.numpy()
            case "scalar":
                return tensor.numpy()[()]
            case "torch":
                return tensor.torch(self._device)
            case "bytes":
                return tensor.raw().tobytes()
            case "bytearray":
                return bytearray(tensor.raw().data)
            case "view":
                return tensor
        raise self._malformed(family)

    def _find(self, module: str, name: str) -> type:
        if name in self._types:
            return self._types[name]
        # getattr could set off a module's lazy imports.
        found: object = sys.modules.get("__main__" if module == "__mp_main__" else module)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if not isinstance(found, type):
            raise InvalidArgument(
                f"cannot unpack a {name!r} of {module!r}. Import that first, or give it in `types`"
            )
        return found

    def _member(self, kind: type, value: object) -> object:
        try:
            if issubclass(kind, enum.Enum):
                return kind(value)
        except ValueError:
            pass
        raise InvalidArgument(f"here, {kind.__qualname__} is not an enum with {value!r:.200}")

    def _record(self, kind: Any, nodes: dict[str, Any]) -> object:
        names = _field_names(kind)
        if names is None or set(names) != set(nodes):
            raise InvalidArgument(
                f"the sender's {kind.__qualname__} has fields {list(nodes)}, and this one {names}"
            )
        fields = {name: self.unpack(nodes[name]) for name in names}
        if issubclass(kind, tuple):
            return tuple.__new__(kind, fields.values())
        if issubclass(kind, dict):  # As the outputs of Hugging Face models are.
            return kind(**fields)
        # The values have been through __post_init__ once already.
        record = object.__new__(kind)
        for name, value in fields.items():
            object.__setattr__(record, name, value)
        return record
