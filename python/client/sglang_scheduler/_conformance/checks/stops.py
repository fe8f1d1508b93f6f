"""Checks of how a sample ends. A large bias makes any model say the token that a check needs."""

from typing import Any

from sglang_scheduler._conformance.requests import PROMPT
from sglang_scheduler._conformance.samples import Sample
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import Skipped, equal, expect

_TOKEN = PROMPT[0]


def _eos(target: Target) -> int:
    if not target.dialect.has_placeholder_eos and target.model.eos_token_ids:
        return target.model.eos_token_ids[0]
    if (token := target.tokenizer.eos_token_id) is None:
        raise Skipped("neither the server nor its tokenizer names an EOS token")
    return token


def _repeating(
    target: Target, token: int, tokens: int = 6, stream: bool = False, **sampling: Any
) -> Sample:
    sampling = {"ignore_eos": False, **sampling}
    return target.sample(
        tokens=tokens, top=0, stream=stream, bias={token: FORCE}, sampling=sampling
    )


def check_eos(target: Target) -> None:
    eos = _eos(target)
    sample = _repeating(target, eos)
    equal("the ids", sample.ids, [eos])
    named, unnamed = ("stop", eos), ("stop", None)
    endings = [named] if target.dialect.names_matched_eos else [named, unnamed]
    expect(sample.ending in endings, "the ending", repr(endings[-1]), sample.ending)


def check_ignore_eos(target: Target) -> None:
    eos = _eos(target)
    equal("the ids", _repeating(target, eos, 3, ignore_eos=True).ids, [eos] * 3)


def check_token_id(target: Target) -> None:
    equal(
        "the ending", _repeating(target, _TOKEN, stop_token_ids=[_TOKEN]).ending, ("stop", _TOKEN)
    )


def check_token_stays_in_the_output(target: Target) -> None:
    for stream in (False, True):
        sample = _repeating(target, _TOKEN, stream=stream, stop_token_ids=[_TOKEN])
        equal("the ids", sample.ids, [_TOKEN])
        equal("the count of logprobs", len(sample.logprobs), 1)
        equal("completion_tokens", sample.complete.completion_tokens, 1)


def check_token_outranks_the_limit(target: Target) -> None:
    sample = _repeating(target, _TOKEN, 1, stop_token_ids=[_TOKEN])
    equal("the ending", sample.ending, ("stop", _TOKEN))


def check_ignore_eos_rule_for_token_ids(target: Target) -> None:
    """On some protocols ignore_eos also turns the stop tokens off."""
    sample = _repeating(target, _TOKEN, ignore_eos=True, stop_token_ids=[_TOKEN])
    expected = 6 if target.dialect.ignore_eos_disables_stop_tokens else 1
    equal("the count of tokens", len(sample.ids), expected)


def check_min_new_tokens(target: Target) -> None:
    ids = _repeating(target, _TOKEN, min_new_tokens=3, stop_token_ids=[_TOKEN]).ids
    equal("where the stop token is", [each == _TOKEN for each in ids], [False] * 3 + [True])


def check_string_across_tokens(target: Target) -> None:
    token, text = target.letter()
    for stream in (False, True):
        sample = _repeating(target, token, stream=stream, stop=["never", text * 3])
        equal("the ids", sample.ids, [token] * 3)
        equal("the ending", sample.ending, ("stop", text * 3))


def check_string_across_chunks(target: Target) -> None:
    token, text = target.letter()
    for interval in (1, 2, 3):
        sample = _repeating(target, token, stream=True, stop=[text * 3], stream_interval=interval)
        equal(f"the ids with stream_interval {interval}", sample.ids, [token] * 3)


def check_string_is_not_sought_in_the_prompt(target: Target) -> None:
    token, text = target.letter()
    prompt, sampling = [*PROMPT, token, token], {"stop": [text * 3]}
    sample = target.sample(prompt=prompt, tokens=6, bias={token: FORCE}, sampling=sampling)
    equal("the ids", sample.ids, [token] * 3)


def check_partial_string_is_released(target: Target) -> None:
    token, text = target.letter()
    sample = _repeating(target, token, 4, stream=True, stop=[text * 5])
    equal("the ids", sample.ids, [token] * 4)
    equal("the ending", sample.ending, ("length", None))


def check_multi_byte_string(target: Target) -> None:
    target.need_field("matched_stop")
    sampling = {"regex": "aΔb(cd){20}", "stop": ["Δc", "Δb"], "ignore_eos": False}
    equal("the ending", target.sample(tokens=16, sampling=sampling).ending, ("stop", "Δb"))


def check_broken_utf8_flows(target: Target) -> None:
    tokenizer = target.tokenizer
    ids = tokenizer.encode("\U00013000", add_special_tokens=False)
    broken = [each for each in ids if tokenizer.decode([each]).endswith("\ufffd")]
    if not broken:
        raise Skipped("the tokenizer has no token for a part of a character")
    sample = _repeating(target, broken[-1], 24, stream=True, stop=["never"])
    equal("the ids", sample.ids, [broken[-1]] * 24)
    filled = sum(bool(chunk.ids) for chunk in sample.chunks)
    expect(filled, "the chunks with tokens", "at least one", filled)
