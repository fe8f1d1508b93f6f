"""From the parameters of a Generate call to a checked engine request."""

import math
import random
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...engine.conditioning import Conditioning, Insert
from ...engine.request import Processor, Request
from .. import checks, limits
from ..adapters import Adapters
from ..deployment import Deployment
from ..errors import Infeasible, invalid, quote
from . import sampling
from .bans import ban_processor
from .constraints import constraint_step
from .images import image_step
from .params import Decode, GenerateParams
from .pending import PendingRequest, Step
from .prompts import check_prompt, check_text, need_decoder, tokenize
from .result_size import check_result_size

_INT32 = (-(2**31), 2**31 - 1)


class RequestBuilder:
    """Checks at once whatever is quick to check, and leaves slow work as steps to run later.

    It belongs to the event loop. Its only state is the series of seeds for unseeded requests.
    """

    def __init__(self, deployment: Deployment, adapters: Adapters) -> None:
        self._deployment, self._adapters = deployment, adapters
        self.reset_seeds()

    def reset_seeds(self) -> None:
        self._seeds = random.Random(self._deployment.config.random_seed)

    def prepare(self, params: GenerateParams, add_history: Step | None = None) -> PendingRequest:
        deployment = self._deployment
        pending = PendingRequest(
            self._request(params),
            log_timings=params.log_timings,
            is_seeded=params.seed is not None,
            transfer=params.transfer,
            grammar=params.grammar,
            outlives_caller=params.stream and params.n >= params.semantics.outliving_samples,
        )
        for name in ("stop", "require_reasoning", "output_text"):
            if getattr(params, name):
                need_decoder(params.field(name), deployment)
        if isinstance(text := params.prompt, str):
            pending = pending.add_step(partial(self._tokenize, params, text))
        if params.images is not None:
            if params.input_embeds:
                other = params.field("input_embeds")
                raise invalid(params.images.field, f"cannot be combined with {other}")
            length = len(pending.request.prompt)
            step = image_step(
                params.images, params.field("prompt"), length, params.semantics, deployment
            )
            pending = pending.add_step(step)
        if params.limit_must_fit:  # As in SGLang, a session's history only lowers the limit.
            pending = pending.map(partial(_check_fit, params, deployment.max_length))
        if add_history is not None:
            pending = pending.add_step(add_history)
        pending = pending.map(partial(self._for_final_prompt, params))
        if params.grammar is not None:
            step = constraint_step(params.grammar, params, deployment)
            pending = pending.add_step(step)
        return pending

    def _request(self, params: GenerateParams) -> Request:
        deployment, field = self._deployment, params.field
        vocab_size = deployment.metadata.vocab_size
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        if not deployment.capabilities.generates:
            raise invalid("Generate", "the loaded model only pools or classifies; call Embed")
        request_id = params.checked_id()
        checks.rank(field("data_parallel_rank"), params.data_parallel_rank)
        prompt = self._prompt(params)
        interval = checks.integer(field("stream_interval"), params.stream_interval, 0, _INT32[1])
        request = Request(
            request_id=request_id,
            prompt=prompt,
            seed=seed,
            consecutive_seeds=params.semantics.consecutive_seeds,
            n=checks.integer(field("n"), params.n, 1, limits.SAMPLES),
            priority=checks.integer(field("priority"), params.priority, *_INT32),
            conditioning=self._conditioning(params, len(prompt)),
            processor=self._processor(params) or ban_processor(params, vocab_size),
            reasoning_end=deployment.config.reasoning_end if params.require_reasoning else None,
            hidden_states=params.hidden_states,
            sampling=sampling.check_sampling(params, vocab_size),
            stopping=sampling.check_stopping(params, deployment.metadata),
            logprobs=sampling.check_logprobs(params, vocab_size),
            prompt_top=sampling.check_top_logprobs(params, "prompt_top_logprobs", vocab_size),
            prompt_ranks=params.ranks,
            reads_cache=params.reads_cache,
            stream_interval=(interval or 1) if params.stream else None,
            reports_arrival=params.reports_arrival,
        )
        if params.prompt_token_ids_logprob and request.logprobs:
            request = replace(request, prompt_token_ids=request.logprobs.token_ids)
        sampling.check_some_token_is_left(params, request.sampling, request.stopping, vocab_size)
        sampling.check_engine_survives(params, request.stopping)
        return request

    def _prompt(self, params: GenerateParams) -> tuple[int, ...]:
        """A prompt of text has no ids until its step has run."""
        if (kept := params.truncate_prompt) is not None and kept != -1:
            checks.integer(params.field("truncate_prompt"), kept, 1, self._deployment.max_length)
        if not isinstance(params.prompt, str):
            return self._truncated(params, params.prompt)
        check_text(params.field("prompt"), params.prompt, self._deployment)
        return ()

    async def _tokenize(self, params: GenerateParams, text: str, request: Request) -> Request:
        ids = await tokenize(params.field("prompt"), text, self._deployment)
        return replace(request, prompt=self._truncated(params, ids))

    def _truncated(self, params: GenerateParams, ids: Sequence[int]) -> tuple[int, ...]:
        if params.turn is not None and not ids:
            return ()  # The history may be the whole prompt.
        if kept := params.truncate_prompt:
            ids = ids[-(self._deployment.max_prompt_length if kept == -1 else kept) :]
        return check_prompt(params.field("prompt"), ids, params.semantics, self._deployment)

    def _conditioning(self, params: GenerateParams, length: int) -> Conditioning:
        salt = params.cache_salt
        checks.count(params.field("cache_salt"), len(salt), limits.NAME_CHARS, "characters")
        adapter = self._adapters.use(params.adapter) if params.adapter else None
        if params.adapter and adapter is None:
            raise invalid(params.field("adapter"), f"no adapter {quote(params.adapter)} is loaded")
        if not params.input_embeds:
            return Conditioning(adapter=adapter, cache_salt=salt)
        field, width = params.field("input_embeds"), self._deployment.capabilities.hidden_size
        if not self._deployment.capabilities.takes_embeddings:
            raise invalid(
                field, "the model's layers each look up the tokens' ids, so it takes none"
            )
        if (count := len(params.input_embeds)) != length * width:
            raise invalid(field, f"has {count} values, not {width} for each of {length} tokens")
        values = array("f", params.input_embeds)
        if not math.isfinite(sum(values)):
            raise invalid(field, "must be finite")
        inserts = (Insert.of(0, length, values, is_image=False),)
        return Conditioning(adapter=adapter, cache_salt=salt, inserts=inserts)

    def _processor(self, params: GenerateParams) -> Processor | None:
        name, arguments = params.logit_processor, params.processor_arguments
        if not name:
            return (lambda logits, _: -logits) if params.temperature < 0 else None
        if (function := self._deployment.processors.get(name)) is None:
            known = ", ".join(self._deployment.processors) or "none"
            problem = f"{quote(name)} is not registered with --logit-processor (those are: {known})"
            raise invalid(params.field("logit_processor"), problem)
        return lambda logits, output: function(logits, output, arguments)

    def _for_final_prompt(self, params: GenerateParams, request: Request) -> Request:
        """Settle what depends on the prompt's length, which the earlier steps change."""
        request = replace(
            request,
            score_prompt_from=_score_prompt_from(params, request),
            experts_from=_experts_from(params, request, self._deployment),
        )
        if margin := params.semantics.output_margin:
            most = max(request.token_limit(self._deployment.max_length - margin), 0)
            request = replace(request, stopping=replace(request.stopping, max_new_tokens=most))
        check_result_size(params, request, self._deployment)
        return request


