"""The content parsers of a `response_template`, which make a value of a field's text."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from sglang_scheduler.text._replies.literals import LiteralReader
from sglang_scheduler.text._replies.pattern import Op, Pattern, any_of, compile_pattern
from sglang_scheduler.text._replies.scanner import UNDECIDED, Scanner

_T = TypeVar("_T")
_ARGUMENTS = {
    **dict.fromkeys(("text", "int", "float", "bool", "python-call-list"), ()),
    "json": ("unquoted_keys", "string_delims", "allow_non_json"),
    "xml-inline": ("tag_pattern", "value_parser", "value_parser_by", "merge_duplicates"),
    "kv-lines": ("line_sep", "kv_sep", "value_parser"),
}
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def setting(spec: Mapping[str, Any], key: str, default: _T) -> _T:
    """Return a key's value, which must have its default's type."""
    value = spec.get(key)
    if value is None:
        return default
    if not isinstance(value, type(default)):
        raise ValueError(f"{key} must be {_KINDS[type(default)]}, got {value!r:.80}")
    return value


def check_keys(what: str, spec: object, *known: str) -> None:
    if not isinstance(spec, dict):
        raise ValueError(f"{what} must be an object, got {spec!r:.80}")
    if unknown := [key for key in spec if key not in known]:
        raise ValueError(f"{what} has the unknown key {unknown[0]!r:.80}")


def pattern_of(key: str, source: str) -> Pattern:
    try:
        return compile_pattern(source)
    except ValueError as error:
        raise ValueError(f"{key} cannot be used: {error}") from None


class Content:
    """One content parser, with its arguments checked. It never changes once made."""

    def __init__(self, kind: str, args: Mapping[str, Any]) -> None:
        if kind not in _ARGUMENTS:
            raise ValueError(f"content must be one of {', '.join(_ARGUMENTS)}, got {kind!r:.80}")
        check_keys("content_args", args, "strip", *_ARGUMENTS[kind])
        self.kind = kind
        self.strips = setting(args, "strip", True)
        self.allows_text = setting(args, "allow_non_json", False)
        self._bare_keys = setting(args, "unquoted_keys", False)
        self._merges = setting(args, "merge_duplicates", False)
        self._separators = setting(args, "line_sep", "\n"), setting(args, "kv_sep", ":")
        self.quotes: dict[str, str] = {}
        for pair in setting(args, "string_delims", list[Any]()):
            match pair:
                case [str(opening), str(closing)] if opening and closing:
                    self.quotes[opening] = closing
                case _:
                    raise ValueError(f"string_delims must hold pairs of marks, got {pair!r:.80}")
        self.is_plain_json = kind == "json" and not (self.quotes or self._bare_keys)
        self._values = _value_parser(args.get("value_parser"))
        by = setting(args, "value_parser_by", dict[str, Any]())
        check_keys("value_parser_by", by, "group", "parsers")
        self.deciding_group = setting(by, "group", "")
        """This group of a tag says how its value is to be read."""
        parsers = setting(by, "parsers", dict[str, Any]())
        self._values_by = {key: _value_parser(each) for key, each in parsers.items()}
        self.tag: Pattern | None = None
        if kind == "xml-inline":
            self.tag = pattern_of("tag_pattern", setting(args, "tag_pattern", ""))
            if missing := {"key", self.deciding_group or "key"} - self.tag.groups:
                raise ValueError(f"tag_pattern lacks the group {min(missing)!r:.80}")
            self._tag_start = any_of(self.tag.first)

    def parse(self, text: str, *, is_whole: bool = True) -> Any:
        """Raise ValueError for a malformed text. Of one that is not whole, return what it has."""
        if self.kind == "json":
            return self._json(text, is_whole)
        if self.tag is not None:
            return self._merged(self._tags(self.tag, text, is_whole))
        if self.kind == "kv-lines":
            return self._merged(self._lines(text))
        return _SIMPLE[self.kind](self._stripped(text))

    def _stripped(self, text: str) -> str:
        return text.strip() if self.strips else text

    def _json(self, text: str, is_whole: bool) -> Any:
        try:
            if not self.is_plain_json:
                return LiteralReader(
                    text, quotes=self.quotes, bare_keys=self._bare_keys, is_whole=is_whole
                ).value()
            if is_whole:
                return json.loads(text, strict=False)
            import jiter

            return jiter.from_json(text.encode(), partial_mode="trailing-strings")
        except (ValueError, RecursionError) as error:
            if self.allows_text:
                return self._stripped(text)
            raise ValueError(str(error)) from None

    def _tags(self, tag: Pattern, text: str, is_whole: bool) -> Iterator[tuple[str, Any]]:
        scanner, at = Scanner(text, is_whole=is_whole), 0
        op, opening, _ = tag.program[0]
        while start := self._tag_start.search(text, at):
            match = scanner.match(tag, start.start())
            if match is None:
                if op is Op.TEXT and len(opening) > 1 and text.startswith(opening, start.start()):
                    raise ValueError("a tag is malformed")
                at = start.end()
                continue
            is_growing = match is UNDECIDED
            groups = scanner.groups(scanner.so_far(tag) if is_growing else match)
            parser = self._values_by.get(groups.get(self.deciding_group, ""), self._values)
            if is_growing and ("value" not in groups or (parser and parser.kind != "text")):
                return
            if "key" in groups:
                value = groups.get("value", "")
                yield groups["key"], parser.parse(value) if parser else value
            if is_growing:
                return
            at = max(match.end, start.end())

    def _lines(self, text: str) -> Iterator[tuple[str, Any]]:
        between_lines, after_key = self._separators
        for line in text.split(between_lines):
            key, found, value = self._stripped(line).partition(after_key)
            if found:
                key, value = self._stripped(key), self._stripped(value)
                yield key, self._values.parse(value) if self._values else value

    def _merged(self, pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, list[Any]] = {}
        for key, value in pairs:
            values.setdefault(key, []).append(value)
        return {k: v if self._merges and len(v) > 1 else v[-1] for k, v in values.items()}


def _value_parser(spec: Any) -> Content | None:
    if spec is None:
        return None
    check_keys("value_parser", spec, "name", "args")
    return Content(setting(spec, "name", "text"), setting(spec, "args", dict[str, Any]()))


_SIMPLE: dict[str, Callable[[str], Any]] = {
    "text": str,
    "int": int,
    "float": float,
    "bool": lambda text: text.lower() in ("true", "1"),
    "python-call-list": lambda text: LiteralReader(text).calls(),
}
