"""A generation that is ready to send, as one call or as one for each sample."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.client_stops import ClientStops
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire.codec import Codec, TokenText
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler._wire.rpc import Rpc, StreamRpc
from sglang_scheduler.errors import ServerError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.types import Prompt

_SEEDS = 2**31


@dataclass(frozen=True, slots=True)
class GenerateCall:
    """What to send, and the means to read the replies."""

    rpcs: Sequence[StreamRpc[Update]]
    """These run side by side. There is one, or one for each sample."""
    second_try: Callable[[ServerError], Sequence[StreamRpc[Update]]]
    """This gives the calls to make instead if the first message is that refusal, or else none."""
    request: Request
    prompt_ids: Sequence[int]
    """The output is decoded after these. There are none if the prompt travels as text."""
    tokenizer: Tokenizer | None
    """The client decodes with this. It is None if the server sends text, or none is wanted."""
    client_stops: ClientStops | None
    dialect: Dialect
    longest_prompt: int
    """It is 0 unless the server has told it."""
    leftovers: Sequence[Rpc[bool]]
    """These calls must follow if the generation is cancelled or fails."""


def rpcs_for(
    codec: Codec, request: Request, prompt: Prompt, token_text: TokenText
) -> list[StreamRpc[Update]]:
    """Where they can, the copies share the request's id, so one Abort from anywhere ends all."""
    if request.n == 1 or codec.dialect.draws_several_samples:
        return [codec.generate(request, prompt, token_text)]
    copies = (_copy(codec.dialect, request, index) for index in range(request.n))
    return [codec.generate(copy, prompt, token_text) for copy in copies]


def rpcs_after(
    codec: Codec, request: Request, prompt: Prompt, token_text: TokenText, refusal: ServerError
) -> list[StreamRpc[Update]]:
    amended = codec.second_try(request, refusal)
    return rpcs_for(codec, amended, prompt, token_text) if amended else []


def read_copy(rpcs: Sequence[StreamRpc[Update]], reply: tuple[int, bytes]) -> Update | None:
    """Read a reply to the call with this index, as if one call had drawn every sample."""
    index, data = reply
    update = rpcs[index].read(data)
    if update is not None and index:
        # The other copies may find the prompt in the cache only because the first put it there.
        update.index, update.prompt_tokens, update.cached_tokens = index, 0, 0
    return update


def _copy(dialect: Dialect, request: Request, index: int) -> Request:
    seed = None if request.seed is None else (request.seed + index) % _SEEDS
    request_id = dialect.id_of_copy(request.request_id, index)
    copy = dataclasses.replace(request, n=1, seed=seed, request_id=request_id)
    if index:  # Scoring bypasses the cache, and would give the same values again.
        copy = dataclasses.replace(copy, prompt_logprobs=False, prompt_logprobs_from=0)
    return copy
