"""What one rendering of a chat template may spend, and what its costly operations would make."""

import re
import time
from collections.abc import Collection, Mapping, MappingView, Sequence
from typing import Any

MAX_CPU_S = 5.0
# This limits the prompt and any value on the way. A million tokens are four million characters.
MAX_CHARS = 32 << 20
# This limits all values together. It is generous, as templates build a prompt by adding to it.
_MAX_TOTAL_CHARS = 1 << 30
_MAX_INTEGER_BITS = 1 << 13
_ITEM_CHARS = 8  # An item of a container costs a pointer.

_CONTAINERS = (list, tuple, set, dict, MappingView)
_PADDERS = frozenset({"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"})
# These may add an argument's worth for each character of their subject.
_MULTIPLIERS = frozenset({"expandtabs", "translate", "wordwrap", "urlize"})
_STRIPPERS = frozenset({"trim", "strip", "lstrip", "rstrip"})
_WIDTH = re.compile(r"%(?:\([^)]*\))?[-+ #]*([\d.*]+)|:([^:}]*)\}")


class LimitError(Exception):
    """A template went over its budget. The message completes the sentence "the template ..."."""


class Budget:
    """Counts what one rendering spends, in the thread that renders.

    It raises `LimitError` when the time or the memory is used up, and where it can, before a large
    value is made.
    """

    def __init__(self) -> None:
        self._end_s = time.thread_time() + MAX_CPU_S  # A busy machine does not use it up.
        self._total_chars = 0
        # A reference to each container keeps its id from being reused.
        self._sizes: dict[int, tuple[object, int]] = {}

    def step(self) -> None:
        if time.thread_time() > self._end_s:
            raise LimitError(f"runs for more than {MAX_CPU_S:g} s")

    def allow(self, chars: int) -> None:
        if chars > MAX_CHARS:
            raise LimitError(f"makes a value of more than {MAX_CHARS} characters")

    def charge(self, value: Any) -> Any:
        """Account for a value that was just made, and return it."""
        self.step()
        self.allow(self.size(value))
        if isinstance(value, str | bytes):
            self._total_chars += len(value)
        if self._total_chars > _MAX_TOTAL_CHARS:
            raise LimitError(f"makes more than {_MAX_TOTAL_CHARS} characters in all")
        return value

    def size(self, value: Any) -> int:
        """Estimate the length of a value's text, in which a shared part counts each time."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if not isinstance(value, _CONTAINERS):
            return 0
        if id(value) not in self._sizes:
            self.step()
            self.allow(own := _ITEM_CHARS * len(value))
            self._total_chars += own
            parts: Any = (*value, *value.values()) if isinstance(value, dict) else value
            self._sizes[id(value)] = value, own + sum(map(self.size, parts))
        return self._sizes[id(value)][1]

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "%":
            values = right if isinstance(right, tuple) else [right]
            self.before_call("format", left, values)
        elif isinstance(left, int) and isinstance(right, int):
            if operator == "**":  # Only a power can be too large to make and then measure.
                self.allow_bits((left.bit_length() - 1) * right)
        elif operator == "*":
            for repeated, count in ((left, right), (right, left)):
                if isinstance(count, int):
                    self.allow(self.size(repeated) * count)

    def before_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Refuse a filter or method whose result would be too large to make and then measure."""
        if name in _PADDERS:
            self.allow(
                self._largest(arguments) * (_ITEM_CHARS if name in ("batch", "slice") else 1)
            )
        elif name in _MULTIPLIERS:
            self.allow(self.size(subject) * self._largest(arguments))
        elif name in _STRIPPERS:  # They search their argument once for each character.
            self.allow(self.size(subject) * (self._largest(arguments) >> 8))
        elif name == "round":
            self.allow_bits(3 * self._largest(arguments))
        elif name == "indent":
            self.allow((len(str(subject).splitlines()) + 1) * self._largest(arguments))
        elif name == "replace" and len(arguments) >= 2:
            old, new = arguments[:2]
            is_text = not isinstance(subject, bytes)
            count = str(subject).count(str(old)) if is_text else subject.count(old)
            self.allow(count * max(self.size(old), self.size(new)))
        elif name == "join" and arguments and isinstance(arguments[0], Collection):
            self.allow(self.size(subject) * len(arguments[0]) + self.size(arguments[0]))
        elif name in ("format", "format_map"):
            self._before_format(str(subject), arguments)

    def _before_format(self, form: str, values: Sequence[Any]) -> None:
        widths = "".join(f" {a} {b}" for a, b in _WIDTH.findall(form))
        widest = max((int(digits[:12]) for digits in re.findall(r"[1-9]\d*", widths)), default=0)
        if "*" in widths or "{" in widths:
            raise LimitError("takes a format's width from a value, which cannot be bounded")
        fields = form.count("%") + form.count("{")
        self.allow(fields * (widest + max(map(self.size, values), default=0)))

    def _largest(self, arguments: Sequence[Any]) -> int:
        """Return the largest argument's size, where a number stands for that many characters."""
        sizes = (
            self._largest(list(each.values())) if isinstance(each, Mapping) else
            abs(each) if isinstance(each, int) else self.size(each)
            for each in arguments
        )  # fmt: skip
        return max(sizes, default=0)

    @staticmethod
    def allow_bits(bits: int) -> None:
        if bits > _MAX_INTEGER_BITS:
            raise LimitError(f"makes an integer of more than {_MAX_INTEGER_BITS} bits")