def _check_fit(params: GenerateParams, limit: int, request: Request) -> Request:
    length = len(request.prompt)
    if length + (wanted := params.max_new_tokens or 0) > limit:
        # SGLang's clients know this refusal by its first words.
        problem = f"Requested token count exceeds the context of {limit}: {length} + {wanted}"
        raise invalid(params.field("max_new_tokens"), problem, Infeasible)
    return request


def _score_prompt_from(params: GenerateParams, request: Request) -> int | None:
    start, length = params.logprob_start, len(request.prompt)
    may_start_at_end = params.semantics.scores_from_prompt_end or params.max_new_tokens == 0
    last = length if may_start_at_end else length - 1
    if not -1 <= start <= last:
        problem = f"must be from -1 to {last}, got {start}"
        raise invalid(params.field("logprob_start"), problem, Infeasible)
    # The token at the start itself is reported without a logprob.
    return start + 1 if 0 <= start < length else None


def _experts_from(params: GenerateParams, request: Request, deployment: Deployment) -> int | None:
    start, length = params.experts_from, len(request.prompt)
    if not params.routed_experts:
        return None
    if deployment.capabilities.routing is None:
        problem = "needs a mixture of experts, served with --enable-return-routed-experts"
        raise invalid(params.field("routed_experts"), problem)
    if not -1 <= start <= length:
        problem = f"must be from -1 to {length}, got {start}"
        raise invalid(params.field("experts_from"), problem, Infeasible)
    if isinstance(params.transfer, Decode):
        return length  # As in SGLang, the prefill half returns the prompt's rows.
    return length - 1 if start == -1 else start
