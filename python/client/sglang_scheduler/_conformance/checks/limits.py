"""Checks of the token limit and the context's end."""

from sglang_scheduler._conformance.calls import expect_refusal
from sglang_scheduler._conformance.requests import Request
from sglang_scheduler._conformance.target import Target, fresh_prompt
from sglang_scheduler._conformance.verdicts import Skipped, equal, expect


def _fill_the_context(target: Target, tokens: int | None) -> None:
    limit = target.input_limit
    if limit > target.settings.max_prompt_tokens:
        raise Skipped(f"it needs --max-prompt-tokens {limit}")
    prompt = fresh_prompt(limit - 4)
    most = limit + target.dialect.reserved_tokens
    if tokens and target.dialect.refuses_excess_tokens:
        call = target.finish(Request(prompt=prompt, tokens=tokens))
        expect_refusal(call, f"a limit of {tokens} after {len(prompt)} prompt tokens")
        tokens = most - len(prompt)
    sample = target.sample(prompt=prompt, tokens=tokens)
    equal("the ending", sample.ending, ("length", None))
    total = len(prompt) + len(sample.ids)
    expect(limit <= total <= most, "prompt plus output", f"{limit} to {most} tokens", total)


def check_max_new_tokens(target: Target) -> None:
    for tokens in (1, 7):
        equal("the count of tokens", len(target.sample(tokens=tokens).ids), tokens)


def check_reason_is_length(target: Target) -> None:
    for stream in (False, True):
        equal("the ending", target.sample(stream=stream).ending, ("length", None))


def check_zero_is_not_unset(target: Target) -> None:
    if target.dialect.refuses_zero_tokens:
        expect_refusal(target.start(Request(tokens=0)), f"{target.dialect.name_of('tokens')} 0")
    else:
        sample = target.sample(tokens=0)
        equal("the ids and the ending", (sample.ids, sample.ending), ([], ("length", None)))


def check_output_ends_with_the_context(target: Target) -> None:
    _fill_the_context(target, 64)


def check_unset_runs_to_the_context(target: Target) -> None:
    _fill_the_context(target, None)


def check_long_prompt_is_refused(target: Target) -> None:
    prompt = target.overlong_prompt()
    for stream in (False, True):
        call = target.start(Request(prompt=prompt, stream=stream))
        expect_refusal(call, f"{len(prompt)} prompt tokens, stream={stream}")


def check_refusal_gives_the_length(target: Target) -> None:
    prompt = target.overlong_prompt()
    error = target.start(Request(prompt=prompt)).error()
    expect(str(len(prompt)) in (error or ""), "the error", f"one that says {len(prompt)}", error)
