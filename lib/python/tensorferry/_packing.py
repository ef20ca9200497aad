"""Nested values as named tensors and JSON, with no pickle.

In the JSON, None, booleans, numbers and strings stand for themselves. Anything else is a list
whose first item says what it is.
"""

from __future__ import annotations

import base64
import collections
import enum
import json
import re
import sys
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from tensorferry import _pools, _records
from tensorferry._core import Buffer, Message, Tensor
from tensorferry._interop import Pages, Strings, import_torch
from tensorferry.errors import Corrupt, InvalidArgument

_FORMAT = "tensorferry.pack/1"
_MAX_META_BYTES = 16 << 20  # The most that a message carries.
_MAX_TENSORS = 65536
_MAX_PATH = 200
# More than a model has, so that a packed state_dict is still the model's own memory.
_MOST_UNPOOLED = 1024
_LONGEST_PLAIN_JSON = 64 << 10
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON reads one as one character.
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def pack(
    nested: object, default: Callable[[Any], object] | None = None
) -> tuple[dict[str, Any], bytes]:
    """Splits a nested value into the `tensors` and `meta` of a send or a put.

    It takes tensors, None, booleans, numbers, strings, bytes and enums, in dicts, lists, tuples,
    sets, named tuples and dataclasses. `default` is given any other leaf, and returns something
    that can be packed, or NotImplemented. Nothing is copied, except where there are many small
    tensors, which are stacked.
    """
    packer = _Packer(default)
    try:
        tree = packer.pack(nested, "")
        return packer.finish(), _to_meta(tree, packer.has_pools)
    except RecursionError:
        raise InvalidArgument(
            "cannot pack a value that holds itself, or is nested so deep"
        ) from None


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
    except RecursionError:
        raise InvalidArgument(
            f"the meta of {message!r} is nested too deep, or was not made by tensorferry.pack"
        ) from None
    except (ValueError, TypeError):
        version = tree = None
    if version != _FORMAT:
        raise InvalidArgument(f"the meta of {message!r} was not made by tensorferry.pack")
    try:
        return _Unpacker(message, hook, types, device).unpack(_inflated(message, tree))
    except RecursionError:
        raise InvalidArgument(f"{message!r} is nested too deep to unpack") from None


def _to_json(tree: object) -> bytes:
    try:
        return json.dumps(tree, separators=(",", ":")).encode()
    except ValueError as error:  # An integer has more digits than Python will write.
        raise InvalidArgument(f"cannot pack the value: {error}") from None


def _to_meta(tree: object, has_pools: bool) -> bytes:
    """The steps of a trajectory say the same over and over, which would outweigh their values."""
    meta = _to_json([_FORMAT, tree])
    if not has_pools or len(meta) <= _LONGEST_PLAIN_JSON:
        return meta
    if len(meta) > _MAX_META_BYTES:
        raise _too_large()
    return _to_json([_FORMAT, ["deflated", base64.b64encode(zlib.compress(meta)).decode()]])


def _inflated(message: Message, tree: object) -> object:
    match tree:
        case ["deflated", str(text)]:
            try:
                meta = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_META_BYTES)
                _, tree = json.loads(meta)
            except (TypeError, ValueError, zlib.error) as error:
                raise Corrupt(f"{message!r} has a malformed meta: {error}") from None
    return tree


def _too_large() -> InvalidArgument:
    return InvalidArgument(
        f"cannot pack a value whose meta is over {_MAX_META_BYTES >> 20} MiB. "
        "Large arrays and bytes travel as tensors, and do not count"
    )


def _refusal(value: object, path: str, why: str) -> InvalidArgument:
    kind = type(value)
    name = (
        kind.__qualname__
        if kind.__module__ == "builtins"
        else f"{kind.__module__}.{kind.__qualname__}"
    )
    if isinstance(value, np.ndarray):
        name += f" of {value.dtype}"
    return InvalidArgument(f"cannot pack the {name} at {path or 'the top'}. {why}")


