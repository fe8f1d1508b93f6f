"""Refuses a request whose result could grow too large, so that it does not fail at its end."""

from ...engine.request import Request
from .. import limits
from ..deployment import Deployment
from ..errors import invalid
from .params import GenerateParams

_FLOAT_BYTES = _EXPERT_BYTES = 4
# These are the most bytes of tags, lengths and counts that go with each part of a complete.
_SCORE_FRAME, _ROW_FRAME, _STATE_FRAME = 3, 12, 24
_COMPLETE_FRAME = 16 << 10  # It includes the request's id and the stop string.


def check_result_size(params: GenerateParams, request: Request, deployment: Deployment) -> None:
    """Every sample is taken to run to its limit."""
    length, tokens = len(request.prompt), request.token_limit(deployment.max_length)
    hidden_field, logprobs_field = params.field("hidden_states"), params.field("logprobs")
    if request.hidden_states:
        size = (length + request.n * tokens) * deployment.capabilities.hidden_size
        if size > (limit := params.max_hidden_values or limits.HIDDEN_VALUES):
            problem = f"they could have {size} values, but the limit is {limit}"
            raise invalid(hidden_field, f"{problem}; lower max_new_tokens")
    if row := _expert_ids(request, deployment):
        size = (length - (request.experts_from or 0) + request.n * tokens) * row
        if size > limits.EXPERT_IDS:
            problem = f"they could have {size} ids, but the limit is {limits.EXPERT_IDS}"
            raise invalid(params.field("routed_experts"), f"{problem}; lower max_new_tokens")
    wanted = request.logprobs
    scored = _scored_tokens(request) * (1 + request.prompt_top + len(request.prompt_token_ids))
    width = 1 + wanted.top + len(wanted.token_ids) if wanted else 0
    output, at_once = tokens * width, tokens
    if params.streams_deltas and request.stream_interval:
        at_once = min(tokens, request.stream_interval)
    for scope, size, limit in (
        ("one sample", scored + output, limits.LOGPROBS_PER_SAMPLE),
        ("one reply", scored + at_once * width, params.max_reply_logprobs),
        ("all samples", scored + request.n * output, limits.LOGPROBS_PER_REQUEST),
    ):
        if size > limit:
            problem = f"{scope} could hold {size} logprobs, but the limit is {limit}"
            raise invalid(logprobs_field, f"{problem}; ask for fewer, or lower the token limit")
    if (size := complete_bytes(request, deployment)) > limits.MESSAGE_BYTES:
        field = logprobs_field if scored + output else params.field("max_new_tokens")
        field = params.field("routed_experts") if row else field
        problem = f"a complete could have {size} bytes, but the limit is {limits.MESSAGE_BYTES}"
        raise invalid(
            hidden_field if request.hidden_states else field,
            f"{problem}; ask for less, or lower the token limit",
        )


def complete_bytes(request: Request, deployment: Deployment) -> int:
    """Return the most bytes that one sample's complete can take, which is a single message."""
    id_bytes = -(-(deployment.metadata.vocab_size - 1).bit_length() // 7)
    pair = id_bytes + _FLOAT_BYTES

    def row(width: int) -> int:
        return width * pair + _ROW_FRAME if width else 0

    tokens, wanted = request.token_limit(deployment.max_length), request.logprobs
    size = _COMPLETE_FRAME + tokens * id_bytes
    size += _scored_tokens(request) * (pair + _SCORE_FRAME + row(request.prompt_top))
    if wanted:  # A request for no tokens still reports one position.
        size += max(tokens, 1) * (pair + row(wanted.top) + row(len(wanted.token_ids)))
    if request.hidden_states:
        state = deployment.capabilities.hidden_size * _FLOAT_BYTES + _STATE_FRAME
        size += (len(request.prompt) + tokens) * state
    positions = len(request.prompt) - (request.experts_from or 0) + tokens
    return size + positions * _expert_ids(request, deployment) * _EXPERT_BYTES


def _expert_ids(request: Request, deployment: Deployment) -> int:
    """Return how many ids of experts the request gets for each position."""
    routing = deployment.capabilities.routing
    return routing.layers * routing.top_k if routing and request.experts_from is not None else 0


def _scored_tokens(request: Request) -> int:
    return len(request.prompt) - (request.score_prompt_from or len(request.prompt))
