"""A constraint that is given as one text, as the worker's grammar."""

from ...grammar import ANY_JSON
from ...worker.errors import invalid
from ...worker.generation.constraints import ebnf_or_lark, one_of_strings
from ...worker.generation.params import Grammar


def text_grammar(field: str, name: str, text: str) -> Grammar:
    """The name is "regex", "grammar", "structural_tag", or the protocol's word for a schema."""
    if name == "regex":
        if "\0" in text:
            raise invalid(field, "must not hold a NUL character")
        return Grammar(field, "regex", text) if text else one_of_strings(field, [""])
    if not text.strip():
        raise invalid(field, "must not be empty")
    if name == "grammar":
        return ebnf_or_lark(field, text)
    if name == "structural_tag":
        return Grammar(field, "structural_tag", text)
    if text == ANY_JSON:  # Only SGLang has this word.
        raise invalid(field, "is not valid JSON")
    return Grammar(field, "json_schema", text)
