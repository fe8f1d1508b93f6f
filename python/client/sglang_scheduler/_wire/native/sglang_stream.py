"""Reading the Generate stream of `sglang.api.v1`, whose frames are cumulative or deltas."""

import math
from typing import Any

from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire.native.reader import versions_of
from sglang_scheduler._wire.native.sglang_frames import (
    FrameReader,
    check_abort,
    only_finish,
    read_error,
)
from sglang_scheduler._wire.rpc import parse
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb
from sglang_scheduler.types import PromptLogprob, TokenLogprob


class SglangReader(FrameReader):
    """Reads the one sample of a call."""

    def read(self, data: bytes) -> Update | None:
        item = parse(pb.GenerateStreamItem, data)
        if not item.HasField("frame"):
            error = item.error.error
            return read_error(error.code, error.message) if item.HasField("error") else None
        frame = item.frame
        meta = frame.meta_info
        finish = self._finish(meta) if meta.HasField("finish_reason") else None
        if (ids := self._new_ids(frame.output_ids.ids, meta.completion_tokens, finish)) is None:
            return only_finish(finish)
        text = self._new_text(frame.text) if self._reads_text else ""
        logprobs = self._output_logprobs(ids, meta) if self._request.logprobs and ids else []
        prompt = self._prompt_logprobs(frame, finish) if self._prompt_logprobs_due else None
        return Update(
            0, ids, logprobs, meta.prompt_tokens, meta.cached_tokens, prompt, finish, text
        )

    def _finish(self, meta: pb.GenerateMetaInfo) -> Finish:
        reason = meta.finish_reason
        kind = reason.WhichOneof("kind")
        if kind == "abort":
            check_abort(reason.abort.status_code, reason.abort.message)
        arm = reason.stop.matched.WhichOneof("value")
        next_token: dict[int, float] = {}
        if self._request.max_new_tokens == 0 and self._request.token_ids_logprob:
            rows = meta.output_token_ids_logprobs
            next_token = {} if kind == "abort" else _row(*self._last(1, rows, "token_ids_logprob"))
        return Finish(
            reason=reason.unknown or kind or "unknown",
            matched_stop=getattr(reason.stop.matched, arm) if arm in ("token", "str") else None,
            next_token_logprobs=next_token,
            reasoning_tokens=meta.reasoning_tokens,
            weight_versions=versions_of(meta.weight_versions),
        )

    def _output_logprobs(self, ids: list[int], meta: pb.GenerateMetaInfo) -> list[TokenLogprob]:
        count = len(ids)
        entries = self._last(count, meta.output_token_logprobs.entries, "logprobs")
        records = [
            TokenLogprob(i, e.logprob or _zero(e), {}, {}, self._text(i, e.token_id, e.text))
            for i, e in zip(ids, entries, strict=True)
        ]
        if self._request.top_logprobs:
            rows = self._last(count, meta.output_top_logprobs, "top_logprobs")
            for record, row in zip(records, rows, strict=True):
                record.top.update(self._best(_row(row)))
        if self._request.token_ids_logprob:
            rows = self._last(count, meta.output_token_ids_logprobs, "token_ids_logprob")
            for record, row in zip(records, rows, strict=True):
                record.requested.update(_row(row))
        return records

    def _prompt_logprobs(
        self, frame: pb.GenerateResponse, finish: Finish | None
    ) -> list[PromptLogprob] | None:
        meta = frame.meta_info
        entries = [
            (entry.logprob if entry.HasField("logprob") else None, entry.token_id, entry.text)
            for entry in meta.input_token_logprobs.entries
        ]
        ids, tops = frame.prompt_token_ids.ids[:], meta.input_top_logprobs
        return self._scored_prompt(entries, tops, _row, ids, meta.prompt_tokens, finish)


def _row(wrapper: Any) -> dict[int, float]:
    return {entry.token_id: entry.logprob or _zero(entry) for entry in wrapper.row.entries}


def _zero(entry: pb.LogprobEntry) -> float:
    """A missing value reads as 0, but means -inf, which the service's JSON twin cannot hold."""
    return 0.0 if entry.HasField("logprob") else -math.inf
