"""The grammars that requests ask for, and their compiling off the event loop."""

import dataclasses
import re
from collections.abc import Sequence

from ...engine.request import Request
from ...grammar import CHOICE_SEPARATOR, CLOSED, GrammarError
from ...grammar.compiler import NoRoom
from ...grammar.stop_tokens import WithStopTokens
from .. import checks, limits
from ..deployment import Deployment
from ..errors import CallError, ErrorKind, Infeasible, invalid
from .params import GenerateParams, Grammar
from .pending import Step
from .prompts import need_tokenizer

_COMMENT = re.compile("(#|//).*")


def any_json_object(field: str) -> Grammar:
    return Grammar(field, "json_schema", '{"type": "object"}')


def ebnf_or_lark(field: str, text: str) -> Grammar:
    """Take a grammar as Lark unless it defines a rule with `::=`, as vLLM does."""
    checks.count(field, len(text), limits.GRAMMAR_CHARS, "characters")
    is_ebnf = "::=" in _COMMENT.sub("", text)
    return Grammar(field, "ebnf_grammar" if is_ebnf else "lark_grammar", text)


def one_of_strings(field: str, choices: Sequence[str]) -> Grammar:
    if not choices:
        raise invalid(field, "must hold at least one string")
    checks.count(field, len(choices), limits.GRAMMAR_CHARS)
    return Grammar(field, "choice", CHOICE_SEPARATOR.join(choices))


def constraint_step(grammar: Grammar, params: GenerateParams, deployment: Deployment) -> Step:
    (field, kind, text), semantics = grammar, params.semantics
    if kind == "json_schema" and semantics.schema_kind:
        kind = semantics.schema_kind
    elif semantics.closes_schemas:
        kind = CLOSED.get(kind, kind)
    checks.count(field, len(text), limits.GRAMMAR_CHARS, "characters")
    need_tokenizer(field, deployment)

    async def step(request: Request) -> Request:
        assert deployment.grammars is not None
        try:
            constraint = await deployment.grammars.compile(kind, text, request.n)
        except GrammarError as error:
            raise invalid(field, str(error), Infeasible) from None
        except NoRoom as error:
            raise CallError(ErrorKind.EXHAUSTED, f"{field}: there is no room: {error}") from None
        if semantics.stop_tokens_end_constraint and params.stop_token_ids:
            eos = deployment.metadata.eos_token_ids[0]
            stop_ids, is_tag = frozenset(params.stop_token_ids), grammar.kind == "structural_tag"
            constraint = WithStopTokens(constraint, stop_ids, eos, may_complete=is_tag)
        return dataclasses.replace(request, constraint=constraint)

    return step
