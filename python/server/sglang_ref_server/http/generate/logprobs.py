"""The logprobs in `meta_info`: entries of a logprob, an id and a text, or flat arrays."""

import base64
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sglang_scheduler.text import Tokenizer

from ...engine.events import Token
from ...engine.request import Logprobs
from ...front_end import sglang
from ...worker.errors import invalid
from ...worker.generation.framing import Reply
from ...worker.generation.params import GenerateParams
from ..fields import Fields, typed_list

_FLAT_INPUT, _FLAT_OUTPUT = "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"
_BASE64, _ROWS = "return_flat_raw_top_logprobs_b64", "token_ids_logprob_rows"
_BANNED = -3.4028234663852886e38  # JSON has no infinity, and SGLang sends the least float32.


@dataclass(frozen=True, slots=True, kw_only=True)
class LogprobFormat:
    """How a caller wants its logprobs written."""

    with_text: bool = False
    flat_input: bool = False
    flat_output: bool = False
    in_base64: bool = False
    rows: Sequence[Sequence[int]] | None = None  # Each scored position has ids of its own.

    @classmethod
    def of(cls, body: Fields) -> "LogprobFormat":
        rows = [typed_list(_ROWS, row, int) for row in body.list_of(_ROWS, list)]
        form = cls(
            with_text=body.get("return_text_in_logprobs", bool, False),
            flat_input=body.get(_FLAT_INPUT, bool, False),
            flat_output=body.get(_FLAT_OUTPUT, bool, False),
            in_base64=body.get(_BASE64, bool, False),
            rows=rows if body.has(_ROWS) else None,
        )
        if form.flat_output and body.get("stream", bool, False):
            raise invalid(_FLAT_OUTPUT, "cannot be combined with stream")
        if form.in_base64 and not (form.flat_input or form.flat_output):
            raise invalid(_BASE64, f"needs {_FLAT_INPUT} or {_FLAT_OUTPUT}")
        return form

    def applied_to(self, params: GenerateParams, *, is_list: bool) -> GenerateParams:
        """The engine scores the ids of all rows at every position, and each row takes its own."""
        if self.rows is None:
            return params
        only_scores = params.logprob_start >= 0 and params.max_new_tokens == 0
        is_plain = not (is_list or params.stream or params.token_ids_logprob or params.images)
        if not (only_scores and is_plain) or isinstance(params.prompt, str):
            problem = "needs one list of input_ids, return_logprob, logprob_start_len and"
            raise invalid(_ROWS, f"{problem} max_new_tokens 0, without stream or token_ids_logprob")
        if len(self.rows) != (scored := len(params.prompt) - params.logprob_start - 1):
            raise invalid(_ROWS, f"has {len(self.rows)} rows for {scored} scored positions")
        if any(len(set(row)) < len(row) for row in self.rows):
            raise invalid(_ROWS, "a row names an id twice")
        ids = sorted(set(itertools.chain.from_iterable(self.rows)))
        names = {**params.field_names, "token_ids_logprob": _ROWS, "logprobs": _ROWS}
        return replace(params, token_ids_logprob=ids, field_names=names)


class LogprobWriter:
    """Makes the keys for one request, as plain values. It has no state that changes."""

    def __init__(self, wanted: Logprobs, form: LogprobFormat, tokenizer: Tokenizer | None) -> None:
        self._wanted, self._form = wanted, form
        self._text = tokenizer.token_text if tokenizer and form.with_text else None

    def of_prompt(self, reply: Reply) -> dict[str, Any]:
        tokens, rows = sglang.scored_prompt(reply.update), self._form.rows
        keys = {"input_token_logprobs": self._own(tokens)}
        keys |= self._tops("input", tokens, is_flat=self._form.flat_input)
        if rows is not None:
            places = {token_id: place for place, token_id in enumerate(self._wanted.token_ids)}
            keys["input_token_ids_logprobs"] = [
                self._row(ids, [token.requested_logprobs[places[each]] for each in ids])
                for token, ids in zip(tokens, [(), *rows], strict=False)
            ]
        elif self._wanted.token_ids:
            keys["input_token_ids_logprobs"] = self._requested(tokens)
        return keys

    def of_output(self, reply: Reply) -> dict[str, Any]:
        """Return the keys for the reply's own tokens. Unless they are flat, each holds a list."""
        # A request for no tokens gets the rows of the one that would have come, but not its entry.
        following = reply.update.finish.lookahead if reply.update.finish else None
        tokens = (following,) if following else reply.tokens
        keys = {"output_token_logprobs": self._own(reply.tokens)}
        keys |= self._tops("output", tokens, is_flat=self._form.flat_output)
        if self._form.rows is not None:
            keys["output_token_ids_logprobs"] = []
        elif self._wanted.token_ids:
            keys["output_token_ids_logprobs"] = self._requested(tokens)
        return keys

    def _own(self, tokens: Sequence[Token]) -> list[Any]:
        text = self._text
        return [
            (_BANNED if logprob == -math.inf else logprob, token_id, text and text(token_id))
            for token_id, logprob, *_ in tokens
        ]

    def _requested(self, tokens: Sequence[Token]) -> list[Any]:
        return [self._row(self._wanted.token_ids, each.requested_logprobs) for each in tokens]

    def _row(self, ids: Sequence[int], logprobs: Sequence[float]) -> list[Any] | None:
        texts = map(self._text, ids) if self._text else itertools.repeat(None)
        return list(zip(_finite(logprobs), ids, texts, strict=False)) or None

    def _tops(self, side: str, tokens: Sequence[Token], *, is_flat: bool) -> dict[str, Any]:
        key, width = f"{side}_top_logprobs", self._wanted.top
        if not width:
            return {}
        rows = tokens[1:] if side == "input" else tokens
        # As in SGLang, rows that a constraint has cut short cannot be flat.
        if not is_flat or any(len(each.top_ids) != width for each in rows):
            return {key: [self._row(each.top_ids, each.top_logprobs) for each in tokens]}
        keys: dict[str, Any] = {
            f"{key}_shape": [len(rows), width],
            f"{key}_null_prefix": len(tokens) - len(rows),
        }
        for part, dtype, values in (
            ("val", "<f4", [value for each in rows for value in _finite(each.top_logprobs)]),
            ("idx", "<i4", [value for each in rows for value in each.top_ids]),
        ):
            if self._form.in_base64:
                packed = np.array(values, dtype)
                keys[f"{key}_{part}_flat_b64"] = base64.b64encode(packed.tobytes()).decode()
                keys[f"{key}_{part}_flat_b64_dtype"] = packed.dtype.name
            else:
                keys[f"{key}_{part}_flat"] = values
        return keys


def _finite(logprobs: Sequence[float]) -> Sequence[float]:
    return [max(each, _BANNED) for each in logprobs] if -math.inf in logprobs else logprobs
