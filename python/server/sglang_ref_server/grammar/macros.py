"""The macros in the EBNF that xgrammar prints, such as `TagDispatch(("<f>", body), ...)`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from .lark import GrammarError
from .matcher import Vocabulary
from .tree import dispatch, nodes, patterns, ranges
from .tree.fuel import Fuel
from .tree.nodes import Node

T = TypeVar("T")
Words = list[tuple[str, str]]

_DISPATCH = {"loop_after_dispatch", "excludes"}
MACROS = {  # Each has these named arguments.
    "TagDispatch": _DISPATCH,
    "TokenTagDispatch": _DISPATCH,
    "Token": set(),
    "ExcludeToken": set(),
    "Regex": {"json_string"},
    "Substring": set(),
}


class _Name(NamedTuple):
    text: str


class Macros:
    """Makes the nodes of one grammar's macros. `rules` may change between calls."""

    def __init__(self, rules: Mapping[str, Node], vocabulary: Vocabulary, fuel: Fuel) -> None:
        self._rules, self._vocabulary, self._fuel = rules, vocabulary, fuel

    def rule(self, name: str) -> Node:
        if name not in self._rules:
            raise GrammarError(f"the rule {name[:80]!r} is not defined")
        return self._rules[name]

    def pattern(self, pattern: str, within: ranges.Ranges = ranges.ALL) -> Node:
        self._fuel.spend(10 * len(pattern))
        try:
            return patterns.read(pattern, within)
        except patterns.Unreadable:
            raise GrammarError(f"cannot read the pattern {pattern[:80]!r}") from None

    def call(self, macro: str, words: Iterator[tuple[str, str]]) -> Node:
        """Take the words up to the macro's closing parenthesis."""
        try:
            values, named = _arguments(words)
            if unknown := named.keys() - MACROS[macro]:
                raise GrammarError(f"{macro} has no argument {min(unknown)[:80]!r}")
            return self._node(macro, values, named)
        except (TypeError, ValueError):
            raise GrammarError(f"cannot read the arguments of {macro}") from None

    def _node(self, macro: str, values: list[Any], named: dict[str, Any]) -> Node:
        if macro == "Regex":
            (pattern,) = map(_typed(str), values)
            is_quoted = _typed(bool)(named.get("json_string", False))
            return self.pattern(f"(?s){pattern}", ranges.UNESCAPED if is_quoted else ranges.ALL)
        if macro == "Substring":
            tails: list[Node] = [nodes.EMPTY]
            for chunk in map(_typed(str), reversed(values)):
                tails.append(nodes.Rule(nodes.optional(nodes.sequence(chunk, tails[-1]))))
            return nodes.choice(tails)
        if macro in ("Token", "ExcludeToken"):
            return nodes.Tokens(frozenset(map(self._token, values)), macro == "ExcludeToken")
        loops = _typed(bool)(named.get("loop_after_dispatch", True))
        excludes = _typed(list)(named.get("excludes", []))
        pairs = [(key, self.rule(_typed(_Name)(rule).text)) for key, rule in values]
        if macro == "TagDispatch":
            texts = [(_typed(str)(key), rule) for key, rule in pairs]
            return dispatch.on_text(texts, map(_typed(str), excludes), loops=loops)
        tokens = [(self._token(key), rule) for key, rule in pairs]
        return dispatch.on_tokens(tokens, map(self._token, excludes), loops=loops)

    def _token(self, value: Any) -> int:
        return self._vocabulary.find(_typed(int)(value))


def _typed(kind: type[T]) -> Callable[[Any], T]:
    def check(value: Any) -> T:
        if type(value) is not kind:
            raise TypeError
        return value

    return check


def _arguments(words: Iterator[tuple[str, str]]) -> tuple[list[Any], dict[str, Any]]:
    values: list[Any] = []
    named: dict[str, Any] = {}
    key = None
    for kind, word in words:
        if (kind, word) == ("mark", ")"):
            return values, named
        if (kind, word) == ("mark", "=") and values:
            key = _typed(_Name)(values.pop()).text
        elif (kind, word) != ("mark", ","):
            value = _value(kind, word, words)
            if key is None:
                values.append(value)
            else:
                named[key], key = value, None
    raise ValueError


def _value(kind: str, word: str, words: Iterator[tuple[str, str]]) -> Any:
    if kind == "string":
        return word
    if kind == "name":
        return (
            int(word) if word.isdigit() else {"true": True, "false": False}.get(word, _Name(word))
        )
    if (kind, word) != ("mark", "("):
        raise ValueError
    values, named = _arguments(words)
    if named:
        raise ValueError
    return values
