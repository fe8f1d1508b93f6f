"""The grammars that requests ask for, and their compiling off the event loop."""

import dataclasses
from collections.abc import Sequence

from ...engine.request import Request
from ...grammar import CHOICE_SEPARATOR, GrammarError
from ...grammar.compiler import NoRoom
from .. import checks, limits
from ..deployment import Deployment
from ..errors import CallError, ErrorKind, Infeasible, invalid
from .params import Grammar
from .pending import Step
from .prompts import need_tokenizer


def any_json_object(field: str) -> Grammar:
    return Grammar(field, "json_schema", '{"type": "object"}')


def one_of_strings(field: str, choices: Sequence[str]) -> Grammar:
    if not choices:
        raise invalid(field, "must hold at least one string")
    checks.count(field, len(choices), limits.GRAMMAR_CHARS)
    return Grammar(field, "choice", CHOICE_SEPARATOR.join(choices))


def constraint_step(grammar: Grammar, deployment: Deployment) -> Step:
    field, kind, text = grammar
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
        return dataclasses.replace(request, constraint=constraint)

    return step