class _Packer:
    def __init__(self, default: Callable[[Any], object] | None) -> None:
        self.tensors: dict[str, Any] = {}
        self.has_pools = False
        self._small: dict[Hashable, list[list[Any]]] = collections.defaultdict(
            list
        )  # Nodes, by form.
        self._by_memory: dict[Hashable, list[Any]] = {}
        self._default = default
        self._least_bytes = 0  # The JSON so far takes at least this many.
        # Each value, which keeps its id in use, its node, and the bytes that the node adds. A value
        # that is met again is written again, so a small one can stand for a vast JSON.
        self._packed: dict[int, tuple[object, object, int]] = {}

    def finish(self) -> dict[str, Any]:
        """Stacks the small tensors if there are many, and points their nodes at the stacks."""
        self.has_pools = sum(map(len, self._small.values())) > _MOST_UNPOOLED
        for number, nodes in enumerate(self._small.values() if self.has_pools else ()):
            family = nodes[0][1]
            leaves = [self.tensors.pop(name) for _, _, name in nodes]
            self.tensors[_pool_name(number)] = _pools.stack(family, leaves)
            for index, node in enumerate(nodes):
                node[:] = "pooled", family, number, index
        if len(self.tensors) > _MAX_TENSORS:
            name = list(self.tensors)[_MAX_TENSORS]
            why = f"A message holds {_MAX_TENSORS} tensors, so stack them"
            raise _refusal(self.tensors[name], name.split(":", 1)[-1], why)
        return self.tensors

    def pack(self, value: Any, path: str) -> object:
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            self._least_bytes += value.bit_length() // 4
            return value
        if kind is str or kind is np.str_:
            if not value.isascii() and _SURROGATE_PAIR.search(value):
                raise _refusal(value, path, "Its pair of surrogates would arrive as one character")
            self._count(len(value))
            return str(value)
        if known := self._packed.get(id(value)):
            self._count(known[2])
            return known[1]

        before = self._least_bytes
        path = path[-_MAX_PATH:]
        node: list[Any]
        if _COLLECTIONS.get(kind.__name__) is kind:
            self._count(2 * len(value))
            items = [self.pack(item, f"{path}[{i}]") for i, item in enumerate(value)]
            node = [kind.__name__, items]
        elif kind is complex:
            node = ["complex", value.real, value.imag]
        elif kind.__module__ == "torch" and kind.__name__ in ("Size", "dtype"):
            node = (
                ["size", list(value)]
                if kind.__name__ == "Size"
                else ["dtype", str(value).removeprefix("torch.")]
            )
        elif isinstance(value, enum.Enum):
            node = ["enum", kind.__module__, kind.__qualname__, self.pack(value.value, path)]
        elif (record := _records.take_apart(value)) is not None:
            fields = {k: self.pack(v, f"{path}.{k}") for k, v in record.fields.items()}
            node = ["record", kind.__module__, kind.__qualname__, fields]
            self._count(len(kind.__qualname__) + sum(map(len, fields)))
            if record.attributes or record.items is not None:
                node += self._beyond_fields(record, path)
        elif isinstance(value, Mapping):
            self._count(4 * len(value))
            pairs = [[self.pack(k, path), self.pack(v, f"{path}[{k!r}]")] for k, v in value.items()]
            node = ["dict", pairs]
        else:
            node = self._leaf(value, path)
        self._count(len(node[0]))
        self._packed[id(value)] = value, node, self._least_bytes - before
        return node

    def _count(self, size: int) -> None:
        self._least_bytes += size
        if self._least_bytes > _MAX_META_BYTES:
            raise _too_large()

    def _beyond_fields(self, record: _records.Record, path: str) -> list[object]:
        attributes = {k: self.pack(v, f"{path}.{k}") for k, v in record.attributes.items()}
        self._count(sum(map(len, attributes)))
        if record.items is None:
            return [attributes, None]
        # An item that is the field of the same name is written as its key alone.
        items = [
            [key]
            if key in record.fields and record.fields[key] is item
            else [self.pack(key, path), self.pack(item, f"{path}[{key!r}]")]
            for key, item in record.items
        ]
        return [attributes, items]

    def _leaf(self, value: Any, path: str) -> list[Any]:
        if family := _family(value):
            memory = _pools.memory_of(value) if family == "torch" else None
            node = self._by_memory.get(memory) or self._tensor(value, family, path)
            if memory:
                self._by_memory[memory] = node
            return node
        replacement = NotImplemented if self._default is None else self._default(value)
        if replacement is NotImplemented:
            raise _refusal(value, path, "Give `default`, to turn it into something that can be")
        return ["hooked", self.pack(replacement, path)]

    def _tensor(self, value: Any, family: str, path: str) -> list[Any]:
        name = f"{len(self.tensors)}:{path}"
        self.tensors[name] = value
        node = ["tensor", family, name]
        if (form := _pools.form_of(value, family)) is None:
            self._count(len(name))
        else:
            self._small[form].append(node)
        return node


def _pool_name(number: int) -> str:
    return f"pool {number}"


