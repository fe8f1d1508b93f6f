"""Compares requests field by field, to say why one has no match."""

import array
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from .request import Request

_SHOWN_ITEMS, _SHOWN_CHARS = 6, 48
_CONTEXT_CHARS = 12  # A difference in a text is shown with this much of what comes before it.
# Another prompt is further away than a few other options are.
_WEIGHT_OF_CONTENT = 8
_SEQUENCES = (str, bytes, array.array, tuple)


@dataclass(frozen=True, slots=True)
class Field:
    value: Any
    """It is a scalar, or an array or a tuple of them."""
    descriptor: Any = None


Fields = Mapping[str, Field]


def fields_of(request: Request) -> Fields:
    """Return each value by its path, such as `sampling_params.logit_bias["7"]`."""
    found = {"the method": Field(request.name)}
    for index, data in enumerate(request.messages):
        prefix = f"messages[{index}]." * (index > 0)
        if request.kind is None:
            found[f"{prefix}bytes"] = Field(data)
        else:
            found.update(_leaves(request.kind.FromString(data), prefix))
    if len(request.messages) != 1:
        found["the number of messages"] = Field(len(request.messages))
    return found


def distance(recorded: Fields, sent: Fields) -> float:
    total = 0.0
    for _, old, new in _unequal(recorded, sent):
        total += 1
        if old and new and _are_sequences(old.value, new.value):
            one, other = old.value, new.value
            start = _common_start(one, other)
            shared = start + _common_start(one[start:][::-1], other[start:][::-1])
            total += _WEIGHT_OF_CONTENT * (1 - shared / max(len(one), len(other)))
    return total


def differences(recorded: Fields, sent: Fields) -> Iterator[str]:
    for path, old, new in _unequal(recorded, sent):
        start = 0
        if old and new and _are_sequences(old.value, new.value) and _is_long(old, new):
            start = _common_start(old.value, new.value)
            path += f", from position {start} (lengths {len(old.value)} and {len(new.value)})"
            start = max(start - _CONTEXT_CHARS, 0) if isinstance(old.value, str) else start
        yield f"{path}: recorded {_shown(old, new, start)}, sent {_shown(new, old, start)}"


def summary(fields: Fields) -> str:
    """Show a request on one line, with only the last name of each path."""
    pairs = list(fields.items())[1:]
    return " ".join(f"{_last_name(path)}={_shown(each, None, 0)}" for path, each in pairs)


def _last_name(path: str) -> str:
    """sglang.api.v1 wraps its values, so its last names say little."""
    names, bracket, rest = path.partition("[")
    telling = [name for name in names.split(".") if name not in ("one", "many", "ids", "items")]
    return f"{telling[-1] if telling else names}{bracket}{rest}"


def _unequal(recorded: Fields, sent: Fields) -> Iterator[tuple[str, Field | None, Field | None]]:
    for path in {**recorded, **sent}:
        old, new = recorded.get(path), sent.get(path)
        # NaN is unequal to itself.
        if not (old and new and (old.value == new.value or _are_nan(old.value, new.value))):
            yield path, old, new


def _are_nan(*values: object) -> bool:
    return all(isinstance(value, float) and value != value for value in values)


def _leaves(message: Any, prefix: str) -> Iterator[tuple[str, Field]]:
    for field, value in message.ListFields():
        path = prefix + field.name
        if isinstance(value, Mapping) and not isinstance(value, Message):
            item_field = field.message_type.fields_by_name["value"]
            for key in sorted(value):
                yield from _leaves_of(value[key], f"{path}[{_literal(key, None)}]", item_field)
        elif isinstance(value, Message | str | bytes | int | float):
            yield from _leaves_of(value, path, field)
        elif field.message_type is not None:
            for index, item in enumerate(value):
                yield from _leaves_of(item, f"{path}[{index}]", field)
        else:
            is_small = field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_UINT32)
            yield path, Field(array.array("q", value) if is_small else tuple(value), field)
    unknown: dict[int, list[Any]] = {}
    for each in UnknownFieldSet(message):  # type: ignore[attr-defined]
        data = each.data if isinstance(each.data, int | bytes) else "a group"
        unknown.setdefault(each.field_number, []).append(data)
    for number, values in unknown.items():
        yield f"{prefix}<unknown field {number}>", Field(tuple(values))


def _leaves_of(value: Any, path: str, descriptor: Any) -> Iterator[tuple[str, Field]]:
    if not isinstance(value, Message):
        yield path, Field(value, descriptor)
    elif value.ByteSize():
        yield from _leaves(value, f"{path}.")
    else:
        yield path, Field({})


def _are_sequences(one: object, other: object) -> bool:
    return type(one) is type(other) and isinstance(one, _SEQUENCES)


def _is_long(*fields: Field) -> bool:
    most = _SHOWN_CHARS if isinstance(fields[0].value, str) else _SHOWN_ITEMS
    return any(len(field.value) > most for field in fields)


def _common_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Halving lets C do the comparing, which is far quicker than a loop over a prompt."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _shown(field: Field | None, counterpart: Field | None, start: int) -> str:
    if field is None:
        kind = counterpart and counterpart.descriptor
        is_scalar = counterpart and not isinstance(counterpart.value, array.array | tuple)
        # proto3 does not send a plain field's zero.
        if kind and is_scalar and not kind.has_presence and not _is_of_map(kind):
            return _literal(kind.default_value, kind)
        return "unset"
    value, before = field.value, "..." * (start > 0)
    if isinstance(value, str):
        return before + _literal(value[start:], None)
    if isinstance(value, _SEQUENCES):
        items = [_literal(each, field.descriptor) for each in value[start : start + _SHOWN_ITEMS]]
        after = ["..."] * (len(value) > start + _SHOWN_ITEMS)
        return f"[{', '.join([*filter(None, [before]), *items, *after])}]"
    return _literal(value, field.descriptor)


def _is_of_map(descriptor: Any) -> bool:
    return bool(descriptor.containing_type.GetOptions().map_entry)


def _literal(value: Any, descriptor: Any) -> str:
    if isinstance(value, str | bytes):
        return repr(value[:_SHOWN_CHARS]) + "..." * (len(value) > _SHOWN_CHARS)
    if descriptor and descriptor.enum_type and value in descriptor.enum_type.values_by_number:
        return str(descriptor.enum_type.values_by_number[value].name)
    if descriptor and descriptor.type == descriptor.TYPE_FLOAT:
        # The caller wrote 0.7, and not the 0.699999988 that 32 bits make of it.
        shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10))
        value = next((each for each in shorter if _as_float32(each) == value), value)
    return json.dumps(value)


def _as_float32(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:  # Rounding has passed the largest one.
        return value
