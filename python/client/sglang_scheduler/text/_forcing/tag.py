"""The structural tag that forces tool calls, written as a family of models writes them.

A family's spelling is the `forced` key of its entry in reply_formats.json. The tag has only formats
that xgrammar has had since 0.1.27, which is why an optional part is a choice with an empty grammar.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sglang_scheduler.text._forcing.raw_values import Inexpressible, Parameter, parameters_of

Format = dict[str, Any]
Spelling = Mapping[str, Any]

_SLOT = re.compile(r"(\{(?:name|index|type|arguments)\})")
# A name or a key is written without escapes, so it must need none.
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(?:[-.][A-Za-z0-9_]+)*")
_ANY_TEXT: Format = {"type": "any_text"}
_JSON_TYPES = '"number" | "boolean" | "null" | "array" | "object"'


class Thought(NamedTuple):
    """A thinking block that comes before the calls."""

    opener: str = ""
    """This is empty if the prompt has it."""
    closer: str = ""
    """This is empty if the server starts the constraint only after it."""
    header: str = ""
    """This follows the closer, in a family whose calls are a message of their own."""
    is_optional: bool = False


def after_thought(thought: Thought | None, calls: Format) -> dict[str, Any]:
    """Return the whole structural tag."""
    before = []
    if thought and thought.closer:
        block = _sequence([_tag(thought.opener, _ANY_TEXT, thought.closer), thought.header])
        before.append(_optional(block) if thought.is_optional else block)
    # Models leave a blank line after a closing tag, but none inside a message's header.
    if thought and (not thought.closer or thought.closer.startswith("</")):
        before.append(_grammar(r"[ \n]{0,2}"))
    return {"type": "structural_tag", "format": _sequence([*before, calls])}


def after_text(marker: str, calls: Format) -> dict[str, Any]:
    """Return the whole tag for free text and then any calls, which begin with `marker`."""
    text = _ANY_TEXT | {"excludes": [marker.strip()]}
    return {"type": "structural_tag", "format": _sequence([text, _optional(calls)])}


def spelled_calls(
    spelling: Spelling, schemas: Mapping[str, Any], *, several: bool
) -> Format | None:
    """Return None if the spelling cannot guarantee arguments that fit these tools' schemas."""
    if "call" not in spelling:
        return None
    try:
        return _calls(spelling, schemas, several and "separator" in spelling)
    except Inexpressible:
        return None


def _calls(spelling: Spelling, schemas: Mapping[str, Any], several: bool) -> Format:
    head = _SLOT.split(spelling["call"])[0]
    rest = spelling["call"].removeprefix(head)
    begin, end = spelling.get("open", "") + head, spelling.get("close", "")
    calls = [_call(rest, spelling, name, schema) for name, schema in schemas.items()]
    if not several:
        return _sequence([begin, _either(calls), end])
    # The head of a call joins the separator, as older xgrammars take no empty one.
    listed = {
        "type": "tags_with_separator",
        "tags": [_tag("", call, "") for call in calls],
        "separator": spelling["separator"] + head,
        "at_least_one": True,
    }
    return _tag(begin, listed, end) if end else _sequence([begin, listed])


def _call(text: str, spelling: Spelling, name: str, schema: Any) -> Format:
    if not _PLAIN_NAME.fullmatch(name):
        raise Inexpressible
    arguments = _arguments(spelling, schema) if "json" in spelling else json_format(schema)
    slots: dict[str, Format | str] = {
        "{name}": name,
        "{index}": _grammar("[0-9]{1,4}"),
        "{arguments}": arguments,
    }
    return _filled(text, slots)


def _arguments(spelling: Spelling, schema: Any) -> Format:
    """Each argument comes at most once, in the schema's order."""
    parameters = parameters_of(schema, has_raw_text="text" in spelling)
    written = [_argument(spelling, each) for each in parameters]
    between = spelling.get("between", "")
    later = [_sequence([between, each]) for each in written]
    later = [w if p.is_required else _optional(w) for w, p in zip(later, parameters, strict=True)]
    if not between:
        return _sequence(later)
    choices = []  # Only the first argument has nothing before it, and any may be the first.
    for index, parameter in enumerate(parameters):
        choices.append(_sequence([written[index], *later[index + 1 :]]))
        if parameter.is_required:
            return _either(choices)
    return _either([*choices, _sequence([])])


def _argument(spelling: Spelling, parameter: Parameter) -> Format:
    if not _PLAIN_NAME.fullmatch(parameter.key):
        raise Inexpressible

    def around(kind: str) -> list[str]:
        return str(spelling[kind]).replace("{key}", parameter.key).split("{value}")

    choices = []
    for text in parameter.texts:
        before, after = around("text")
        closer = after.strip()
        if isinstance(text, str):
            if closer in text:
                raise Inexpressible
            choices.append(_sequence([before, text, after]))
        elif text is None:
            # The text ends at the closer, even if the model leaves out the space before that.
            choices.append(_sequence([_tag(before, _ANY_TEXT, closer), after.split(closer)[1]]))
        else:
            line = rf"[^\n\u{ord(closer[0]):04x}]{{{text[0]},{text[1]}}}"
            choices.append(_sequence([before, _grammar(line), after]))
    if parameter.json_schema is not None:
        before, after = around("json")
        head = _filled(before, {"{type}": _grammar(_JSON_TYPES)})
        choices.append(_sequence([head, json_format(parameter.json_schema), after]))
    return _either(choices)


def _filled(text: str, slots: Mapping[str, Format | str]) -> Format:
    return _sequence([slots.get(piece, piece) for piece in _SLOT.split(text)])


def _sequence(parts: Sequence[Format | str]) -> Format:
    """Join neighbouring strings, so that no marker is split between two formats."""
    elements: list[Format] = []
    for part in filter(None, parts):
        given: Format = {"type": "const_string", "value": part} if isinstance(part, str) else part
        for each in given["elements"] if given["type"] == "sequence" else [given]:
            if elements and elements[-1]["type"] == each["type"] == "const_string":
                elements[-1] = each | {"value": elements[-1]["value"] + each["value"]}
            elif each != _grammar('""'):
                elements.append(each)
    if len(elements) > 1:
        return {"type": "sequence", "elements": elements}
    return elements[0] if elements else _grammar('""')


def _either(choices: list[Format]) -> Format:
    return choices[0] if len(choices) == 1 else {"type": "or", "elements": choices}


def _optional(part: Format) -> Format:
    return _either([part, _sequence([])])


def _tag(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _grammar(expression: str) -> Format:
    return {"type": "grammar", "grammar": f"root ::= {expression}"}


def json_format(schema: Any) -> Format:
    return {"type": "json_schema", "json_schema": schema}
