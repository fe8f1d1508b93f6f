"""Fills the fields that SGLang's and vLLM's chunks and completes name alike."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from ....engine.events import Token
from ....worker.generation.framing import Reply

if TYPE_CHECKING:
    from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as sglang
    from sglang_scheduler.proto.vllm import vllm_engine_pb2 as vllm

_Complete: TypeAlias = "sglang.GenerateComplete | vllm.GenerateComplete"
_Message: TypeAlias = "sglang.GenerateStreamChunk | vllm.GenerateStreamChunk | _Complete"
TopRow = Callable[[Token], tuple[Sequence[int], Sequence[float]]]


def best_first(token: Token) -> tuple[Sequence[int], Sequence[float]]:
    return token.top_ids, token.top_logprobs


def fill(message: _Message, reply: Reply, top_row: TopRow) -> None:
    message.index = reply.index
    message.prompt_tokens = len(reply.update.request.prompt)
    message.cached_tokens = reply.update.cached_tokens
    message.completion_tokens = reply.completion_tokens
    if reply.update.request.logprobs is not None:
        logprobs = message.output_logprobs
        logprobs.SetInParent()
        for token in reply.tokens:
            assert token.logprob is not None
            logprobs.token_ids.append(token.token_id)
            logprobs.token_logprobs.append(token.logprob)
            ids, values = top_row(token)
            if ids:
                logprobs.top_logprobs.add(values=values, token_ids=ids)
    if reply.has_prompt_scores:
        _fill_prompt_scores(message, reply, top_row)


def fill_finish(complete: _Complete, reply: Reply) -> None:
    update = reply.update
    assert update.finish is not None
    complete.output_ids.extend([token.token_id for token in reply.tokens])
    complete.finish_reason = update.finish.reason
    if isinstance(matched := update.finish.matched, str):
        complete.matched_stop_str = matched
    elif matched is not None:
        complete.matched_token_id = matched
    complete.spec_draft_tokens = update.drafted_tokens
    complete.spec_accepted_tokens = update.accepted_tokens


def _fill_prompt_scores(message: _Message, reply: Reply, top_row: TopRow) -> None:
    request, scores = reply.update.request, reply.update.prompt_scores
    start, logprobs = request.score_prompt_from, message.input_logprobs
    # A request that was aborted during its prefill has no scores.
    if start is None or start + len(scores) < len(request.prompt):
        return
    logprobs.token_ids.extend(request.prompt[start - 1 :])
    logprobs.token_logprobs.add()
    for token in scores:
        logprobs.token_logprobs.add(value=token.logprob)
    if request.prompt_top:
        logprobs.top_logprobs.add()
        for ids, values in map(top_row, scores):
            logprobs.top_logprobs.add(values=values, token_ids=ids)
