"""Results as values that strict JSON can hold, and back."""

import dataclasses
import functools
import math
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Any

_FLOAT32_MAX = 3.4028234663852886e38


def plain(value: Any) -> Any:
    """An infinity becomes the furthest float32, as SGLang sends it, and NaN becomes None."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(_FLOAT32_MAX, value)
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.repr)
        return {name: plain(getattr(value, name)) for name in names}
    return value


def restored(kind: Any, value: Any, path: str) -> Any:
    """Undo `plain` for a value of this type. Raise a ValueError that names the path of a misfit."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (type(value) is kind and kind is not float):
        return value
    if origin in (types.UnionType, typing.Union):
        return value if value is None and types.NoneType in inner else _one_of(inner, value, path)
    if kind is float and value is None:
        return math.nan
    if kind is float and type(value) in (int, float):
        if abs(value) >= _FLOAT32_MAX:
            return math.inf if value > 0 else -math.inf
        return float(value)
    if origin is list and isinstance(value, list):
        return [restored(inner[0], each, f"{path}[{at}]") for at, each in enumerate(value)]
    if origin is dict and isinstance(value, Mapping):
        return {
            _key(inner[0], key, path): restored(inner[1], each, f"{path}[{key!r}]")
            for key, each in value.items()
        }
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        fields = {}
        for name, hint, is_required in _fields(kind):
            if name in value:
                fields[name] = restored(hint, value[name], f"{path}.{name}")
            elif is_required:
                raise ValueError(f"{path} has no {name!r}")
        return kind(**fields)
    raise ValueError(f"{path} cannot be {reprlib.repr(value)}")


def _one_of(kinds: tuple[Any, ...], value: Any, path: str) -> Any:
    return restored(type(value) if type(value) in kinds else kinds[0], value, path)


def _key(kind: type, key: Any, path: str) -> Any:
    try:
        return kind(key)
    except (TypeError, ValueError):
        raise ValueError(f"{path} cannot have the key {reprlib.repr(key)}") from None


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, bool]]:
    """Return the name and type of each field that `plain` writes, and whether it is required."""
    hints = typing.get_type_hints(kind)
    return [
        (each.name, hints[each.name], each.default is each.default_factory is dataclasses.MISSING)
        for each in dataclasses.fields(kind)
        if each.repr
    ]
