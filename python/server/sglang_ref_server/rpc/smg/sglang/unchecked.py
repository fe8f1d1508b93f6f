"""What becomes of values that SGLang's gRPC server passes to its scheduler unchecked."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ....worker.errors import EngineDeath, quote
from ....worker.generation.params import EmbedParams, GenerateParams
from ....worker.worker import Worker
from .dialects import Dialect

_log = logging.getLogger(__name__)
_FACTORS = ("temperature", "frequency_penalty", "presence_penalty", "repetition_penalty")


def _check_prompt(params: GenerateParams | EmbedParams, worker: Worker) -> None:
    """Raise `EngineDeath` for a prompt that the model cannot run, unless it is too long to try."""
    deployment, field, prompt = worker.deployment, params.field("prompt"), params.prompt
    assert not isinstance(prompt, str)
    if not prompt:
        raise EngineDeath(params.request_id, f"{field} is empty")
    if len(prompt) <= params.semantics.longest_prompt(deployment):
        for reason in _outside(field, prompt, deployment.metadata.vocab_size):
            raise EngineDeath(params.request_id, reason)


def check_embed(params: EmbedParams, worker: Worker) -> None:
    """Raise `EngineDeath` for an input that the model cannot run."""
    _check_prompt(params, worker)
    if worker.deployment.capabilities.segment_count > 1 and not params.token_type_ids:
        raise EngineDeath(params.request_id, "token_type_ids is empty, but the model has segments")


def as_engine_takes(params: GenerateParams, dialect: Dialect, worker: Worker) -> GenerateParams:
    """Drop the values that the engine overlooks, or raise `EngineDeath`."""
    _check_prompt(params, worker)
    size = worker.deployment.metadata.vocab_size
    bias = _bias(params, size)
    for reason in _causes_of_death(params, dialect, worker):
        raise EngineDeath(params.request_id, reason)
    stop_ids = [each for each in params.stop_token_ids if each < size]
    params = replace(params, logit_bias=bias, stop_token_ids=stop_ids)
    if params.adapter and not worker.adapters:
        _log.warning("ignoring lora_id %s, as an engine without LoRA does", quote(params.adapter))
        params = replace(params, adapter="", cache_salt=params.adapter)  # It still keys the cache.
    return params


def _causes_of_death(params: GenerateParams, dialect: Dialect, worker: Worker) -> Iterator[str]:
    field, size = params.field, worker.deployment.metadata.vocab_size
    if params.stop and dialect.stop_strings_kill:
        yield f"{field('stop')} is not empty"
    if params.logprobs:
        yield from _outside(field("token_ids_logprob"), params.token_ids_logprob, size)
        if params.top_logprobs > size:
            yield f"{field('top_logprobs')} is above the vocabulary's {size} tokens"
    if params.min_new_tokens:  # The stop tokens are then banned by their index.
        yield from _outside(field("stop_token_ids"), params.stop_token_ids, size)
    if params.adapter and worker.adapters and not worker.adapters.find(params.adapter):
        yield f"{field('adapter')} names no loaded adapter"
    is_cold = 0 <= params.temperature < params.semantics.greedy_below
    if not (is_cold or params.top_k == 1 or params.top_k < -1):
        emptying = {"top_p": params.top_p < 0, "min_p": params.min_p > 1}
        emptying |= {name: math.isnan(getattr(params, name)) for name in _FACTORS}
        for name in filter(emptying.get, emptying):
            yield f"{field(name)} {getattr(params, name):g} leaves nothing to draw from"
        if not all(bias < math.inf for bias in params.logit_bias.values()):
            yield f"{field('logit_bias')} has a value that leaves nothing to draw from"


def _outside(field: str, ids: Iterable[int], size: int) -> Iterator[str]:
    return (f"{field} has {each}, outside the vocabulary" for each in ids if each >= size)


def _bias(params: GenerateParams, size: int) -> Mapping[int, float]:
    """The keys index a tensor, so a negative one counts from the vocabulary's end."""
    try:
        return {range(size)[int(key)]: value for key, value in params.logit_bias.items()}
    except (IndexError, ValueError):
        reason = f"{params.field('logit_bias')} has a key that is no token id"
        raise EngineDeath(params.request_id, reason) from None
