"""SGLang's sampling parameters as the worker's."""

import contextlib
from dataclasses import replace
from typing import Any

from ...front_end import sglang
from ...worker import checks, limits
from ...worker.errors import invalid, quote
from ...worker.generation.constraints import one_of_strings
from ...worker.generation.params import GenerateParams, Grammar
from ...worker.generation.transcript import TextFormat
from ..encoding import encode
from ..errors import Malformed
from ..fields import Fields, typed
from ..route import Served

_REFUSED = ("stop_regex", "watermark")
_KNOWN = frozenset(
    (
        *(*sglang.SAMPLING_FIELDS, *sglang.CONSTRAINTS, *_REFUSED, "choice", "beam_width"),
        *("ignore_eos", "sampling_seed", "custom_params", "use_remaining_context"),
        *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim"),
    )
)


def check_names(fields: Fields) -> None:
    for name in fields.values:
        if name not in _KNOWN:
            raise invalid(fields.path(quote(name)[1:-1]), "is not a known field", Malformed)


def with_sampling(params: GenerateParams, fields: Fields, served: Served) -> GenerateParams:
    """Fill in what `fields` holds under SGLang's names, and the defaults of the others.

    `max_new_tokens` is 128 if it is absent, and has no limit if it is null. A name in
    `params.field_names` is kept for errors.
    """
    fields.refuse(*_REFUSED)
    _check_ranges(fields)
    if not fields.get("spaces_between_special_tokens", bool, True):
        served.ignored.note(fields.path("spaces_between_special_tokens"))
    is_unlimited = "max_new_tokens" in fields.values
    is_unlimited |= fields.get("use_remaining_context", bool, False)
    most = fields.get("max_new_tokens", int, None if is_unlimited else sglang.DEFAULT_NEW_TOKENS)
    text_format = TextFormat(
        skip_special_tokens=fields.get("skip_special_tokens", bool, True),
        keeps_stop=fields.get("no_stop_trim", bool, False),
    )
    names = {name: fields.path(name) for name in sglang.SAMPLING_FIELDS}
    stop = fields.values.get("stop")
    return replace(
        params,
        field_names={**names, **params.field_names},
        output_text=None if served.worker.deployment.config.skip_tokenizer_init else text_format,
        n=fields.get("n", int, 1),
        seed=fields.get("sampling_seed", int, None),
        stream_interval=fields.get("stream_interval", int, 1),
        temperature=fields.get("temperature", float, 1.0),
        top_k=fields.get("top_k", int, -1),
        top_p=fields.get("top_p", float, 1.0),
        min_p=fields.get("min_p", float, 0.0),
        frequency_penalty=fields.get("frequency_penalty", float, 0.0),
        presence_penalty=fields.get("presence_penalty", float, 0.0),
        repetition_penalty=fields.get("repetition_penalty", float, 1.0),
        logit_bias=_logit_bias(fields, served.worker.deployment.metadata.vocab_size),
        grammar=_grammar(fields),
        processor_arguments=_arguments(fields, params.logit_processor, served),
        max_new_tokens=most,
        limit_must_fit=fields.has("max_new_tokens"),
        min_new_tokens=fields.get("min_new_tokens", int, 0),
        stop=[stop] if isinstance(stop, str) else fields.list_of("stop", str),
        stop_token_ids=fields.list_of("stop_token_ids", int),
        ignore_eos=fields.get("ignore_eos", bool, False),
    )


def _check_ranges(fields: Fields) -> None:
    """The worker would take these zeros as unset, which JSON can tell apart."""
    for name, kind in (("top_k", int), ("top_p", float), ("repetition_penalty", float)):
        if fields.get(name, kind, 1) == 0:
            raise invalid(fields.path(name), "must not be 0; leave it out for no effect")
    if (width := fields.get("beam_width", int, 1)) != 1:
        raise invalid(fields.path("beam_width"), f"must be 1, got {width}; there is no beam search")


def _logit_bias(fields: Fields, vocab_size: int) -> dict[str, float]:
    field, biases = fields.path("logit_bias"), fields.get("logit_bias", dict, None) or {}
    checks.count(field, len(biases), vocab_size)
    if set(map(type, biases.values())) <= {int, float}:  # A batch may have a million in all.
        with contextlib.suppress(OverflowError):
            return dict(zip(biases, map(float, biases.values()), strict=True))
    return {key: typed(field, bias, float, strict=True) for key, bias in biases.items()}


def _grammar(fields: Fields) -> Grammar | None:
    texts = {name: text for name in sglang.CONSTRAINTS if (text := fields.get(name, str, ""))}
    choices = fields.list_of("choice", str)
    field = ", ".join(map(fields.path, [*texts, "choice"] if choices else texts))
    if len(texts) + bool(choices) > 1:
        raise invalid(field, "only one of them may be set")
    for name, text in texts.items():
        return Grammar(field, sglang.CONSTRAINTS[name], text)
    return one_of_strings(field, choices) if choices else None


def _arguments(fields: Fields, processor: str, served: Served) -> dict[str, Any]:
    if not (arguments := fields.get("custom_params", dict, None)):
        return {}
    field = fields.path("custom_params")
    checks.count(field, len(encode(arguments)), limits.CUSTOM_PARAMS_BYTES, "bytes")
    if not processor:
        served.ignored.note(field)
    return arguments
