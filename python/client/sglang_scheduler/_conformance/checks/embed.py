"""Checks of embeddings, in each layout that a reply has."""

import math
from collections.abc import Sequence

from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._conformance.replies import Embedding
from sglang_scheduler._conformance.requests import PROMPT
from sglang_scheduler._conformance.target import Target, fresh_prompt
from sglang_scheduler._conformance.verdicts import Skipped, close, equal, expect


def _start(target: Target, ids: Sequence[int]) -> Call[list[Embedding]]:
    if target.generates:
        raise Skipped("the model does not embed")
    return target.adapter.embed(ids)


def _layouts(call: Call[list[Embedding]]) -> list[Embedding]:
    filled = [each for each in call.result() if each.values]
    expect(filled, "the embedding", "some values", [])
    return filled


def _vector(target: Target, ids: Sequence[int]) -> list[float]:
    return _layouts(_start(target, ids))[0].values


def _same(what: str, actual: Sequence[float], expected: Sequence[float], target: Target) -> None:
    equal(f"{what}: the length", len(actual), len(expected))
    # The tolerance is for logprobs. A vector's relative error is several times smaller.
    bound = target.tolerance / 4 * max(math.hypot(*expected), 1)
    close(f"{what}: the distance", math.dist(actual, expected), 0, bound)


def check_length_is_embedding_dim(target: Target) -> None:
    for layout in _layouts(_start(target, PROMPT)):
        equal(target.dialect.name_of("dimensions"), layout.dimensions, len(layout.values))


def check_counts_the_prompt(target: Target) -> None:
    for layout in _layouts(_start(target, PROMPT)):
        equal("prompt_tokens", layout.prompt_tokens, len(PROMPT))


def check_values_are_finite(target: Target) -> None:
    vector = _vector(target, PROMPT)
    expect(
        all(map(math.isfinite, vector)) and any(vector), "the values", "finite, not all 0", vector
    )


def check_layouts_agree(target: Target) -> None:
    layouts = _layouts(_start(target, PROMPT))
    if len(layouts) < 2:
        raise Skipped("the server fills one layout")
    equal("the nested vector", layouts[1].values, layouts[0].values)


def check_reads_the_whole_input(target: Target) -> None:
    vector = _vector(target, PROMPT)
    for which, ids in (("first", [65, *PROMPT[1:]]), ("last", [*PROMPT[:-1], 65])):
        other = _vector(target, ids)
        expect(other != vector, f"the vector with another {which} token", "a different one", other)


def check_is_batch_invariant(target: Target) -> None:
    target.need_room(50)
    alone = _vector(target, PROMPT)
    others = [_start(target, fresh_prompt(50)) for _ in range(3)]
    _same("beside longer inputs", _vector(target, PROMPT), alone, target)
    for call in others:
        call.expect_success()


def _refuses(target: Target, what: str, ids: Sequence[int]) -> None:
    call = _start(target, ids)
    expect(call.is_refused(), f"the answer to {what}", "a refusal", call.outline())
    target.expect_serving(what)


def check_empty_input_is_refused(target: Target) -> None:
    target.need_risk()
    _refuses(target, "no tokens", [])


def check_long_input_is_refused(target: Target) -> None:
    target.need_risk()
    # The stated limit may keep a few tokens for output, which an input to Embed can use.
    _refuses(target, "an overlong input", target.overlong_prompt() + list(PROMPT[:1]) * 16)
