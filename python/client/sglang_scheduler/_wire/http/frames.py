"""Reading the reply to /generate, which is one frame or a stream of them."""

import base64
import math
from typing import Any

from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire.http.calls import expecting_shape, parse
from sglang_scheduler._wire.http.failures import message_in
from sglang_scheduler._wire.http.values import field, number, numbers, token_id, typed
from sglang_scheduler._wire.native.sglang_frames import (
    Entry,
    FrameReader,
    check_abort,
    only_finish,
    read_error,
)
from sglang_scheduler._wire.routed_experts import ID_BYTES, rows_of
from sglang_scheduler.types import PromptLogprob, TokenLogprob

GENERATE = "/generate"
_Object = dict[str, Any]


class JsonReader(FrameReader):
    """Reads the one sample of a call. It keeps nothing of a frame but counts."""

    def read(self, data: bytes) -> Update | None:
        if data == b"[DONE]":
            return None
        with expecting_shape(GENERATE):
            frame = typed(parse(GENERATE, data), dict)
            if (error := frame.get("error")) is None:
                return self._update(frame, typed(frame["meta_info"], dict))
            code = error.get("code") if isinstance(error, dict) else None
            return read_error(code if type(code) is int else 500, message_in(frame) or "")

    def _update(self, frame: _Object, meta: _Object) -> Update:
        reason = meta.get("finish_reason")
        finish = None if reason is None else self._finish(reason, meta)
        ids = self._new_ids(
            field(frame, "output_ids", []), field(meta, "completion_tokens", 0), finish
        )
        if ids is None:
            return only_finish(finish)
        return Update(
            0,
            list(map(token_id, ids)),
            self._output_logprobs(ids, meta) if self._request.logprobs and ids else [],
            field(meta, "prompt_tokens", 0),
            field(meta, "cached_tokens", 0),
            self._prompt_logprobs(frame, meta, finish) if self._prompt_logprobs_due else None,
            finish,
            self._new_text(typed(frame["text"], str)) if self._reads_text else "",
        )

    def _finish(self, reason: _Object, meta: _Object) -> Finish:
        request, kind = self._request, typed(reason["type"], str)
        next_token: dict[int, float] = {}
        states: list[list[float]] = []
        if kind == "abort":
            check_abort(field(reason, "status_code", 0), field(reason, "message", ""))
        else:
            if request.max_new_tokens == 0 and request.token_ids_logprob:
                rows = field(meta, "output_token_ids_logprobs", list[Any]())
                next_token = _row(*self._last(1, rows, "token_ids_logprob"))
            if request.hidden_states and not (states := _vectors(meta)):
                raise self._ignored("hidden_states")
        matched = reason.get("matched")
        spans = field(meta, "weight_versions", list[Any]())
        versions = [typed(span["version"], str) for span in spans]
        return Finish(
            reason=kind,
            matched_stop=matched if type(matched) in (int, str) else None,
            next_token_logprobs=next_token,
            reasoning_tokens=field(meta, "reasoning_tokens", 0),
            hidden_states=states,
            routed_experts=self._routed_experts(meta, kind) if request.routed_experts else [],
            weight_versions=versions or list(filter(None, [field(meta, "weight_version", "")])),
        )

    def _routed_experts(self, meta: _Object, kind: str) -> list[list[int]]:
        """The reply does not tell a row's width, but it follows from the number of positions."""
        data = base64.b64decode(field(meta, "routed_experts", ""), validate=True)
        prompt, start = field(meta, "prompt_tokens", 0), self._request.routed_experts_from
        rows = prompt + field(meta, "completion_tokens", 0) - 1
        rows -= prompt - 1 if start == -1 else start
        if not data and rows > 0 and kind != "abort":
            raise self._ignored("routed_experts")
        width, rest = divmod(len(data), rows * ID_BYTES) if rows > 0 else (0, 0)
        return rows_of(data, 0 if rest else width)

    def _output_logprobs(self, ids: list[int], meta: _Object) -> list[TokenLogprob]:
        def newest(key: str, option: str) -> Any:
            return self._last(len(ids), field(meta, key, list[Any]()), option)

        entries = map(_entry, newest("output_token_logprobs", "logprobs"))
        records = [
            TokenLogprob(i, _logprob(value), {}, {}, self._text(i, sent_id, text))
            for i, (value, sent_id, text) in zip(ids, entries, strict=True)
        ]
        if self._request.top_logprobs:
            rows = newest("output_top_logprobs", "top_logprobs")
            for record, row in zip(records, rows, strict=True):
                record.top.update(self._best(_row(row)))
        if self._request.token_ids_logprob:
            rows = newest("output_token_ids_logprobs", "token_ids_logprob")
            for record, row in zip(records, rows, strict=True):
                record.requested.update(_row(row))
        return records

    def _prompt_logprobs(
        self, frame: _Object, meta: _Object, finish: Finish | None
    ) -> list[PromptLogprob] | None:
        entries = list(map(_entry, field(meta, "input_token_logprobs", list[Any]())))
        entries[1:] = [(_logprob(value), i, text) for value, i, text in entries[1:]]
        return self._scored_prompt(
            entries,
            field(meta, "input_top_logprobs", []),
            _row,
            list(map(token_id, field(frame, "prompt_token_ids", list[Any]()))),
            field(meta, "prompt_tokens", 0),
            finish,
        )


def _entry(sent: Any) -> Entry:
    value, i, text = typed(sent, list)
    return (
        None if value is None else number(value),
        token_id(i),
        None if text is None else typed(text, str),
    )


def _logprob(value: object) -> float:
    """JSON cannot hold -inf, so it comes as null."""
    return -math.inf if value is None else number(value)


def _row(entries: Any) -> dict[int, float]:
    return {token_id(entry[1]): _logprob(entry[0]) for entry in entries or ()}


def _vectors(meta: _Object) -> list[list[float]]:
    """An item is one position's vector, or a list of those of the prompt."""
    items = field(meta, "hidden_states", list[Any]())
    groups = (item if not item or type(item[0]) is list else [item] for item in items)
    return [numbers(vector) for group in groups for vector in group]
