"""The request fields that we cannot honour."""

from typing import Any

from google.protobuf.message import Message

from ...front_end.ignored import IgnoredFields
from ...worker import limits
from ...worker.errors import invalid

# This holds a default for each prompt of a batch. A longer value would be slow to search.
_MOST_BLANK_BYTES = 8 * limits.SAMPLES


def refuse(message: Message, *names: str, within: str = "") -> None:
    """Refuse fields that change what the real engine answers."""
    for name in _given(message, names):
        raise invalid(within + name, "is not supported by this server")


class Hints(IgnoredFields):
    """Lets the fields pass that leave the real engine's answer as it is."""

    def check(self, message: Message, *names: str, within: str = "") -> None:
        for name in _given(message, names):
            self.note(within + name)


def _given(message: Message, names: tuple[str, ...]) -> list[str]:
    return [f.name for f, value in message.ListFields() if f.name in names and _has_content(value)]


def _has_content(value: Any) -> bool:
    """Gateways spell out their defaults, so a wrapper of nothing but zeros counts as absent."""
    if isinstance(value, Message):
        is_long = value.ByteSize() > _MOST_BLANK_BYTES
        return is_long or any(_has_content(inner) for _, inner in value.ListFields())
    if isinstance(value, str | int | float):
        return bool(value)
    return len(value) > limits.SAMPLES or any(map(_has_content, value))
