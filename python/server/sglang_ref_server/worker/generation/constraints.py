"""The grammars that requests ask for, and their compiling off the event loop."""

import asyncio
import dataclasses
from collections.abc import Sequence
from functools import partial

from ...engine.request import Request
from ...grammar import GrammarError
from .. import checks, executors, limits
from ..deployment import Deployment
from ..errors import Infeasible, invalid
from .params import Grammar
from .pending import Step
from .prompts import need_tokenizer


def any_json_object(field: str) -> Grammar:
    return Grammar(field, "json_schema", '{"type": "object"}')


def one_of_strings(field: str, choices: Sequence[str]) -> Grammar:
    if not choices:
        raise invalid(field, "must hold at least one string")
    size = len(choices) + sum(map(len, choices))
    checks.count(field, size, limits.GRAMMAR_CHARS, "characters")
    escapes = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
    return Grammar(field, "regex", f"({'|'.join(each.translate(escapes) for each in choices)})")


def constraint_step(grammar: Grammar, deployment: Deployment) -> Step:
    field, kind, text = grammar
    checks.count(field, len(text), limits.GRAMMAR_CHARS, "characters")
    need_tokenizer(field, deployment)

    async def step(request: Request) -> Request:
        assert deployment.grammars is not None
        work = partial(deployment.grammars.compile, kind, text)
        threads = deployment.executors.grammars
        try:
            constraint = await executors.run_within(threads, work, limits.GRAMMAR_SECONDS)
        except asyncio.TimeoutError:
            problem = f"takes over {limits.GRAMMAR_SECONDS} s to compile"
            raise invalid(field, problem, Infeasible) from None
        except GrammarError as error:
            raise invalid(field, str(error), Infeasible) from None
        return dataclasses.replace(request, constraint=constraint)

    return step
