"""The one check of sampling parameters, for every protocol."""

import math

from ...checkpoint.metadata import ModelMetadata
from ...engine.request import Logprobs, Sampling, Stopping
from .. import checks, limits
from ..errors import EngineDeath, invalid, quote
from .params import GenerateParams

_MAX_ID_DIGITS = 10
_FLOAT32_MAX = 3.4e38


def check_sampling(params: GenerateParams, vocab_size: int) -> Sampling:
    def number(name: str, low: float, high: float = math.inf) -> float:
        if not semantics.checks_ranges:
            low, high = -_FLOAT32_MAX, _FLOAT32_MAX
        return checks.number(params.field(name), getattr(params, name), low, high)

    def share(name: str) -> float:
        return min(max(number(name, 0, 1), 0.0), 1.0)

    semantics = params.semantics
    temperature = abs(number("temperature", 0, semantics.max_temperature))
    is_greedy = not temperature or temperature < semantics.greedy_below
    if is_greedy and params.n > 1 and not semantics.greedy_allows_n:
        raise invalid(params.field("n"), f"must be 1 when the temperature is 0, got {params.n}")
    top_k = int(number("top_k", -1))
    top_k = 1 if top_k < -1 else top_k
    return Sampling(
        temperature=0.0 if is_greedy else max(temperature, semantics.min_temperature),
        top_k=top_k if 0 < top_k < vocab_size else None,
        top_p=share("top_p") or 1.0,
        min_p=share("min_p"),
        frequency_penalty=number("frequency_penalty", -2, 2),
        presence_penalty=number("presence_penalty", -2, 2),
        repetition_penalty=number("repetition_penalty", 0, semantics.max_repetition_penalty) or 1.0,
        logit_bias=_logit_bias(params, vocab_size),
        penalises_prompt=semantics.penalises_prompt,
        bias_first=semantics.bias_first,
        renormalises=semantics.renormalises,
        greedy_in_batch=semantics.greedy_batch_skips_temperature and (is_greedy or top_k == 1),
    )


def check_stopping(params: GenerateParams, metadata: ModelMetadata) -> Stopping:
    semantics, vocab_size = params.semantics, metadata.vocab_size
    stop_ids = checks.token_ids(
        params.field("stop_token_ids"),
        params.stop_token_ids,
        vocab_size,
        semantics.max_stop_token_ids or vocab_size,
    )
    ending = frozenset((*stop_ids, *metadata.eos_token_ids))
    without_eos = frozenset(stop_ids if semantics.ignore_eos_keeps_stop_ids else ())
    least_field, most = params.field("min_new_tokens"), params.max_new_tokens
    least = checks.integer(least_field, params.min_new_tokens, 0, limits.NEW_TOKENS)
    if most is not None:
        most_field = params.field("max_new_tokens")
        checks.integer(most_field, most, semantics.least_max_new_tokens, limits.NEW_TOKENS)
        if least > most and semantics.checks_ranges:
            problem = f"must not exceed {most_field.rpartition('.')[2]}, which is {most}"
            raise invalid(least_field, f"{problem}, got {least}")
    must_go_on = params.require_reasoning and params.grammar and not params.ignore_eos
    held = metadata.eos_token_ids if must_go_on and not semantics.may_end_before_constraint else ()
    return Stopping(
        max_new_tokens=most,
        token_ids=without_eos if params.ignore_eos else ending,
        strings=_stop_strings(params),
        min_new_tokens=least,
        banned_before_min=ending,
        banned_before_constraint=frozenset(held),
        strings_before_min=semantics.strings_before_min,
        strings_see_special_tokens=params.stop_sees_special_tokens,
        strings_see_stop_token=params.stop_sees_stop_token,
        earliest_string_wins=semantics.earliest_string_wins,
        holds_partial_match=semantics.holds_partial_match,
        ends_with_constraint=semantics.ends_with_constraint,
        ends_late_with_constraint=semantics.ends_late_with_constraint,
    )


def check_logprobs(params: GenerateParams, vocab_size: int) -> Logprobs | None:
    if not params.logprobs:
        return None
    field = params.field("token_ids_logprob")
    return Logprobs(
        top=check_top_logprobs(params, "top_logprobs", vocab_size),
        token_ids=checks.token_ids(
            field, params.token_ids_logprob, vocab_size, limits.REQUESTED_LOGPROBS
        ),
        raw=params.semantics.raw_logprobs,
        ranks=params.ranks,
    )


def check_top_logprobs(params: GenerateParams, name: str, vocab_size: int) -> int:
    most = min(vocab_size, params.semantics.max_top_logprobs)
    return checks.integer(params.field(name), getattr(params, name), 0, most)


def check_some_token_is_left(
    params: GenerateParams, sampling: Sampling, stopping: Stopping, vocab_size: int
) -> None:
    banned = {token_id for token_id, bias in sampling.logit_bias.items() if bias == -math.inf}
    if len(banned | stopping.banned_before_constraint) == vocab_size:
        raise invalid(params.field("logit_bias"), "bans every token")
    if stopping.min_new_tokens and len(banned | stopping.banned_before_min) == vocab_size:
        problem = "cannot be met, as every token stops or is banned"
        raise invalid(params.field("min_new_tokens"), problem)


def check_engine_survives(params: GenerateParams, stopping: Stopping) -> None:
    semantics, field = params.semantics, params.field
    if len(params.logit_bias) > (most := semantics.survives_biases):
        raise EngineDeath(params.request_id, f"{field('logit_bias')} has over {most} entries")
    if stopping.min_new_tokens and len(stopping.banned_before_min) > semantics.survives_bans:
        reason = (
            f"{field('min_new_tokens')} bans over {semantics.survives_bans} stop and EOS tokens"
        )
        raise EngineDeath(params.request_id, reason)


def _logit_bias(params: GenerateParams, vocab_size: int) -> dict[int, float]:
    field, checked = params.field("logit_bias"), {}
    checks.count(field, len(params.logit_bias), vocab_size)
    for key, value in params.logit_bias.items():
        token_id = _decimal(key) if isinstance(key, str) else key
        if token_id is None or not 0 <= token_id < vocab_size:
            raise invalid(field, f"{quote(str(key))} is not a token id from 0 to {vocab_size - 1}")
        if not value < math.inf:
            problem = f"the bias of token {token_id} must be finite or -inf, got {value}"
            raise invalid(field, problem)
        checked[token_id] = value
    return checked


def _decimal(text: str) -> int | None:
    """Accept one spelling for each id, so that "7" and "07" cannot disagree."""
    is_plain = text.isdecimal() and len(text) <= _MAX_ID_DIGITS and str(int(text)) == text
    return int(text) if is_plain else None


def _stop_strings(params: GenerateParams) -> tuple[str, ...]:
    field = params.field("stop")
    checks.count(field, len(params.stop), params.semantics.max_stop_strings)
    for stop in params.stop:
        if not stop:
            raise invalid(field, "must not hold an empty string")
        checks.count(field, len(stop), limits.STOP_STRING_CHARS, "characters in one string")
    return tuple(params.stop)
