"""Reading SGLang's Generate stream, in each form that its servers give it."""

from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire import status
from sglang_scheduler._wire.routed_experts import rows_of
from sglang_scheduler._wire.rpc import parse
from sglang_scheduler._wire.smg.reader import Reader, row_of
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb


class SglangReader(Reader):
    """Revisions differ in what a complete repeats, so this goes by its count of tokens."""

    def read(self, data: bytes) -> Update | None:
        response = parse(pb.GenerateResponse, data)
        kind = response.WhichOneof("response")
        if kind == "chunk":
            chunk = response.chunk
            return self._update(chunk, chunk.index, chunk.token_ids[:], None)
        if kind == "complete":
            return self._complete(response.complete)
        if kind == "error":
            raise status.from_http_status(response.error.http_status_code, response.error.message)
        return None

    def _complete(self, complete: pb.GenerateComplete) -> Update:
        index = complete.index
        if not self._request.stream and index == 0 and 0 in self._completed:
            index = len(self._completed)  # Upstream numbers every unstreamed sample 0.
        self._completed.add(index)

        # The ids may be the whole output or its last step, and may have been streamed before.
        ids, seen = complete.output_ids, self._token_counts.get(index, 0)
        unseen = max(0, complete.completion_tokens - seen)
        if unseen > len(ids):
            raise ProtocolError(
                f"sample {index} has {complete.completion_tokens} tokens, "
                f"but only {seen + len(ids)} were sent"
            )
        new_ids = ids[len(ids) - unseen :] if seen else ids[:]
        return self._update(complete, index, new_ids, self._finish(complete))

    def _finish(self, complete: pb.GenerateComplete) -> Finish:
        request = self._request
        self._check_prompt_logprobs(complete)
        next_token: dict[int, float] = {}
        if complete.finish_reason != "abort":
            if request.max_new_tokens == 0 and request.token_ids_logprob:
                rows = complete.output_logprobs.token_ids_logprobs
                next_token = row_of(self._last(1, rows, "token_ids_logprob")[0])
            if request.hidden_states and not complete.all_hidden_states:
                raise self._ignored("hidden_states")
            if request.routed_experts and not complete.HasField("routed_experts"):
                raise self._ignored("routed_experts")
        states = [each.values[:] for each in complete.all_hidden_states]
        reason, reasoning = complete.finish_reason, complete.reasoning_tokens
        sent, matched = complete.routed_experts, self._matched_stop(complete)
        experts = rows_of(sent.ids, sent.layers * sent.top_k) if request.routed_experts else []
        return Finish(reason, matched, next_token, reasoning, states, routed_experts=experts)
