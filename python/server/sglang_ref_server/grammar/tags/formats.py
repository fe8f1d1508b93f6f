"""Reads a structural tag, both the older shape and the newer one with a `format`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import ebnf, lark
from ..lark import GrammarError
from ..matcher import Vocabulary
from ..tree import dispatch, nodes, patterns
from ..tree.fuel import Fuel
from ..tree.nodes import Node
from . import fields, lark_syntax, styles
from .values import Options

_CALLS = ("tags", "at_least_one", "stop_after_first")
_TAG = ("begin", "content", "end")


class _Ends(NamedTuple):
    """The ends of the nearest tag around a format. Free text and free tokens stop at them."""

    texts: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()


_Read = Callable[[dict[str, Any], _Ends], Node]


class Reader:
    """Reads the formats of one structural tag."""

    def __init__(self, vocabulary: Vocabulary, fuel: Fuel, *, is_closed: bool) -> None:
        self._vocabulary, self._fuel, self._is_closed = vocabulary, fuel, is_closed
        schema_keys = ("json_schema", "style", "any_order", "max_whitespace_cnt", "excludes")
        self._formats: dict[str, tuple[_Read, tuple[str, ...]]] = {
            "const_string": (self._const_string, ("value",)),
            "json_schema": (self._json_schema, schema_keys),
            "qwen_xml_parameter": (self._json_schema, ("json_schema",)),
            "any_text": (self._any_text, ("excludes", "max_chars", "max_tokens")),
            "regex": (self._regex, ("pattern",)),
            "grammar": (self._grammar, ("grammar", "syntax")),
            "sequence": (self._sequence, ("elements",)),
            "or": (self._or, ("elements",)),
            "optional": (self._repeat, ("content",)),
            "plus": (self._repeat, ("content",)),
            "star": (self._repeat, ("content",)),
            "repeat": (self._repeat, ("content", "min", "max")),
            "tag": (self._tag, _TAG),
            "triggered_tags": (self._triggered, ("triggers", "excludes", *_CALLS)),
            "tags_with_separator": (self._separated, ("separator", *_CALLS)),
            "dispatch": (self._dispatch, ("rules", "loop", "excludes")),
            "token": (self._token, ("token",)),
            "exclude_token": (self._other_token, ("exclude_tokens",)),
            "any_tokens": (self._any_tokens, ("exclude_tokens", "max_tokens")),
            "token_triggered_tags": (
                self._token_triggered,
                ("trigger_tokens", "exclude_tokens", *_CALLS),
            ),
            "token_dispatch": (self._token_dispatch, ("rules", "loop", "exclude_tokens")),
        }

    def read(self, text: str) -> Node:
        spec = lark.parse_json(text)
        if isinstance(spec, dict) and "format" in spec:
            fields.check_keys(spec, {"format"})
            return self._format(spec["format"], _Ends())
        tags = []
        for structure in fields.filled(spec, "structures"):
            fields.check_keys(structure, {"begin", "schema", "end"})
            content = {"type": "json_schema", "json_schema": structure.get("schema", True)}
            ends = {key: structure.get(key) for key in ("begin", "end")}
            tags.append(ends | {"content": content})
        fields.check_keys(spec, {"structures", "triggers", "at_least_one", "stop_after_first"})
        return self._triggered(spec | {"tags": tags}, _Ends())

    def _format(self, spec: Any, ends: _Ends) -> Node:
        kind = fields.get(spec, "type", str)
        if kind not in self._formats:
            raise GrammarError(f"the format {kind[:80]!r} is not one of xgrammar 0.2.9's")
        read, keys = self._formats[kind]
        fields.check_keys(spec, keys)
        self._fuel.spend(len(ends.texts))
        return read(spec, ends)

    def _const_string(self, spec: dict[str, Any], _: _Ends) -> Node:
        return nodes.Literal(fields.get(spec, "value", str))

    def _json_schema(self, spec: dict[str, Any], _: _Ends) -> Node:
        style = "json" if spec.get("style") is None else fields.get(spec, "style", str)
        options = Options(
            fields.flag(spec, "any_order"),
            fields.count(spec, "max_whitespace_cnt"),
            fields.strings(spec, "excludes"),
        )
        source = lark.json_schema(spec.get("json_schema"), is_closed=self._is_closed)
        style = "qwen_xml" if spec["type"] == "qwen_xml_parameter" else style
        return styles.written(source, style, options, self._fuel)

    def _any_text(self, spec: dict[str, Any], ends: _Ends) -> Node:
        if spec.get("max_tokens") is not None:
            raise GrammarError("any_text cannot have max_tokens; use max_chars, or any_tokens")
        excludes = fields.strings(spec, "excludes") + ends.texts
        return nodes.free_text(excludes, fields.count(spec, "max_chars"))

    def _regex(self, spec: dict[str, Any], _: _Ends) -> Node:
        pattern = fields.get(spec, "pattern", str)
        self._fuel.spend(4 * len(pattern))
        return patterns.lexeme(pattern)

    def _grammar(self, spec: dict[str, Any], _: _Ends) -> Node:
        if (syntax := spec.get("syntax")) not in (None, "ebnf", "lark"):
            raise GrammarError(f"a grammar's syntax must be 'ebnf' or 'lark', got {syntax!r:.80}")
        read = lark_syntax.read if syntax == "lark" else ebnf.read
        return read(fields.get(spec, "grammar", str), self._vocabulary, self._fuel)

    def _sequence(self, spec: dict[str, Any], ends: _Ends) -> Node:
        elements = fields.filled(spec, "elements")
        return nodes.sequence(*(self._format(each, ends) for each in elements))

    def _or(self, spec: dict[str, Any], ends: _Ends) -> Node:
        return nodes.choice(self._format(each, ends) for each in fields.filled(spec, "elements"))

    def _repeat(self, spec: dict[str, Any], ends: _Ends) -> Node:
        content = self._format(fields.get(spec, "content", dict), ends)
        if spec["type"] != "repeat":
            word = {"optional": "?", "plus": "+", "star": "*"}[spec["type"]]
            return nodes.repeat(content, *patterns.count(word))
        least = fields.count(spec, "min") or fields.get(spec, "min", int)
        most = None if fields.get(spec, "max", int) == -1 else fields.count(spec, "max")
        if most is not None and most < least:
            raise GrammarError(f"max must be -1 or at least min, got {most} and {least}")
        return nodes.repeat(content, least, most)

    def _tag(self, spec: Any, _: _Ends) -> Node:
        rest = self._after_begin(spec)
        if isinstance(spec.get("begin"), dict):
            return nodes.sequence(self._token(spec["begin"], _Ends()), rest)
        return nodes.sequence(fields.get(spec, "begin", str), rest)

    def _after_begin(self, tag: Any) -> Node:
        fields.check_keys(tag, _TAG)
        content = fields.get(tag, "content", dict)
        if isinstance(tag.get("end"), dict):
            inner = self._format(content, _Ends(tokens=(self._token_id(tag["end"]),)))
            return nodes.sequence(inner, self._token(tag["end"], _Ends()))
        is_list = isinstance(tag.get("end"), list)
        texts = fields.filled(tag, "end") if is_list else [fields.get(tag, "end", str)]
        if not all(isinstance(each, str) for each in texts):
            raise GrammarError("end must be a string, a list of strings or a token")
        inner = self._format(content, _Ends(tuple(filter(None, texts))))
        return nodes.sequence(inner, nodes.choice(map(nodes.Literal, texts)))

    def _triggered(self, spec: dict[str, Any], ends: _Ends) -> Node:
        fields.filled(spec, "triggers")
        triggers, pairs, whole = fields.strings(spec, "triggers"), [], []
        for tag in fields.filled(spec, "tags"):
            begin = fields.get(tag, "begin", str)
            self._fuel.spend(len(triggers) // 8)
            trigger = min(filter(begin.startswith, triggers), key=len, default=None)
            if trigger is None:
                raise GrammarError(f"no trigger starts the tag {begin[:80]!r}")
            rest = self._after_begin(tag)
            pairs.append((trigger, nodes.sequence(begin[len(trigger) :], rest)))
            whole.append(nodes.sequence(begin, rest))
        excludes = fields.strings(spec, "excludes") + ends.texts
        loops = not fields.flag(spec, "stop_after_first")
        return _opened(spec, whole, dispatch.on_text(pairs, excludes, loops=loops))

    def _separated(self, spec: dict[str, Any], ends: _Ends) -> Node:
        tag = nodes.choice(self._tag(each, ends) for each in fields.filled(spec, "tags"))
        separator = nodes.Literal(fields.get(spec, "separator", str))
        most = 1 if fields.flag(spec, "stop_after_first") else None
        return nodes.repeat(tag, int(fields.flag(spec, "at_least_one")), most, separator)

    def _dispatch(self, spec: dict[str, Any], ends: _Ends) -> Node:
        pairs = self._rules(spec, ends)
        if not all(isinstance(trigger, str) for trigger, _ in pairs):
            raise GrammarError("each of a dispatch's rules must begin with a string")
        loops = fields.flag(spec, "loop", default=True)
        return dispatch.on_text(pairs, fields.strings(spec, "excludes"), loops=loops)

    def _rules(self, spec: dict[str, Any], ends: _Ends) -> list[tuple[Any, Node]]:
        rules = fields.filled(spec, "rules")
        if not all(isinstance(each, list) and len(each) == 2 for each in rules):
            raise GrammarError("rules must be pairs of a trigger and a format")
        return [(trigger, self._format(content, ends)) for trigger, content in rules]

    def _token_id(self, spec: Any) -> int:
        fields.check_keys(spec, {"token"})
        return self._vocabulary.find(spec.get("token"))

    def _excluded(self, spec: dict[str, Any]) -> list[int]:
        return list(map(self._vocabulary.find, fields.items(spec, "exclude_tokens")))

    def _token(self, spec: dict[str, Any], _: _Ends) -> Node:
        return nodes.Tokens(frozenset([self._token_id(spec)]))

    def _other_token(self, spec: dict[str, Any], ends: _Ends) -> Node:
        return nodes.Tokens(frozenset([*self._excluded(spec), *ends.tokens]), is_negated=True)

    def _any_tokens(self, spec: dict[str, Any], ends: _Ends) -> Node:
        return nodes.repeat(self._other_token(spec, ends), 0, fields.count(spec, "max_tokens"))

    def _token_triggered(self, spec: dict[str, Any], ends: _Ends) -> Node:
        triggers = set(map(self._vocabulary.find, fields.filled(spec, "trigger_tokens")))
        pairs = []
        for tag in fields.filled(spec, "tags"):
            if (begin := self._token_id(fields.get(tag, "begin", dict))) not in triggers:
                raise GrammarError(f"no trigger starts the tag of the token {begin}")
            pairs.append((begin, self._after_begin(tag)))
        whole = [nodes.sequence(nodes.Tokens(frozenset([id])), rest) for id, rest in pairs]
        excludes = [*self._excluded(spec), *ends.tokens]
        loops = not fields.flag(spec, "stop_after_first")
        return _opened(spec, whole, dispatch.on_tokens(pairs, excludes, loops=loops))

    def _token_dispatch(self, spec: dict[str, Any], ends: _Ends) -> Node:
        pairs = [(self._vocabulary.find(token), each) for token, each in self._rules(spec, ends)]
        loops = fields.flag(spec, "loop", default=True)
        return dispatch.on_tokens(pairs, self._excluded(spec), loops=loops)


def _opened(spec: dict[str, Any], tags: list[Node], free: Node) -> Node:
    """With `at_least_one`, the output opens with one of the tags."""
    if not fields.flag(spec, "at_least_one"):
        return free
    rest = nodes.EMPTY if fields.flag(spec, "stop_after_first") else free
    return nodes.sequence(nodes.choice(tags), rest)
