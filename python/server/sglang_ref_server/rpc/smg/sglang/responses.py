"""Replies as GenerateResponse messages."""

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....engine.request import Request
from ....worker.deployment import Deployment
from ....worker.generation.framing import Reply
from ..shared.reply_fields import best_first, fill, fill_finish
from .dialects import Dialect


def encode(reply: Reply, deployment: Deployment, dialect: Dialect) -> pb.GenerateResponse:
    request = reply.update.request
    response = pb.GenerateResponse(request_id=request.request_id)
    message = response.chunk if reply.output is None else response.complete
    fill(message, reply, best_first)
    message.reasoning_tokens = reply.update.reasoning_tokens
    if dialect.warms_prefix and request.n > 1:
        message.cached_tokens = _warmed_tokens(request, deployment)
    if dialect.zeroes_last_id and (ids := message.input_logprobs.token_ids):
        last_id = deployment.metadata.vocab_size - 1
        ids[:] = [0 if each == last_id else each for each in ids]
    if request.logprobs and request.logprobs.token_ids:
        _fill_requested_logprobs(message.output_logprobs, reply, request.logprobs.token_ids)
    if reply.output is None:
        response.chunk.token_ids.extend([token.token_id for token in reply.tokens])
        for rows in reply.vectors:
            response.chunk.hidden_states.extend(rows)
        return response

    complete, width = response.complete, deployment.capabilities.hidden_size
    fill_finish(complete, reply)
    following = reply.update.finish.lookahead if reply.update.finish else None
    if dialect.tops_next_token and following and following.top_ids:
        tops = complete.output_logprobs.top_logprobs
        tops.add(values=following.top_logprobs, token_ids=following.top_ids)
    if dialect.limit_outranks_stops and complete.finish_reason == "stop":
        if len(reply.output) == request.token_limit(deployment.max_length):
            complete.finish_reason = "length"
            complete.ClearField("matched_stop")
        elif (last := reply.output[-1].token_id) in request.stopping.token_ids:
            complete.matched_token_id = last
    states = (run[at : at + width] for run in reply.vectors for at in range(0, len(run), width))
    for position, state in enumerate(states):
        complete.all_hidden_states.add(values=state, layer=-1, position=position)
    routing, finish = deployment.capabilities.routing, reply.update.finish
    if routing and finish and request.experts_from is not None:
        experts = complete.routed_experts
        experts.layers, experts.top_k = routing.layers, routing.top_k
        experts.ids = b"".join(finish.experts)
    return response


def _warmed_tokens(request: Request, deployment: Deployment) -> int:
    """Count what a second run of the request would find in the cache."""
    reusable = (request.score_prompt_from or len(request.prompt)) - 1
    whole_pages = reusable - reusable % deployment.capacity.page_size
    return 0 if deployment.config.disable_radix_cache else whole_pages


def _fill_requested_logprobs(
    logprobs: pb.OutputLogProbs, reply: Reply, token_ids: tuple[int, ...]
) -> None:
    """A complete has all of these rows, whichever tokens it holds."""
    tokens, finish = reply.tokens if reply.output is None else reply.output, reply.update.finish
    for token in (finish.lookahead,) if finish and finish.lookahead else tokens:
        logprobs.token_ids_logprobs.add(values=token.requested_logprobs, token_ids=token_ids)
