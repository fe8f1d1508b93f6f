"""Translates a constraint of any kind to a whole Lark grammar."""

from typing import Literal

from . import ebnf, lark
from .lark import GrammarError
from .matcher import Vocabulary
from .schema import SchemaError, engines
from .tags.formats import Reader
from .tree import nodes, writer
from .tree.fuel import Fuel

Kind = Literal[
    "regex",
    "choice",
    "json_schema",
    "closed_json_schema",
    "sglang_json_schema",
    "vllm_json_schema",
    "vllm_native_json_schema",
    "ebnf_grammar",
    "lark_grammar",
    "structural_tag",
    "closed_structural_tag",
]
# The kinds that hold JSON Schemas each have a twin, in which `schema/closing.py` closes them.
CLOSED: dict[Kind, Kind] = {
    "json_schema": "closed_json_schema",
    "structural_tag": "closed_structural_tag",
}
# These are closed too, and first refuse what an engine does.
_ENGINE_CHECKS = {
    "sglang_json_schema": engines.check_as_sglang,
    "vllm_json_schema": engines.check_as_vllm,
    "vllm_native_json_schema": engines.check_as_vllm_native,
}

CHOICE_SEPARATOR = "\ud800"  # It joins the strings of a choice, as no UTF-8 text contains it.
# Forcing would allow only the tokenizer's own spelling of fixed text, and so alter the logprobs.
_HEADER = '%llguidance {"no_forcing": true}'
ANY_JSON = "$$ANY$$"
_NO_TOKENS = Vocabulary([], [], [])
_CHOICE_TO_REGEX = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
_CHOICE_TO_REGEX[ord(CHOICE_SEPARATOR)] = "|"


def is_translated(kind: Kind) -> bool:
    """Tell whether we write the Lark. `cost.py` cannot judge a caller's own, so that is heavy."""
    return kind != "lark_grammar"


def translate(
    kind: Kind, text: str, vocabulary: Vocabulary = _NO_TOKENS, *, is_trial: bool = False
) -> tuple[str, list[str]]:
    """Return the grammar, a rule to a line, and the fixed strings that may be special tokens.

    A trial is short, and raises `OutOfFuel` if that is not enough.
    """
    try:
        if is_translated(kind):
            start, rules, literals = _parts(kind, text, vocabulary, Fuel(is_trial=is_trial))
            source = "\n".join([_HEADER, f"start: {start}", *rules])
        else:  # The header comes last, so that it outranks the caller's and keeps the line numbers.
            source, literals = f"{text}\n{_HEADER}", []
        source.encode()
    except RecursionError:
        raise GrammarError("is nested too deeply") from None
    except (UnicodeError, SchemaError) as error:
        raise GrammarError(str(error)) from None
    return source, literals


def _parts(
    kind: Kind, text: str, vocabulary: Vocabulary, fuel: Fuel
) -> tuple[str, list[str], list[str]]:
    if kind == "regex":
        return lark.regex(text), [], []
    if kind == "choice":
        return lark.regex(f"({text.translate(_CHOICE_TO_REGEX)})"), [], []
    is_closed = kind in CLOSED.values()
    if kind in ("json_schema", "closed_json_schema"):
        schema = True if text == ANY_JSON else lark.parse_json(text)
        return lark.json_schema(schema, is_closed=is_closed), [], []
    if check := _ENGINE_CHECKS.get(kind):
        check(schema := True if text == ANY_JSON else lark.parse_json(text))
        return lark.json_schema(schema, is_closed=True), [], []
    if kind == "ebnf_grammar":
        root, choices = ebnf.read(text, vocabulary, fuel), "alternatives in a group"
        if ebnf.is_regular(root):
            return *writer.as_lexeme(root, fuel), list(nodes.literals(root))
    else:
        root = Reader(vocabulary, fuel, is_closed=is_closed).read(text)
        choices = "tags or elements to choose from"
    lark.check_parts(nodes.widest_choice(root), choices, lark.MOST_CHOICES)
    start, rules = writer.as_rules(root, vocabulary, fuel)
    named = {id for each in nodes.walk(root) if isinstance(each, nodes.Tokens) for id in each.ids}
    ends = [vocabulary.tokens[id].decode(errors="ignore") for id in named & {*vocabulary.ends}]
    return start, rules, [*nodes.literals(root), *ends]
