"""One prompt's replies and errors as items of the Generate stream."""

import copy
import time
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...engine.events import Token, Update
from ...engine.request import Logprobs
from ...front_end import sglang
from ...front_end.cached_tokens import cached_tokens_details
from ...worker.deployment import Deployment
from ...worker.errors import CallError, ErrorKind, ScriptedError
from ...worker.generation.framing import Reply
from .dialects import Dialect

_Rows: TypeAlias = "RepeatedCompositeFieldContainer[pb.NullableTopLogprobs]"

_HTTP_CODES = {
    ErrorKind.INVALID: 400,
    ErrorKind.WRONG_STATE: 400,
    ErrorKind.OUT_OF_RANGE: 400,
    ErrorKind.NOT_FOUND: 404,
    ErrorKind.ALREADY_EXISTS: 409,
    ErrorKind.ABORTED: 499,
    ErrorKind.EXHAUSTED: 503,
    ErrorKind.TIMED_OUT: 504,
}
_ERROR_TYPES = {404: "not_found_error"}
_RETRYABLE = (429, 503)
_MOST_STALE_CHARS = 1 << 20


def error_item(error: CallError, index: int | None) -> pb.GenerateStreamItem:
    code = (
        error.http_status if isinstance(error, ScriptedError) else _HTTP_CODES.get(error.kind, 500)
    )
    kind = _ERROR_TYPES.get(code, "invalid_request_error" if code < 500 else "api_error")
    body = pb.ErrorBody(message=error.message, code=code, type=kind, retryable=code in _RETRYABLE)
    return pb.GenerateStreamItem(error=pb.GenerateStreamError(error=body, index=index))


class FrameWriter:
    """Writes one prompt's frames, on the event loop.

    A cumulative frame is the last one with the new tokens appended, so Python touches each token
    once. Each item must therefore be serialized before the next is asked for. A message keeps
    every text that it ever had, so now and then a copy takes its place.
    """

    def __init__(
        self, message: pb.GenerateRequest, deployment: Deployment, dialect: Dialect
    ) -> None:
        self._deployment, self._zeroes_last_id = deployment, dialect.zeroes_last_id
        self._is_incremental = deployment.config.incremental_streaming_output
        self._names = deployment.tokenizer if message.return_text_in_logprobs else None
        self._repeats_prompt = message.return_prompt_token_ids
        self._item, self._started_at = pb.GenerateStreamItem(), time.monotonic()
        self._last_update: Update | None = None
        self._stale_chars = 0

    def item(self, reply: Reply, index: int | None) -> pb.GenerateStreamItem:
        update = reply.update
        if update.finish is not None and update.finish.reason == "abort":
            return error_item(CallError(ErrorKind.ABORTED, "the request was aborted"), index)
        if self._is_incremental or not self._item.HasField("frame"):
            self._item = self._empty_item(update)
        elif self._stale_chars > _MOST_STALE_CHARS:
            self._item, self._stale_chars = copy.deepcopy(self._item), 0
        frame = self._item.frame
        meta = frame.meta_info
        if index is not None:
            frame.index = index
        else:
            frame.ClearField("index")
        meta.completion_tokens, meta.reasoning_tokens = (
            reply.completion_tokens,
            update.reasoning_tokens,
        )
        if update.versions:
            meta.weight_version = update.versions[-1].version
        if self._is_incremental or update is not self._last_update:  # A rule may repeat one.
            self._add_content(frame, reply)
        self._last_update = update
        if reply.output is not None:
            self._finish(meta, update, reply.output)
        return self._item

    def _empty_item(self, update: Update) -> pb.GenerateStreamItem:
        item, request = pb.GenerateStreamItem(), update.request
        frame, meta = item.frame, item.frame.meta_info
        frame.output_ids.SetInParent()
        meta.id, meta.prompt_tokens = request.request_id, len(request.prompt)
        if details := cached_tokens_details(update):
            meta.cached_tokens = update.cached_tokens
            meta.cached_tokens_details.CopyFrom(pb.CachedTokensDetails(**details))
        if self._repeats_prompt:
            frame.prompt_token_ids.ids.extend(request.prompt)
        has_entries = request.stopping.max_new_tokens != 0 or request.score_prompt_from is not None
        if request.logprobs is not None and has_entries:
            meta.output_token_logprobs.SetInParent()
            meta.input_token_logprobs.SetInParent()
        return item

    def _add_content(self, frame: pb.GenerateResponse, reply: Reply) -> None:
        update, meta = reply.update, frame.meta_info
        if reply.text:
            frame.text = text = frame.text + reply.text
            self._stale_chars += len(text)
        frame.output_ids.ids.extend([token.token_id for token in reply.tokens])
        if (wanted := update.request.logprobs) is None:
            return
        if reply.has_prompt_scores:
            self._add_prompt_scores(meta, update, wanted)
        # A request for no tokens gets the rows of the one that would have come, but not its entry.
        following = update.finish.lookahead if update.finish else None
        self._add_scores(
            (following,) if following else reply.tokens,
            wanted,
            pb.LogprobEntries() if following else meta.output_token_logprobs,
            meta.output_top_logprobs,
            meta.output_token_ids_logprobs,
        )

    def _add_prompt_scores(
        self, meta: pb.GenerateMetaInfo, update: Update, wanted: Logprobs
    ) -> None:
        if not (tokens := sglang.scored_prompt(update)):
            return
        own = meta.input_token_logprobs
        self._add_scores(
            tokens, wanted, own, meta.input_top_logprobs, meta.input_token_ids_logprobs
        )
        if self._zeroes_last_id:
            last_id = self._deployment.metadata.vocab_size - 1
            for entry in own.entries:
                entry.token_id = 0 if entry.token_id == last_id else entry.token_id

    def _add_scores(
        self,
        tokens: Iterable[Token],
        wanted: Logprobs,
        own: pb.LogprobEntries,
        tops: _Rows,
        named: _Rows,
    ) -> None:
        """A token without a logprob gets rows that are null."""
        for token in tokens:
            self._add_entries(own, (token.token_id,), (token.logprob,))
            if wanted.top:
                self._add_entries(tops.add().row, token.top_ids, token.top_logprobs)
            if wanted.token_ids:
                self._add_entries(named.add().row, wanted.token_ids, token.requested_logprobs)

    def _add_entries(
        self,
        row: pb.LogprobEntries | pb.TopLogprobRow,
        ids: Sequence[int],
        logprobs: Sequence[float | None],
    ) -> None:
        add, names = row.entries.add, self._names
        for token_id, logprob in zip(ids, logprobs, strict=False):
            add(logprob=logprob, token_id=token_id, text=names and names.token_text(token_id))

    def _finish(self, meta: pb.GenerateMetaInfo, update: Update, output: Sequence[Token]) -> None:
        assert update.finish is not None
        reason = meta.finish_reason
        meta.e2e_latency = time.monotonic() - self._started_at
        del meta.weight_versions[:]
        for version, start, end in sglang.version_spans(update, len(output)):
            meta.weight_versions.add(version=version, start=start, end=end)
        if update.finish.reason == "length":
            reason.length.length = len(output)
            if position := sglang.ignored_stop(update, output):
                reason.length.ignored_stop.position = position
        elif isinstance(matched := update.finish.matched, str):
            reason.stop.matched.str = matched
        elif matched is not None:
            reason.stop.matched.token = matched
        else:
            reason.stop.SetInParent()
