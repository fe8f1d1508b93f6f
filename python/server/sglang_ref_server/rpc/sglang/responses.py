"""Engine updates to GenerateResponse messages."""

from array import array
from collections.abc import Iterator, Sequence

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...engine.events import Finish, Token, Update
from ...engine.request import Request


class ResponseEncoder:
    """Streaming puts every token in a chunk. A complete always holds the whole sample."""

    _request: Request  # With its images expanded, as the updates have it.

    def __init__(self, hidden_size: int) -> None:
        self._hidden_size = hidden_size
        self._outputs: dict[int, list[Token]] = {}
        self._hidden: dict[int, list[array[float]]] = {}
        # Gateways number unstreamed samples by arrival, so those go out in index order.
        self._early: dict[int, Update] = {}
        self._next_index = 0

    def encode(self, update: Update) -> Iterator[pb.GenerateResponse]:
        self._request = update.request
        self._hidden.setdefault(update.index, []).extend(update.vectors)
        if self._request.stream_interval is not None:
            yield from self._streamed(update)
            return
        self._early[update.index] = update
        while due := self._early.pop(self._next_index, None):
            self._next_index += 1
            yield self._complete(due, due.tokens, first=True)

    def _streamed(self, update: Update) -> Iterator[pb.GenerateResponse]:
        first = update.index not in self._outputs
        output = self._outputs.setdefault(update.index, [])
        output += update.tokens
        if update.tokens:
            response = pb.GenerateResponse(request_id=self._request.request_id)
            response.chunk.token_ids.extend([token.token_id for token in update.tokens])
            for rows in update.vectors:
                response.chunk.hidden_states.extend(rows)
            self._fill(response.chunk, update, update.tokens, len(output), first)
            first = False
            yield response
        if update.finish is not None:
            yield self._complete(update, self._outputs.pop(update.index), first)

    def _complete(
        self, update: Update, tokens: Sequence[Token], first: bool
    ) -> pb.GenerateResponse:
        assert update.finish is not None
        response = pb.GenerateResponse(request_id=self._request.request_id)
        complete = response.complete
        complete.output_ids.extend([token.token_id for token in tokens])
        self._fill(complete, update, tokens, len(tokens), first)
        self._fill_finish(complete, update.finish)
        self._fill_hidden_states(complete, self._hidden.pop(update.index))
        complete.spec_draft_tokens = update.drafted_tokens
        complete.spec_accepted_tokens = update.accepted_tokens
        return response

    def _fill(
        self,
        message: pb.GenerateStreamChunk | pb.GenerateComplete,
        update: Update,
        tokens: Sequence[Token],
        completion_tokens: int,
        first: bool,
    ) -> None:
        message.index = update.index
        message.prompt_tokens = len(self._request.prompt)
        message.cached_tokens = update.cached_tokens
        message.completion_tokens = completion_tokens
        message.reasoning_tokens = update.reasoning_tokens
        if self._request.logprobs is not None:
            self._fill_output_logprobs(message.output_logprobs, tokens)
        if first:
            self._fill_input_logprobs(message.input_logprobs, update.prompt_scores)

    def _fill_finish(self, complete: pb.GenerateComplete, finish: Finish) -> None:
        complete.finish_reason = finish.reason
        if isinstance(finish.matched, str):
            complete.matched_stop_str = finish.matched
        elif finish.matched is not None:
            complete.matched_token_id = finish.matched
        if finish.lookahead is not None:
            self._add_requested_row(complete.output_logprobs, finish.lookahead)

    def _fill_hidden_states(
        self, complete: pb.GenerateComplete, runs: "Sequence[array[float]]"
    ) -> None:
        width = self._hidden_size
        rows = (run[start : start + width] for run in runs for start in range(0, len(run), width))
        for position, row in enumerate(rows):
            complete.all_hidden_states.add(values=row, layer=-1, position=position)

    def _fill_output_logprobs(self, logprobs: pb.OutputLogProbs, tokens: Sequence[Token]) -> None:
        logprobs.SetInParent()
        for token in tokens:
            assert token.logprob is not None
            logprobs.token_ids.append(token.token_id)
            logprobs.token_logprobs.append(token.logprob)
            if token.top_ids:
                logprobs.top_logprobs.add(values=token.top_logprobs, token_ids=token.top_ids)
            self._add_requested_row(logprobs, token)

    def _add_requested_row(self, logprobs: pb.OutputLogProbs, token: Token) -> None:
        if (wanted := self._request.logprobs) and wanted.token_ids:
            values = token.requested_logprobs
            logprobs.token_ids_logprobs.add(values=values, token_ids=wanted.token_ids)

    def _fill_input_logprobs(self, logprobs: pb.InputLogProbs, scores: Sequence[Token]) -> None:
        request = self._request
        start = request.score_prompt_from
        # A request that was aborted during its prefill has no scores.
        if start is None or start + len(scores) < len(request.prompt):
            return
        logprobs.token_ids.extend(request.prompt[start - 1 :])
        logprobs.token_logprobs.add()
        for token in scores:
            logprobs.token_logprobs.add(value=token.logprob)
        if request.logprobs and request.logprobs.top:
            logprobs.top_logprobs.add()
            for token in scores:
                logprobs.top_logprobs.add(values=token.top_logprobs, token_ids=token.top_ids)
