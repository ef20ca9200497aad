"""Takes dataclasses and named tuples apart, and puts them together without their constructors."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import types
from typing import Any, NamedTuple

from tensorferry.errors import InvalidArgument

_HEAP_TYPE = 1 << 9  # In the __flags__ of every class that is written in Python.


class Record(NamedTuple):
    fields: dict[str, Any]
    attributes: dict[str, Any]  # What the instance holds beyond its fields.
    items: list[tuple[Any, Any]] | None  # If it is also a dict, as a Hugging Face output is.


class _Layout(NamedTuple):
    fields: list[str] | None  # None if the class is no record, or has state that is out of reach.
    computed: frozenset[str]  # Fields behind a descriptor, which may store something else.
    slots: dict[str, types.MemberDescriptorType]
    base: Any  # The nearest built-in class.


@functools.lru_cache(maxsize=256)
def _layout(kind: Any) -> _Layout:
    slots = {
        name: member
        for owner in reversed(kind.__mro__)
        if "__slots__" in vars(owner)
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    base = next(owner for owner in kind.__mro__ if not owner.__flags__ & _HEAP_TYPE)
    if issubclass(kind, collections.OrderedDict):
        base = collections.OrderedDict
    if base is tuple and hasattr(kind, "_fields"):
        return _Layout(list(kind._fields), frozenset(), slots, base)
    if base not in (object, dict, collections.OrderedDict) or not dataclasses.is_dataclass(kind):
        return _Layout(None, frozenset(), slots, base)
    fields = [field.name for field in dataclasses.fields(kind)]
    computed = frozenset(
        name
        for name in fields
        if name not in slots and inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
    )
    return _Layout(fields, computed, slots, base)


def field_names(kind: Any) -> list[str] | None:
    return _layout(kind).fields


def state_of(value: Any) -> dict[str, Any]:
    """What is in an instance's __dict__ and its slots."""
    kind: Any = type(value)
    state = dict(getattr(value, "__dict__", ()))
    state.pop("__orig_class__", None)  # Left by `Box[int](...)`, and only of use to type checks.
    for name, slot in _layout(kind).slots.items():
        with contextlib.suppress(AttributeError):
            state[name] = slot.__get__(value)
    return state


def take_apart(value: Any) -> Record | None:
    """None for anything but a whole record."""
    kind: Any = type(value)
    layout = _layout(kind)
    if layout.fields is None:
        return None
    state = state_of(value)
    if layout.base is tuple:
        if tuple.__len__(value) != len(layout.fields):
            return None
        return Record(dict(zip(layout.fields, tuple.__iter__(value), strict=True)), state, None)
    try:
        fields = {name: getattr(value, name) for name in layout.fields}
    except AttributeError:  # A field has not been set.
        return None
    attributes = {k: v for k, v in state.items() if k not in fields or k in layout.computed}
    items = None if layout.base is object else list(layout.base.items(value))
    return Record(fields, attributes, items)


def put_together(kind: Any, record: Record) -> object:
    """The values have been through __post_init__ once already, so it does not run again."""
    layout = _layout(kind)
    try:
        if layout.base is tuple:
            value = tuple.__new__(kind, record.fields.values())
        elif layout.base is not object and record.items is None:
            return kind(**record.fields)  # The sender gave no items, and so this makes them.
        else:
            value = layout.base.__new__(kind)
            for name, field in record.fields.items():
                object.__setattr__(value, name, field)
        # Not by setattr, with which a message could call any property's setter, or set __class__.
        for name, attribute in record.attributes.items():
            if name in layout.slots:
                layout.slots[name].__set__(value, attribute)
            else:
                vars(value)[name] = attribute
        for key, item in record.items or ():
            layout.base.__setitem__(value, key, item)
    except (AttributeError, TypeError) as error:
        raise InvalidArgument(f"cannot make the sender's {kind.__qualname__}: {error}") from error
    return value
