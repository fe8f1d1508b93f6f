"""Reading the replies of `vllm.Inference`, which are deltas."""

from typing import Any

from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire.native.reader import NativeReader, versions_of
from sglang_scheduler._wire.rpc import parse
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb
from sglang_scheduler.types import PromptLogprob, TokenLogprob

_REASONS = {pb.FinishInfo.LENGTH: "length", pb.FinishInfo.STOP: "stop"}
_REASONS[pb.FinishInfo.ABORTED] = "abort"


class VllmReader(NativeReader):
    """A stream opens with a message about the prompt alone. A unary reply has both parts."""

    def read(self, data: bytes) -> Update | None:
        response = parse(pb.GenerateResponse, data)
        output = response.outputs
        ids = output.token_ids[:]
        self._token_count += len(ids)
        logprobs = self._output_logprobs(ids, output) if self._request.logprobs and ids else []
        update = Update(0, ids, logprobs, 0, 0, None, None, output.text)
        if response.HasField("prompt_info"):
            update.prompt_tokens = response.prompt_info.num_prompt_tokens
            update.prompt_logprobs = self._prompt_logprobs(response.prompt_info)
        if output.HasField("finish_info") and output.finish_info.finish_reason:
            update.cached_tokens = output.finish_info.num_cached_tokens
            update.finish = self._finish(output.finish_info, logprobs)
        if self._drops_output:
            update.token_ids, update.logprobs, update.text = [], [], ""
        return update

    def _finish(self, end: pb.FinishInfo, logprobs: list[TokenLogprob]) -> Finish:
        reason = _REASONS.get(end.finish_reason, "unknown")
        versions = versions_of(end.weight_versions.spans)
        if reason == "abort":
            return Finish(reason, weight_versions=versions)
        if self._prompt_logprobs_due:
            raise self._ignored("prompt_logprobs")
        if end.num_output_tokens > self._token_count:
            raise ProtocolError(
                f"the sample has {end.num_output_tokens} tokens, "
                f"but only {self._token_count} were sent"
            )
        if self._drops_output:
            next_token = logprobs[0].requested if logprobs else {}
            return Finish("length", None, next_token, weight_versions=versions)
        arm = end.WhichOneof("stop_reason")
        return Finish(reason, getattr(end, arm) if arm else None, weight_versions=versions)

    def _output_logprobs(self, ids: list[int], output: pb.SequenceOutput) -> list[TokenLogprob]:
        request, text = self._request, self._token_text
        values = self._last(len(ids), output.logprobs, "logprobs")
        records = [TokenLogprob(i, v, {}, {}, text(i)) for i, v in zip(ids, values, strict=True)]
        if request.top_logprobs or request.token_ids_logprob:  # The codec asks for one at most.
            option = "top_logprobs" if request.top_logprobs else "token_ids_logprob"
            rows = self._last(len(ids), output.candidate_tokens, option)
            for record, row in zip(records, rows, strict=True):
                if request.top_logprobs:
                    record.top.update(self._best(_row(row)))
                else:
                    record.requested.update(_row(row))
        return records

    def _prompt_logprobs(self, sent: pb.PromptInfo) -> list[PromptLogprob] | None:
        """The whole prompt is scored. Its first position holds a zero, or nothing if alone."""
        if not self._prompt_logprobs_due:
            return None
        self._prompt_logprobs_due = False
        if not (ids := sent.token_ids[:] or self._prompt_ids):
            raise self._ignored("prompt_logprobs")
        self._check_scoring_start(len(ids))
        start, text = self._request.prompt_logprobs_from, self._token_text
        scored = ids[max(start, 1) :]
        values = self._last(len(scored), sent.logprobs, "prompt_logprobs")
        tops: list[dict[int, float]] = [{} for _ in scored]
        if self._request.top_logprobs:
            rows = self._last(len(scored), sent.candidate_tokens, "top_logprobs")
            tops = [self._best(_row(row)) for row in rows]
        return [PromptLogprob(ids[0], None, {}, text(ids[0]))] * (start == 0) + [
            PromptLogprob(i, value, top, text(i))
            for i, value, top in zip(scored, values, tops, strict=True)
        ]


def _row(candidates: Any) -> dict[int, float]:
    return {token.id: token.logprob for token in candidates.tokens}
