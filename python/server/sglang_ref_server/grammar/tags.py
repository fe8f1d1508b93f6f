"""Translates structural tags to Lark, both the older shape and the newer one with a `format`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import ebnf, lark
from .lark import GrammarError

_TEXT = "/(?s:.*)/"
_KEYS = {
    "const_string": {"value"},
    "json_schema": {"json_schema"},
    "any_text": set(),
    "regex": {"pattern"},
    "grammar": {"grammar"},
    "sequence": {"elements"},
    "or": {"elements"},
    "tag": {"begin", "content", "end"},
    "triggered_tags": {"triggers", "tags", "at_least_one", "stop_after_first"},
    "tags_with_separator": {"tags", "separator", "at_least_one", "stop_after_first"},
}


class Tags:
    """The translation of one structural tag, which is complete once the constructor returns.

    `start` is the Lark expression, `rules` are what it refers to, and `literals` are its fixed
    strings.
    """

    def __init__(self, text: str, *, is_closed: bool) -> None:
        self._schema = partial(lark.json_schema, is_closed=is_closed)
        self.rules: list[str] = []
        self.literals: list[str] = []
        spec = lark.parse_json(text)
        if isinstance(spec, dict) and "format" in spec:
            _check_keys(spec, {"format"})
            self.start = self._format(spec["format"], is_last=True, is_first=True)
            return
        tags = []
        for structure in _get(spec, "structures", list):
            _check_keys(structure, {"begin", "schema", "end"})
            content = {"type": "json_schema", "json_schema": structure.get("schema", True)}
            tags.append(
                {key: structure.get(key) for key in ("begin", "end")} | {"content": content}
            )
        _check_keys(spec, {"structures", "triggers", "at_least_one", "stop_after_first"})
        self.start = self._triggered(spec, tags)

    def _format(self, spec: Any, *, is_last: bool, is_first: bool = False) -> str:
        kind = _get(spec, "type", str)
        if kind not in _KEYS:
            raise GrammarError(f"the format {kind[:80]!r} is not one of {', '.join(_KEYS)}")
        _check_keys(spec, _KEYS[kind])
        if not is_last and kind in ("any_text", "regex", "triggered_tags"):
            in_tag = "" if kind == "triggered_tags" else ", or fill a tag that has an end"
            raise GrammarError(f"{kind} must come last, outside any `or`{in_tag}")
        translations: dict[str, Callable[[], str]] = {
            "const_string": lambda: self._literal(_get(spec, "value", str)),
            "json_schema": lambda: self._rule(self._schema(spec.get("json_schema"))),
            "any_text": lambda: _TEXT,
            "regex": lambda: lark.regex(_get(spec, "pattern", str)),
            "grammar": lambda: self._grammar(_get(spec, "grammar", str), is_first),
            "sequence": lambda: self._sequence(_filled(spec, "elements"), is_last, is_first),
            "or": lambda: _either(
                [
                    self._format(each, is_last=False, is_first=is_first)
                    for each in _filled(spec, "elements")
                ],
                is_first,
            ),
            "tag": lambda: self._tag(spec, is_last),
            "triggered_tags": lambda: self._triggered(spec, _filled(spec, "tags")),
            "tags_with_separator": lambda: self._separated(spec),
        }
        return translations[kind]()

    def _sequence(self, elements: list[Any], is_last: bool, is_first: bool) -> str:
        last = len(elements) - 1
        parts = [
            self._format(each, is_last=is_last and at == last, is_first=is_first and at == 0)
            for at, each in enumerate(elements)
        ]
        return f"({' '.join(parts)})"

    def _grammar(self, text: str, is_first: bool) -> str:
        prefix = f"ebnf{len(self.rules)}"
        start, rules = ebnf.translate(text, prefix, stands_alone=False, is_first=is_first)
        self.rules += rules
        return start

    def _tag(self, spec: Any, is_last: bool) -> str:
        return f"({self._literal(_get(spec, 'begin', str))} {self._after_begin(spec, is_last)})"

    def _after_begin(self, tag: Any, is_last: bool) -> str:
        _check_keys(tag, _KEYS["tag"])
        content, end = _get(tag, "content", dict), _get(tag, "end", str)
        if not end or content.get("type") not in ("any_text", "regex"):
            return f"{self._format(content, is_last=is_last and not end)} {self._literal(end)}"
        # Text that could run on into the end must share its lexeme.
        self.literals.append(end)
        lexeme = f"{self._format(content, is_last=True)} {lark.string(end)}"
        if content["type"] == "any_text":
            return self._rule(lexeme, "[lazy]")
        self.rules.append(f"{(name := f'PART{len(self.rules)}')}: {lexeme}")
        return name

    def _triggered(self, spec: Any, tags: list[Any]) -> str:
        triggers = _filled(spec, "triggers")
        if not all(isinstance(trigger, str) and trigger for trigger in triggers):
            raise GrammarError("triggers must be strings that are not empty")
        heads = {each: self._rule(f"{_TEXT} {lark.string(each)}", "[lazy]") for each in triggers}
        at_once, after_text = [], []
        for tag in tags:
            begin = _get(tag, "begin", str)
            trigger = min(filter(begin.startswith, triggers), key=len, default=None)
            if trigger is None:
                raise GrammarError(f"no trigger starts the tag {begin[:80]!r}")
            body = self._after_begin(tag, True)
            rest = self._rule(f"{lark.characters(begin[len(trigger) :])} {body}")
            self.literals.append(begin)
            at_once.append(f"{lark.characters(trigger)} {rest}")
            after_text.append(f"{heads[trigger]} {rest}")
        if not tags:
            raise GrammarError("structures must not be empty")
        first, later = _either(at_once), _either(after_text)
        required, only_one = _flag(spec, "at_least_one"), _flag(spec, "stop_after_first")
        if only_one:
            return first if required else _either([later, _TEXT])
        return f"({first if required else ''} {later}* {_TEXT})"

    def _separated(self, spec: Any) -> str:
        tag = self._rule(_either([self._tag(each, False) for each in _filled(spec, "tags")]))
        separator = self._literal(_get(spec, "separator", str))
        more = "" if _flag(spec, "stop_after_first") else f"({separator} {tag})*"
        return f"({tag} {more}){'' if _flag(spec, 'at_least_one') else '?'}"

    def _literal(self, text: str) -> str:
        self.literals.append(text)
        return lark.characters(text)

    def _rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"{(name := f'part{len(self.rules)}')}{options}: {body}")
        return name


def _either(choices: list[str], is_first: bool = False) -> str:
    if not is_first:
        lark.check_parts(len(choices), "tags or elements to choose from", lark.MOST_CHOICES)
    return f"({' | '.join(choices)})"


def _get(spec: Any, key: str, kind: type) -> Any:
    if not isinstance(spec, dict) or not isinstance(spec.get(key), kind):
        name = {"str": "a string", "list": "a list", "dict": "an object"}[kind.__name__]
        raise GrammarError(f"expected an object whose {key!r} is {name}, got {spec!r:.80}")
    return spec[key]


def _filled(spec: Any, key: str) -> list[Any]:
    if not (items := _get(spec, key, list)):
        raise GrammarError(f"{key} must not be empty")
    return list(items)


def _flag(spec: dict[str, Any], key: str) -> bool:
    if not isinstance(spec.get(key), bool | None):
        raise GrammarError(f"{key} must be true or false")
    return bool(spec.get(key))


def _check_keys(spec: Any, known: set[str]) -> None:
    if not isinstance(spec, dict):
        raise GrammarError(f"expected an object, got {spec!r:.80}")
    # xgrammar writes its defaults out: an empty `excludes`, and the style "json".
    extra = [key for key, value in spec.items() if value and (key, value) != ("style", "json")]
    if unknown := set(extra) - known - {"type"}:
        raise GrammarError(f"the key {min(unknown)[:80]!r} is not supported")
