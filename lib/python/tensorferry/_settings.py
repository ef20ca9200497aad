"""From the `config` argument to the library's settings."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tensorferry.errors import ConfigError

Config: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None


def split(config: Config) -> tuple[str | None, dict[str, str]]:
    """The file to read, and the values by dotted key."""
    if config is None:
        return None, {}
    if not isinstance(config, Mapping):
        return os.fsdecode(config), {}
    settings: dict[str, str] = {}
    for key, text in _flatten(config, ""):
        if key in settings:
            raise ConfigError(f"{key!r} is set twice")
        settings[key] = text
    return None, settings


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield f"{prefix}{key}", ",".join(map(str, value))
        elif isinstance(value, bool):
            yield f"{prefix}{key}", str(value).lower()
        elif isinstance(value, float):
            yield f"{prefix}{key}", f"{value:.9f}".rstrip("0").rstrip(".")
        elif value is not None:
            yield f"{prefix}{key}", str(value)
