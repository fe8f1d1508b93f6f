"""The styles in which models write a schema's values. Most put each argument between two tags."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import lark
from ..lark import GrammarError
from ..tree import nodes, ranges
from ..tree.fuel import Fuel
from ..tree.nodes import NEVER, Node
from . import members, strings, values
from .branches import TYPES, Branch, Schema, is_plain
from .values import Gemma, Json, Options


class _Markup(NamedTuple):
    """How a member is written. The texts may hold `{name}`, `{label}` and `{space}`."""

    opening: str
    closing: str
    labels: Mapping[str, str] = {}  # These name the value's type in the opening.
    item: str | None = None  # If an array's item has an opening, inner values are markup too.
    marker: str | None = None  # A string cannot hold this, or by default the closing.
    unpadded: tuple[str, ...] = ()  # Values of these types have no whitespace around them.
    spaces_items: bool = False
    escapes_names: bool = False


def _deepseek(tag: str) -> _Markup:
    labels = dict.fromkeys(TYPES, "false") | {"string": "true"}
    opening = f'<{tag} name="{{name}}" string="{{label}}">'
    return _Markup(opening, f"</{tag}>", labels, unpadded=("string",))


_MINIMAX = "]<]minimax[>["
_MARKUPS = {
    "qwen_xml": _Markup("<parameter={name}>", "</parameter>"),
    "minimax_xml": _Markup('<parameter name="{name}">', "</parameter>"),
    "glm_xml": _Markup("<arg_key>{name}</arg_key>{space}<arg_value>", "</arg_value>"),
    "deepseek_xml": _deepseek("\uff5cDSML\uff5cparameter"),
    "deepseek_v4_1_xml": _deepseek("\uff5cDSML\uff5c parameter"),
    "kimi_k3_xml": _Markup(
        '<|open|>argument key="{name}" type="{label}"<|sep|>',
        "<|close|>argument<|sep|>",
        {kind: kind for kind in TYPES} | {"integer": "number"},
    ),
    "cohere_xml": _Markup(
        '<cofl:value name="{name}" type="{label}">',
        "</cofl:value>",
        dict.fromkeys(TYPES, "json") | {"string": "raw", "object": "dict", "array": "list"},
        item='<cofl:value type="{label}">',
        escapes_names=True,
    ),
    "minimax_m3_xml": _Markup(
        _MINIMAX + "<{name}>",
        _MINIMAX + "</{name}>",
        item=_MINIMAX + "<{name}>",
        marker=_MINIMAX,
        unpadded=TYPES,
        spaces_items=True,
    ),
}
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})


def written(source: str, style: str, options: Options, fuel: Fuel) -> Node:
    """Return the values of the schema that `lark.json_schema` has made this source of."""
    schema = Schema(source, fuel)
    if style in ("json", "gemma"):
        return (Json if style == "json" else Gemma)(schema, options, fuel).whole()
    if style not in _MARKUPS:
        raise GrammarError(
            f"the style {style[:80]!r} is not one of json, gemma, {', '.join(_MARKUPS)}"
        )
    objects = [each for each in schema.branches(schema.root) if each["type"] == "object"]
    if not objects:
        raise GrammarError(f"the style {style} needs the schema of an object")
    writer = _Tagged(_MARKUPS[style], Json(schema, options, fuel))
    return nodes.choice(map(writer.container, objects))


class _Tagged:
    """Writes the members of one schema in one markup."""

    def __init__(self, markup: _Markup, json_values: Json) -> None:
        self._markup, self._json, self._space = markup, json_values, json_values.space

    def container(self, branch: Branch) -> Node:
        return self._json.container(branch, self._content)

    def _content(self, branch: Branch) -> Node:
        space = self._space
        if branch["type"] == "object":
            member, any_order = (
                functools.partial(self._member, branch),
                self._json.options.any_order,
            )
            some, may_be_empty = members.of_object(branch, member, space, any_order=any_order)
            inner = nodes.sequence(some, space)
            return nodes.sequence(space, nodes.optional(inner) if may_be_empty else inner)
        item = functools.partial(self._element, self._markup.item or "", "item")
        space = space if self._markup.spaces_items else nodes.EMPTY
        some, may_be_empty = members.of_array(branch, item, space)
        inner = nodes.sequence(space, some, space)
        return nodes.optional(inner) if may_be_empty else inner

    def _member(self, branch: Branch, name: str | None, schema: Any) -> Node:
        markup = self._markup
        if name is not None:
            text = name.translate(_ENTITIES) if markup.escapes_names else name
            return (
                self._element(markup.opening, text, schema) if self._json.may_write(name) else NEVER
            )
        if "{name}" in markup.closing:  # No grammar can repeat a name that it does not know.
            return NEVER
        first, later = values.NAME_START, ranges.WORD
        if markup.escapes_names:
            first = later = ranges.negated(ranges.of('\0"&<>'))
        return self._element(markup.opening, self._json.other_name(branch, first, later), schema)

    def _element(self, opening: str, name: str | Node, schema: Any) -> Node:
        groups: defaultdict[str, list[Branch]] = defaultdict(list)
        for each in self._json.schema.branches(schema):
            groups[self._markup.labels.get(each["type"], "")].append(each)
        before, has_name, after = opening.partition("{name}")
        before, after = (before, after) if has_name else ("", before)
        closing = self._markup.closing.format(name=name)
        options = []
        for label, branches in groups.items():
            first, has_space, second = after.replace("{label}", label).partition("{space}")
            space = self._space if has_space else nodes.EMPTY
            options.append(nodes.sequence(first, space, second, self._value(branches, closing)))
        return nodes.sequence(before, name if has_name else "", nodes.choice(options))

    def _value(self, branches: list[Branch], closing: str) -> Node:
        """Return the branches that share a label, with the closing."""
        markup, options = self._markup, []
        texts = [each for each in branches if each["type"] == "string"]
        others = [each for each in branches if each["type"] != "string"]
        is_padded = bool(branches) and branches[0]["type"] not in markup.unpadded
        padding = (self._json.space_source, self._space) if is_padded else ('""', nodes.EMPTY)
        space, excludes = padding[1], self._json.options.excludes
        raw = strings.Raw(markup.marker or closing, closing, excludes, padding)
        if markup.item:
            nested = [each for each in others if each["type"] in ("array", "object")]
            others = [each for each in others if each not in nested]
            for each in nested:  # An object has whitespace of its own.
                around = space if each["type"] == "array" else nodes.EMPTY
                options.append(nodes.sequence(around, self.container(each), around, closing))
        if any(map(strings.is_free, texts)):  # It covers whatever else could be written.
            return nodes.choice([*options, raw.one_of(texts)])
        scalars: list[str] = []
        barred: ranges.Ranges = ()
        if not all("const" in each for each in texts):
            simple = [each for each in others if is_plain(each) and each["type"] in values.PATTERNS]
            others = [each for each in others if each not in simple]
            scalars = list(map(_scalar_source, simple))
            opened = values.openings({each["type"] for each in others})
            barred = ranges.merged([*opened, *(values.WHITESPACE if is_padded else ())])
        text = raw.one_of(texts, scalars, barred)
        other = nodes.sequence(self._json.value(others), space, closing)
        return nodes.choice([*options, nodes.sequence(space, nodes.choice([text, other]))])


def _scalar_source(branch: Branch) -> str:
    if "const" in branch:
        return lark.string(json.dumps(branch["const"]))
    return lark.regex(values.PATTERNS[branch["type"]])
