"""Translates a constraint of any kind to a whole Lark grammar."""

from typing import Literal

from . import ebnf, lark
from .lark import GrammarError
from .tags import Tags

Kind = Literal["regex", "choice", "json_schema", "ebnf_grammar", "structural_tag"]

CHOICE_SEPARATOR = "\ud800"  # It joins the strings of a choice, as no UTF-8 text contains it.
# Forcing would allow only the tokenizer's own spelling of fixed text, and so alter the logprobs.
_HEADER = '%llguidance {"no_forcing": true}'
_ANY_JSON = "$$ANY$$"
_CHOICE_TO_REGEX = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
_CHOICE_TO_REGEX[ord(CHOICE_SEPARATOR)] = "|"


def translate(kind: Kind, text: str) -> tuple[str, list[str]]:
    """Return the grammar, a rule to a line, and the fixed strings that may be special tokens."""
    try:
        start, rules, literals = _parts(kind, text)
        source = "\n".join([_HEADER, f"start: {start}", *rules])
        source.encode()
    except RecursionError:
        raise GrammarError("is nested too deeply") from None
    except UnicodeError as error:
        raise GrammarError(str(error)) from None
    return source, literals


def _parts(kind: Kind, text: str) -> tuple[str, list[str], list[str]]:
    if kind == "regex":
        return lark.regex(text), [], []
    if kind == "choice":
        return lark.regex(f"({text.translate(_CHOICE_TO_REGEX)})"), [], []
    if kind == "json_schema":
        return lark.json_schema(True if text == _ANY_JSON else lark.parse_json(text)), [], []
    if kind == "ebnf_grammar":
        return *ebnf.translate(text, "ebnf", stands_alone=True), []
    tags = Tags(text)
    return tags.start, tags.rules, tags.literals
