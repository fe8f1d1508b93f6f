"""The fields that one chat's replies may have, arranged for `ChatParser`."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sglang_scheduler.text._replies.fields import Field, Role
from sglang_scheduler.text._replies.pattern import Op, Pattern, any_of
from sglang_scheduler.text._replies.scanner import Scanner

_LONGEST_OPENER = 200


class Delimiter(NamedTuple):
    pattern: Pattern
    opens: Field | None = None
    rank: int = 0
    """Of the delimiters that match at one position, only those of the lowest rank count."""


class Watch:
    """The delimiters that are looked for together, and the characters that they begin with."""

    def __init__(self, delimiters: Iterable[Delimiter]) -> None:
        self.delimiters = list(delimiters)
        firsts = (first for each in self.delimiters for first in each.pattern.first)
        self.search = any_of(set(firsts)).search


class ReplyFormat:
    """Fields from one template or several. It never changes, so threads may share it."""

    def __init__(
        self,
        fields: Sequence[Field],
        fallbacks: Sequence[Field] = (),
        anchor: Pattern | None = None,
    ) -> None:
        """A fallback opens only where no other field does. A reply begins after `anchor`."""
        self._fields = every = [*fields, *fallbacks]
        self._anchor = anchor
        self.implicit = next((field for field in every if field.opener is None), None)
        self.thinking = next((field for field in every if field.role is Role.REASONING), None)
        outside = [
            Delimiter(pattern, field if field.opener else None, int(field not in fields))
            for field in every
            if (pattern := field.opener or field.closer)
        ]
        self.at_first = Watch(outside)
        self.later = Watch(
            each
            for each in outside
            if not each.opens or each.opens.repeats or each.opens.role is not Role.REASONING
        )
        self.inside = {field: _watch(field.closer, field.shield) for field in every}
        # A model may repeat the opener. One that looks ahead could hold back the whole thought.
        self.in_blank_thought = {
            field: _watch(field.closer, None if _looks_ahead(field.opener) else field.opener)
            for field in every
        }
        shown = (f.opener for f in every if f.role in (Role.REASONING, Role.TEXT))
        self._openers = list(filter(None, shown))
        self._opener_starts = any_of({r"[<\[]"}.union(*(each.first for each in self._openers)))

    def spells(self, token: str) -> bool:
        """Return whether a special token is part of a marker, and so must survive decoding."""
        return set(token) <= self._alphabet and any(
            any(pattern and pattern.spells(token) for pattern in _patterns(field))
            or any(token in mark for pair in field.content.quotes.items() for mark in pair)
            for field in self._fields
        )

    def tail(self, prompt: str, prefill: str = "") -> str:
        """Return the end of a prompt that is already part of the reply."""
        if self._anchor is not None:
            scanner, search = Scanner(prompt, is_whole=True), any_of(self._anchor.first).finditer
            for start in reversed([found.start() for found in search(prompt)]):
                if match := scanner.match(self._anchor, start):
                    return prompt[match.end :]
        end = prompt.rfind(prefill.strip()) if prefill.strip() else -1
        head = prompt[:end] if end >= 0 else prompt
        scanner = Scanner(head[-_LONGEST_OPENER:], is_whole=True)
        solid = len(scanner.text.rstrip())
        for found in self._opener_starts.finditer(scanner.text, 0, solid):
            scanner.anchor = start = found.start()
            for opener in self._openers:
                if (match := scanner.match(opener, start)) and match.end >= solid:
                    return scanner.text[start:] + prompt[len(head) :]
        return prompt[len(head) :]

    @functools.cached_property
    def _alphabet(self) -> set[str]:
        texts = [text for f in self._fields for pair in f.content.quotes.items() for text in pair]
        programs = (p.program for field in self._fields for p in _patterns(field) if p)
        texts += (text for program in programs for _, text, _ in program if isinstance(text, str))
        return set("".join(texts))


def _patterns(field: Field) -> tuple[Pattern | None, ...]:
    return field.opener, field.closer, field.content.tag


def _looks_ahead(pattern: Pattern | None) -> bool:
    return pattern is not None and any(op is Op.LOOK for op, _, _ in pattern.program)


def _watch(closer: Pattern | None, skipped: Pattern | None) -> Watch:
    """The closer has rank 0, and what is only to be passed over has rank 1."""
    pairs = enumerate((closer, skipped))
    return Watch(Delimiter(pattern, rank=rank) for rank, pattern in pairs if pattern)