def _family(value: Any) -> str | None:
    """What a leaf that travels as a tensor comes back as. None if it is more than its elements."""
    torch = sys.modules.get("torch")
    plain: tuple[type, ...]
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "OSUMm" or value.dtype.names is not None:
            return None
        family = "numpy" if isinstance(value, np.ndarray) else "scalar"
        plain = np.ndarray, np.memmap, value.dtype.type
    elif torch is not None and isinstance(value, torch.Tensor):
        family, plain = "torch", (torch.Tensor, torch.nn.Parameter)
    elif isinstance(value, bytes | bytearray):
        family, plain = "bytes" if isinstance(value, bytes) else "bytearray", (bytes, bytearray)
    else:
        is_ours = isinstance(value, Tensor | Buffer | Pages | Strings | memoryview)
        return "view" if is_ours or hasattr(value, "__dlpack__") else None
    return family if type(value) in plain or not _records.state_of(value) else None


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
        self._types = list(types)
        self._device = device
        self._leaves: dict[Hashable, Any] = {}

    def unpack(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["list" | "tuple" as kind, list(items)]:
                return _COLLECTIONS[kind](map(self.unpack, items))
            case ["set" | "frozenset" as kind, list(items)]:
                return self._whole(_COLLECTIONS[kind](map(self._key, items)), items)
            case ["dict", list(pairs)] if all(type(p) is list and len(p) == 2 for p in pairs):
                return self._whole({self._key(k): self.unpack(v) for k, v in pairs}, pairs)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["tensor", str(family), str(name)]:
                return self._tensor(family, name)
            case [
                "pooled",
                "numpy" | "scalar" | "torch" | "bytes" | "bytearray" as family,
                int(number),
                int(index),
            ]:
                return self._pooled(family, _pool_name(number), index)
            case ["size", list(extents)] if all(type(extent) is int for extent in extents):
                return import_torch().Size(extents)
            case ["dtype", str(name)]:
                torch = import_torch()
                if isinstance(dtype := vars(torch).get(name), torch.dtype):
                    return dtype
                raise InvalidArgument(f"this torch has no dtype {name!r}")
            case ["record", str(module), str(name), dict(fields)]:
                return self._record(self._find(module, name), fields, {}, None)
            case ["record", str(module), str(name), dict(fields), dict(attributes), items]:
                return self._record(self._find(module, name), fields, attributes, items)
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

    def _whole(self, collection: Any, nodes: list[Any]) -> Any:
        if len(collection) != len(nodes):
            raise InvalidArgument(f"{self._message!r} has keys that are equal once unpacked")
        return collection

    def _key(self, node: Any) -> Any:
        key = self.unpack(node)
        try:
            hash(key)
        except TypeError:
            raise self._malformed(node) from None
        return key

    def _tensor(self, family: str, name: str) -> Any:
        if name not in self._message:
            raise InvalidArgument(
                f"cannot unpack {self._message!r} without its tensor {name!r}. A get with `select` "
                "or `into` leaves tensors out, so get them all, or read the message by name"
            )
        if name not in self._leaves:
            self._leaves[name] = self._leaf(family, self._message[name])
        return self._leaves[name]

    def _pooled(self, family: str, name: str, index: int) -> object:
        if (name, index) not in self._leaves:
            stacked = self._tensor("torch" if family == "torch" else "numpy", name)
            if not stacked.ndim or not 0 <= index < len(stacked):
                raise InvalidArgument(
                    f"cannot unpack {self._message!r}, which has only part of {name!r}"
                )
            self._leaves[name, index] = _pools.leaf_of(family, stacked, index)
        return self._leaves[name, index]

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
        if given := [kind for kind in self._types if kind.__qualname__ == name]:
            return next((kind for kind in given if kind.__module__ == module), given[-1])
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

    def _record(
        self, kind: type, nodes: dict[str, Any], attributes: dict[str, Any], items: Any
    ) -> object:
        names = _records.field_names(kind)
        if names is None or set(names) != set(nodes):
            raise InvalidArgument(
                f"the sender's {kind.__qualname__} has fields {list(nodes)}, and this one {names}"
            )
        fields = {name: self.unpack(nodes[name]) for name in names}
        if not isinstance(items, list | None):
            raise self._malformed(items)
        record = _records.Record(
            fields,
            {name: self.unpack(node) for name, node in attributes.items()},
            None if items is None else [self._item(item, fields) for item in items],
        )
        return _records.put_together(kind, record)

    def _item(self, node: Any, fields: dict[str, Any]) -> tuple[Any, Any]:
        match node:
            case [str(name)] if name in fields:
                return name, fields[name]
            case [key, value]:
                return self._key(key), self.unpack(value)
        raise self._malformed(node)
