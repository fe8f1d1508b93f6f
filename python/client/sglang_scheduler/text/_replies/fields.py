"""Checks a `response_template`, which may come from a checkpoint, and compiles its fields."""

import dataclasses
import enum
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sglang_scheduler.text._replies.contents import Content, check_keys, pattern_of, setting
from sglang_scheduler.text._replies.pattern import Op, Pattern, compile_pattern

_MOST_FIELDS = 32
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_QUOTED = compile_pattern(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_TEMPLATE_KEYS = ("version", "defaults", "fields", "start_anchor", "start_anchor_pattern")
_FIELD_KEYS = (
    *("open", "open_pattern", "close", "close_pattern", "content", "content_args"),
    *("repeats", "join", "optional", "transform", "transform_each"),
)


class Role(enum.Enum):
    """What a field holds. The value is how the names of such fields begin."""

    REASONING = ("thinking", "reasoning")
    TEXT = ("content",)
    CALLS = ("tool_calls",)
    MARKUP = ("",)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Field:
    """One kind of part of a reply, and the delimiters around it."""

    role: Role
    opener: Pattern | None
    """The implicit field has none, and gets whatever lies outside the others."""
    closer: Pattern | None
    content: Content
    repeats: bool
    join: str
    transform: Any
    transforms_each: bool
    is_bracketed: bool = False
    """The body ends where its brackets balance, and the closer after that is optional."""
    shield: Pattern | None = None
    """A closer does not count inside a match of this."""

    @property
    def streams(self) -> bool:
        """Whether the body is the value, so that it can be shown before it ends."""
        is_plain = self.content.kind == "text" and self.transform is None
        return is_plain and self.role is not Role.CALLS

    def value(self, body: str, groups: Mapping[str, str], *, is_whole: bool = True) -> Any:
        """Parse and transform the body. Raise ValueError if it is not what the field holds."""
        parsed = self.content.parse(body, is_whole=is_whole)
        if self.transform is None:
            return parsed
        if not self.transforms_each:
            return _filled(self.transform, {**groups, "content": parsed})
        if not (isinstance(parsed, list) and all(isinstance(each, dict) for each in parsed)):
            raise ValueError("transform_each needs a list of objects")
        return [_filled(self.transform, {**groups, **each}) for each in parsed]


def read_template(spec: Any) -> tuple[Pattern, list[Field]]:
    """Return the start anchor and the fields. Raise ValueError, naming the key, for a bad one."""
    check_keys("it", spec, *_TEMPLATE_KEYS)
    if spec.get("version", 1) != 1:
        raise ValueError(f"version must be 1, got {spec['version']!r:.80}")
    setting(spec, "defaults", dict[str, Any]())
    if (anchor := _delimiter(spec, "start_anchor")) is None:
        raise ValueError("it needs start_anchor or start_anchor_pattern")
    specs = setting(spec, "fields", dict[str, Any]())
    if not 0 < len(specs) <= _MOST_FIELDS:
        raise ValueError(f"fields must hold from 1 to {_MOST_FIELDS} fields")
    fields: list[Field] = []
    for name, each in specs.items():
        try:
            fields += _forms(_field(name, each))
        except ValueError as error:
            raise ValueError(f"in the field {name!r:.80}, {error}") from None
        except RecursionError:
            raise ValueError(f"the field {name!r:.80} is nested too deeply") from None
    if sum(field.opener is None for field in fields) > 1:
        raise ValueError("only one field may lack open and open_pattern")
    return anchor, fields


def _field(name: str, spec: Any) -> Field:
    check_keys("it", spec, *_FIELD_KEYS)
    setting(spec, "optional", True)
    field = Field(
        role=next(role for role in Role if name.startswith(role.value)),
        opener=_delimiter(spec, "open"),
        closer=_delimiter(spec, "close"),
        content=Content(
            setting(spec, "content", "text"), setting(spec, "content_args", dict[str, Any]())
        ),
        repeats=setting(spec, "repeats", False),
        join=setting(spec, "join", ""),
        transform=spec.get("transform"),
        transforms_each=setting(spec, "transform_each", False),
    )
    if spec.get("join") is not None and not field.repeats:
        raise ValueError("join needs repeats")
    if field.transforms_each and field.transform is None:
        raise ValueError("transform_each needs transform")
    if field.opener is None and not field.streams:
        raise ValueError("open or open_pattern is needed for anything but plain text")
    _filled(field.transform, {})
    return field


def _delimiter(spec: Mapping[str, Any], key: str) -> Pattern | None:
    regex_key = f"{key}_pattern"
    if regex_key in spec:
        if key in spec:
            raise ValueError(f"{key} and {regex_key} cannot be combined")
        return pattern_of(regex_key, setting(spec, regex_key, ""))
    if key not in spec:
        return None
    texts = spec[key] if isinstance(spec[key], list) else [spec[key]]
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise ValueError(f"{key} must be a string or a list of strings, and none may be empty")
    return pattern_of(key, "|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _forms(field: Field) -> Iterator[Field]:
    """Yield the field once for each way in which the end of its body is found."""
    content, opener = field.content, field.opener

    def before(start: str, **changes: Any) -> Field:
        assert opener is not None
        source = rf"(?:{opener.source.removeprefix('(?s)')})(?=\s*{start})"
        return dataclasses.replace(field, opener=pattern_of("open", source), **changes)

    if field.role is not Role.CALLS:
        yield field
    elif content.kind == "json" and not content.allows_text:
        yield before(r"[\[{]", is_bracketed=True)
    elif content.kind == "python-call-list":
        yield before(r"\[", is_bracketed=True)
        yield before(r"[\w.-]+\(", shield=_QUOTED)
    elif content.tag and (last := content.tag.program[-2])[0] is Op.TEXT and len(last[1]) > 1:
        yield dataclasses.replace(field, shield=content.tag)
    else:
        yield field


def _filled(transform: Any, scope: Mapping[str, Any]) -> Any:
    """Put values in the place of a transform's placeholders. A missing one is None."""
    if isinstance(transform, dict):
        return {key: _filled(each, scope) for key, each in transform.items()}
    if isinstance(transform, list):
        return [_filled(each, scope) for each in transform]
    if not isinstance(transform, str) or not (found := _PLACEHOLDER.search(transform)):
        return transform
    if found[0] != transform:
        raise ValueError(f"transform has text around the placeholder in {transform!r:.80}")
    value: Any = scope
    for key in found[1].split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
