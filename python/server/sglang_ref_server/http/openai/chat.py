"""/v1/chat/completions."""

import time
from dataclasses import replace
from functools import partial

from ...worker.context import Prompt
from ...worker.errors import invalid
from ...worker.generation.params import ImageInput
from ..call_info import call_info
from ..fields import Fields
from ..generate.frames import FrameWriter
from ..generate.requests import Generation
from ..route import Answer, Call, Served
from .chat_choice import ChatChoice, ChatFormat
from .exchange import Exchange, Plan
from .prompts import ChatPrompt, chat_prompt
from .refusals import journaled
from .requests import SHARED_FIELDS, generation_of, note_unknown

_FLAT_TOPS, _IN_BASE64 = "return_flat_raw_output_top_logprobs", "return_flat_raw_top_logprobs_b64"
_UNSTREAMED = ("return_token_ids", "return_prompt_token_ids", "return_meta_info")
_KNOWN = SHARED_FIELDS.union(
    (
        *("messages", "input_ids", "continue_final_message", "chat_template_kwargs"),
        *("tools", "tool_choice", "parallel_tool_calls", "max_completion_tokens", "top_logprobs"),
        *("reasoning", "reasoning_effort", "thinking", "separate_reasoning", "stream_reasoning"),
        *("return_input_ids_in_sglext", "return_output_ids_in_sglext"),
        *(*_UNSTREAMED, _FLAT_TOPS, _IN_BASE64),
    )
)
_REFUSED = (
    *("return_sampling_mask", "sampling_logprobs_mode", "return_flat_raw_sampling_mask", "task"),
    *("max_dynamic_patch", "min_dynamic_patch", "video_config", "doc_split_options"),
    *("functions", "function_call"),
)
_FIELD_NAMES = {"prompt": "messages", "logprobs": "top_logprobs", "top_logprobs": "top_logprobs"}


async def chat(served: Served, call: Call) -> Answer:
    received_at, body = time.monotonic(), call.body()
    async with journaled(served, call, "Generate"):
        _check(served, body)
        prompt = await chat_prompt(served.worker.deployment, call, body)
        generation = await _generation(served, body, prompt)
        new_frames = partial(FrameWriter, generation, served.worker, received_at)
        form = ChatFormat.of(body, prompt, served.worker.deployment, new_frames)
        request_id = generation.prompts[0].request_id
        plan = Plan(
            generation=generation,
            infos=[call_info("Generate", request_id, call, Prompt(prompt.ids))],
            new_choice=lambda _: ChatChoice(form),
            reply_object="chat.completion",
            chunk_object="chat.completion.chunk",
            shows_input_ids=_is_asked(call, "input"),
            shows_output_ids=_is_asked(call, "output"),
            shows_experts=not body.get("return_meta_info", bool, False),
        )
        exchange = Exchange(served, body, plan)
    return await exchange.answer(call)


def _check(served: Served, body: Fields) -> None:
    body.refuse(*_REFUSED)
    note_unknown(served, body, _KNOWN, "/v1/chat/completions")
    if body.values.get("top_logprobs") and not body.get("logprobs", bool, False):
        served.ignored.note("top_logprobs without logprobs")
    for name in _UNSTREAMED:
        if body.get(name, bool, False) and body.get("stream", bool, False):
            raise invalid(name, "cannot be combined with stream")
    if body.get(_FLAT_TOPS, bool, False) and not body.get("return_meta_info", bool, False):
        raise invalid(_FLAT_TOPS, "needs return_meta_info")


def _is_asked(call: Call, side: str) -> bool:
    in_body = call.body().get(f"return_{side}_ids_in_sglext", bool, False)
    return in_body or call.headers().get(f"x-sglext-return-{side}-ids") == "1"


async def _generation(served: Served, body: Fields, prompt: ChatPrompt) -> Generation:
    if not prompt.ids:
        raise invalid("input_ids" if body.has("input_ids") else "messages", "the prompt is empty")
    limit = "max_completion_tokens" if body.has("max_completion_tokens") else "max_tokens"
    is_flat = body.get(_FLAT_TOPS, bool, False)
    own = {
        "input_ids": list(prompt.ids),
        "return_logprob": body.get("logprobs", bool, False),
        "top_logprobs_num": body.get("top_logprobs", int, 0),
        "require_reasoning": prompt.delays_constraint,
        _FLAT_TOPS: is_flat,
        _IN_BASE64: is_flat and body.get(_IN_BASE64, bool, True),
    }
    # Only a chat takes its sampling from the model's generation_config.json.
    defaults = served.worker.deployment.metadata.default_sampling
    defaults = {name: value for name, value in defaults.items() if value or name != "top_k"}
    sampling = {**defaults, "max_new_tokens": body.get(limit, int, None)}
    generation = await generation_of(
        served, body, own, sampling, _FIELD_NAMES | {"max_new_tokens": limit}, is_lone=True
    )
    (params,) = generation.prompts
    assert params.output_text is not None
    params = replace(
        params,
        images=ImageInput(field="messages", urls=prompt.images) if prompt.images else None,
        grammar=prompt.calls_grammar or params.grammar,
        output_text=replace(params.output_text, kept_special_ids=prompt.marker_ids),
        prompt_top_logprobs=0,
    )
    return replace(generation, prompts=[params])
