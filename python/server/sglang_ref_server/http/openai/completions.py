"""/v1/completions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...front_end import sglang
from ...worker.deployment import Deployment
from ...worker.errors import invalid
from ...worker.generation.framing import Reply
from ...worker.generation.params import GenerateParams
from ..call_info import call_info
from ..errors import Malformed
from ..fields import Fields
from ..route import Answer, Call, Served
from .exchange import Chunk, Exchange, Plan, ending, last_state
from .inputs import is_batch, prompt_at, prompts_of
from .refusals import journaled
from .requests import SHARED_FIELDS, generation_of, note_unknown
from .shapes import text_logprobs

_DEFAULT_TOKENS = 16
_KNOWN = SHARED_FIELDS | {"prompt", "echo"}
_FIELD_NAMES = {
    "prompt": "prompt",
    "max_new_tokens": "max_tokens",
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_top_logprobs"), "logprobs"),
}


async def completions(served: Served, call: Call) -> Answer:
    async with journaled(served, call, "Generate"):
        exchange = Exchange(served, call.body(), await _plan(served, call, call.body()))
    return await exchange.answer(call)


async def _plan(served: Served, call: Call, body: Fields) -> Plan:
    note_unknown(served, body, _KNOWN, "/v1/completions")
    prompts, as_native = prompts_of(body, "prompt")
    if (most := body.get("max_tokens", int, _DEFAULT_TOKENS)) <= 0:
        raise invalid("max_tokens", f"must be positive, got {most}", Malformed)
    top, echoes = body.get("logprobs", int, None), body.get("echo", bool, False)
    own = {
        **as_native,
        "return_logprob": top is not None,
        "top_logprobs_num": top,
        "logprob_start_len": 0 if echoes and top else -1,
    }
    sampling, is_lone = {"max_new_tokens": most}, not is_batch(body.values["prompt"])
    generation = await generation_of(served, body, own, sampling, _FIELD_NAMES, is_lone=is_lone)
    shows_ids = body.get("return_token_ids", bool, False)
    new_choice = partial(_Text, served.worker.deployment, body, echoes=echoes, shows_ids=shows_ids)
    return Plan(
        generation=generation,
        infos=[
            call_info(
                "Generate", params.request_id, call, prompts[at], partial(prompt_at, "prompt", at)
            )
            for at, params in enumerate(generation.prompts)
        ],
        new_choice=lambda place: new_choice(generation.prompts[place]),
        reply_object="text_completion",
        chunk_object="text_completion",
        trims_last_usage=True,
    )


class _Text:
    """The `Choice` of a completion."""

    reasoning_tokens = 0

    def __init__(
        self,
        deployment: Deployment,
        body: Fields,
        params: GenerateParams,
        *,
        echoes: bool,
        shows_ids: bool,
    ) -> None:
        assert deployment.tokenizer is not None
        self._tokenizer, self._width = deployment.tokenizer, deployment.capabilities.hidden_size
        self._body, self._params = body, params
        self._echoes, self._shows_ids = echoes, shows_ids
        self._is_first = True

    def whole(self, reply: Reply) -> dict[str, Any]:
        return self._piece(reply) | last_state(self._body, reply, self._width)

    def chunks(self, reply: Reply) -> Iterator[Chunk]:
        yield Chunk(self._piece(reply), has_null_usage=True)
        if state := last_state(self._body, reply, self._width):
            empty = {"text": "", **dict.fromkeys(("logprobs", *ending(reply)))}
            yield Chunk(empty | state, has_null_usage=True, may_count=False)

    def _piece(self, reply: Reply) -> dict[str, Any]:
        params, text, scored = self._params, reply.text, reply.tokens
        is_first, self._is_first = self._is_first, False
        if is_first and self._echoes:
            prompt = params.prompt
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + text
            scored = (*sglang.scored_prompt(reply.update), *scored)
        piece = {"text": text, "logprobs": None, **ending(reply)}
        if params.logprobs and (scored or not params.stream):
            has_tops = params.top_logprobs > 0
            piece["logprobs"] = text_logprobs(self._tokenizer, scored, has_tops=has_tops)
        if self._shows_ids:
            piece["token_ids"] = [token.token_id for token in reply.tokens]
            if is_first:
                piece["prompt_token_ids"] = reply.update.request.prompt
        return piece
