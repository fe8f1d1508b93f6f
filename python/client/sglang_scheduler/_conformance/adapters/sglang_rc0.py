"""The first revision of SGLang's service, whose Generate has replies of its own."""

import dataclasses
import functools
from typing import Any

from sglang_scheduler._conformance.adapters.sglang import Release053rc2Adapter
from sglang_scheduler._conformance.adapters.smg import error_in
from sglang_scheduler._conformance.calls import Call, Rpc
from sglang_scheduler._conformance.replies import Reply
from sglang_scheduler._conformance.requests import Request

_REASONS = dict(enumerate(("stop", "length", "stop", "stop", "abort")))


class Release053rc0Adapter(Release053rc2Adapter):
    stubs = "sglang_0_5_3rc0.sglang_scheduler_pb2"
    dialect = dataclasses.replace(
        Release053rc2Adapter.dialect,
        name="sglang-0.5.3rc0",
        lacks=Release053rc2Adapter.dialect.lacks
        | {"n", "logprobs", "scoring", "unstreamed_replies", "final_counts", "matched_stop"},
        chunks_count_running_total=False,
    )

    def generate(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        message, reply = self._generate_request(request), self._pb.GenerateResponse
        translate = functools.partial(_replies, request.stream)
        rpc = Rpc(self._service, "Generate", message, reply, translate, error_in=error_in)
        return self._channel.start(rpc, timeout_s)

    def _option_fields(self, request: Request, params: dict[str, Any]) -> dict[str, Any]:
        fields = super()._option_fields(request, params)
        del fields["stream"]
        return fields


def _replies(is_streamed: bool, messages: list[Any]) -> list[Reply]:
    """Every call streams, so a check that wants the sample whole gets it joined."""
    replies: list[Reply] = []
    streamed: list[int] = []
    for message in messages:
        kind, chunk, complete = message.WhichOneof("response"), message.chunk, message.complete
        ids, count, reason = [chunk.token_id], chunk.completion_tokens, ""
        if kind == "complete":
            # It has no count, and holds only the tokens that no chunk had.
            whole = [*streamed, *complete.output_ids]
            ids, count = list(complete.output_ids) if is_streamed else whole, len(whole)
            reason = _REASONS.get(complete.finish_reason, str(complete.finish_reason))
        elif kind == "chunk":
            streamed += ids
            if not is_streamed:
                continue
        replies.append(
            Reply(
                kind=kind,
                request_id=message.request_id,
                ids=ids,
                prompt_tokens=chunk.prompt_tokens,
                completion_tokens=count,
                cached_tokens=chunk.cached_tokens,
                finish_reason=reason,
            )
        )
    return replies
