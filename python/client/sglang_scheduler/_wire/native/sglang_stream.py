"""Reading the Generate stream of `sglang.api.v1`, whose frames are cumulative or deltas."""

import math
from typing import Any

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire import status
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler._wire.native.reader import NativeReader, versions_of
from sglang_scheduler._wire.rpc import parse
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb
from sglang_scheduler.types import Prompt, PromptLogprob, TokenLogprob

_ABORTED = 499  # This is the HTTP status of a request whose client has left.


class SglangReader(NativeReader):
    """A launch flag decides whether a frame repeats the earlier ones, and each frame shows which.

    Its count of tokens is a running total either way. Only the new end of each list is touched,
    so the Python work for a frame does not grow with the stream.
    """

    def __init__(
        self,
        dialect: Dialect,
        request: Request,
        prompt: Prompt,
        token_text: TokenText,
        *,
        reads_text: bool,
    ) -> None:
        super().__init__(dialect, request, prompt, token_text)
        self._reads_text = reads_text
        self._character_count = 0

    def read(self, data: bytes) -> Update | None:
        item = parse(pb.GenerateStreamItem, data)
        if not item.HasField("frame"):
            return _failure(item.error.error) if item.HasField("error") else None
        frame = item.frame
        meta = frame.meta_info
        finish = self._finish(meta) if meta.HasField("finish_reason") else None
        sent, seen, total = frame.output_ids.ids, self._token_count, meta.completion_tokens
        is_cumulative = len(sent) == total >= seen
        if not is_cumulative and seen + len(sent) != total:
            if finish is not None and finish.reason == "abort":  # An abort may count nothing.
                return Update(0, [], [], 0, 0, None, finish)
            raise ProtocolError(
                f"a frame has {len(sent)} tokens and counts {total}, after {seen} earlier ones"
            )
        ids, self._token_count = sent[seen if is_cumulative else 0 :], total
        text = ""
        if self._reads_text:
            text = frame.text[self._character_count :] if is_cumulative else frame.text
            self._character_count += len(text)
        logprobs = self._output_logprobs(ids, meta) if self._request.logprobs and ids else []
        prompt = self._prompt_logprobs(frame, finish) if self._prompt_logprobs_due else None
        return Update(
            0, ids, logprobs, meta.prompt_tokens, meta.cached_tokens, prompt, finish, text
        )

    def _finish(self, meta: pb.GenerateMetaInfo) -> Finish:
        reason = meta.finish_reason
        kind = reason.WhichOneof("kind")
        if kind == "abort" and (code := reason.abort.status_code) >= 400 and code != _ABORTED:
            raise status.from_http_status(str(code), reason.abort.message)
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
            TokenLogprob(i, entry.logprob or _zero(entry), {}, {}, self._text(i, entry))
            for i, entry in zip(ids, entries, strict=True)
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
        self._check_scoring_start(meta.prompt_tokens)
        if not (entries := meta.input_token_logprobs.entries):
            if finish is not None and finish.reason != "abort":
                raise self._ignored("prompt_logprobs")
            return None
        self._prompt_logprobs_due = False
        # The first entry has no value. It is the prompt's first token, or the one before the start.
        start = self._request.prompt_logprobs_from
        count = meta.prompt_tokens - max(start, 1) if meta.prompt_tokens else len(entries) - 1
        scored = self._last(count, entries, "prompt_logprobs")
        tops: list[dict[int, float]] = [{} for _ in scored]
        if self._request.top_logprobs:
            rows = self._last(count, meta.input_top_logprobs, "top_logprobs")
            tops = [self._best(_row(row)) for row in rows]
        # The entries give the vocabulary's last id as 0, so the prompt's own ids come first.
        known = self._prompt_ids or frame.prompt_token_ids.ids[:] or [e.token_id for e in entries]
        ids = self._last(count, known, "prompt_logprobs")
        first = PromptLogprob(known[0], None, {}, self._text(known[0], entries[0]))
        return [first] * (start == 0) + [
            PromptLogprob(i, e.logprob if e.HasField("logprob") else None, top, self._text(i, e))
            for i, e, top in zip(ids, scored, tops, strict=True)
        ]

    def _text(self, token_id: int, entry: pb.LogprobEntry) -> str | None:
        is_spelled = self._reads_text and entry.token_id == token_id
        return entry.text if is_spelled else self._token_text(token_id)


def _failure(error: pb.ErrorBody) -> Update:
    if error.code != _ABORTED:
        raise status.from_http_status(str(error.code), error.message)
    return Update(0, [], [], 0, 0, None, Finish("abort"))


def _row(wrapper: Any) -> dict[int, float]:
    return {entry.token_id: entry.logprob or _zero(entry) for entry in wrapper.row.entries}


def _zero(entry: pb.LogprobEntry) -> float:
    """A missing value reads as 0, but means -inf, which the service's JSON twin cannot hold."""
    return 0.0 if entry.HasField("logprob") else -math.inf
