"""Compiling a request's constraint, off the event loop."""

import asyncio
import dataclasses
from functools import partial

from ...engine.request import Request
from ...grammar import GrammarError, Kind
from .. import checks, executors, limits
from ..deployment import Deployment
from ..errors import Infeasible, invalid
from .pending import Step


def constraint_step(field: str, kind: Kind, text: str, deployment: Deployment) -> Step:
    checks.count(field, len(text), limits.GRAMMAR_CHARS, "characters")
    checks.has_tokenizer(deployment, {field: True})

    async def step(request: Request) -> Request:
        assert deployment.grammars is not None
        try:
            work = partial(deployment.grammars.compile, kind, text)
            constraint = await executors.run_within(
                executors.GRAMMARS, work, limits.GRAMMAR_SECONDS
            )
        except asyncio.TimeoutError:
            problem = f"takes over {limits.GRAMMAR_SECONDS} s to compile"
            raise invalid(field, problem, Infeasible) from None
        except GrammarError as error:
            raise invalid(field, str(error), Infeasible) from None
        return dataclasses.replace(request, constraint=constraint)

    return step
