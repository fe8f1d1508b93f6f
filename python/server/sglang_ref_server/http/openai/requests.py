"""What chats and completions have in common, as a body of /generate and then as parameters."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ...front_end import sglang
from ...worker import checks, limits
from ...worker.deployment import Deployment
from ...worker.generation.prompts import need_decoder
from ..fields import Fields
from ..generate import batch, requests, sampling
from ..generate.requests import Generation
from ..route import Served
from .constraints import grammar_of

# /generate has these fields under the same names, either at its top or in `sampling_params`.
_AT_TOP = (
    *("rid", "priority", "cache_salt", "extra_key", "custom_logit_processor", *sglang.BOOTSTRAP),
    *("routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank", "watermark"),
    *("return_routed_experts", "routed_experts_start_len", "images_config", "mm_processor_kwargs"),
)
_IN_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "logit_bias", "custom_params"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "ignore_eos"),
    *("stop", "stop_token_ids", "stop_regex", "no_stop_trim", "skip_special_tokens"),
)
SHARED_FIELDS = frozenset(
    (
        *(*_AT_TOP, *_IN_SAMPLING, "model", "lora_path", "stream", "stream_options", "user"),
        *("max_tokens", "min_tokens", "seed", "logprobs", "return_token_ids"),
        *("response_format", "json_schema", "regex", "ebnf"),
        *("return_hidden_states", "return_cached_tokens_details", "return_spec_tokens_details"),
    )
)


def model_of(body: Fields) -> str:
    """Any name passes, and every message of the reply repeats it."""
    name = body.get("model", str, "default")
    checks.count("model", len(name), limits.NAME_CHARS, "characters")
    return name


def adapter_in_model(body: Fields, deployment: Deployment) -> str:
    """A model called `base:adapter` names an adapter. The served name may have a colon itself."""
    name, base = model_of(body), deployment.served_model_name
    if name == base or name.startswith(f"{base}:"):
        name = name.removeprefix(base)
    return name.partition(":")[2].strip()


def note_unknown(served: Served, body: Fields, known: Collection[str], route: str) -> None:
    if any(value and name not in known for name, value in body.values.items()):
        served.ignored.note(f"hints and unknown fields in the body of {route}")


def hidden_states_of(body: Fields) -> bool:
    is_last = body.values.get("return_hidden_states") == "last"
    return is_last or body.get("return_hidden_states", bool, False)


async def generation_of(
    served: Served,
    body: Fields,
    own: Mapping[str, Any],
    defaults: Mapping[str, Any],
    field_names: Mapping[str, str],
    *,
    is_lone: bool,
) -> Generation:
    """`own` has the route's part of a /generate body, and `defaults` its part of the sampling.

    `is_lone` says that the prompt is not in a list.
    """
    deployment = served.worker.deployment
    need_decoder(field_names["prompt"], deployment)
    body.inner("stream_options").refuse("include_internal_content")
    samples = checks.integer("n", body.get("n", int, 1), 1, limits.SAMPLES)
    native = Fields(
        {
            **_given(body, _AT_TOP),
            **(_first_room(body, samples) if is_lone else {}),
            "stream": body.get("stream", bool, False),
            "lora_path": adapter_in_model(body, deployment) or body.values.get("lora_path"),
            "return_hidden_states": hidden_states_of(body),
            "return_text_in_logprobs": True,
            **own,
        }
    )
    generation = await requests.decode(native, batch.split(native, requests.PER_PROMPT), served)
    renamed = {
        "sampling_seed": body.get("seed", int, None),
        "min_new_tokens": body.get("min_tokens", int, 0),
    }
    fields = Fields({**defaults, **_given(body, _IN_SAMPLING), **renamed})
    count = samples * len(generation.prompts)
    checks.count("n", count, limits.BODY_SAMPLES, "samples for all prompts")
    names = {name: name for name in sglang.SAMPLING_FIELDS} | {"min_new_tokens": "min_tokens"}
    names |= {"output_text": field_names["prompt"], **field_names}
    grammar, prompts = grammar_of(body), []
    for name, value in {
        **fields.values,
        **({grammar.field: grammar.text} if grammar else {}),
    }.items():
        batch.check_copies(name, value, len(generation.prompts))
    for params in generation.prompts:
        params = replace(params, field_names={**params.field_names, **names}, streams_deltas=True)
        params = replace(sampling.with_sampling(params, fields, served), grammar=grammar)
        prompts.append(requests.within_body(params, count, with_text=True))
        if not is_lone:
            await asyncio.sleep(0)  # Other calls get a turn between the checks of two prompts.
    return replace(generation, prompts=prompts, samples=samples)


def _first_room(body: Fields, samples: int) -> dict[str, Any]:
    """A gateway names a room for each sample. As in SGLang, they all use the first."""
    given = _given(body, sglang.BOOTSTRAP).items()
    return {name: each[0] for name, each in given if type(each) is list and len(each) == samples}


def _given(body: Fields, names: Collection[str]) -> dict[str, Any]:
    return {name: body.values[name] for name in names if body.has(name)}
