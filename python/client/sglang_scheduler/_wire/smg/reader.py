"""The part of reading a Generate stream that is the same for SGLang and vLLM."""

from collections.abc import Sequence
from typing import Any

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler._wire.reading import BaseReader
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.types import PromptLogprob, TokenLogprob


class Reader(BaseReader):
    """Servers repeat tokens and prompt logprobs in later messages, so this counts what it saw."""

    _scores_whole_prompt = False  # If so, the server cannot be told where to start scoring.

    def __init__(
        self, dialect: Dialect, request: Request, prompt_ids: Sequence[int], token_text: TokenText
    ) -> None:
        super().__init__(dialect, request, token_text)
        self._prompt_ids = prompt_ids
        self._token_counts: dict[int, int] = {}
        self._completed: set[int] = set()

    def _update(self, message: Any, index: int, ids: list[int], finish: Finish | None) -> Update:
        self._token_counts[index] = self._token_counts.get(index, 0) + len(ids)
        if self._drops_output:
            ids = []
            if finish is not None and finish.reason == "stop":
                finish = Finish("length")
        logprobs = []
        if self._request.logprobs and ids:
            logprobs = self._output_logprobs(ids, message.output_logprobs)
        prompt = None
        # Every sample repeats the prompt's logprobs, some twice. The first copy will do.
        if self._prompt_logprobs_due and message.input_logprobs.token_logprobs:
            prompt = self._prompt_logprobs(message.input_logprobs)
            self._prompt_logprobs_due = False
        return Update(
            index, ids, logprobs, message.prompt_tokens, message.cached_tokens, prompt, finish
        )

    def _output_logprobs(self, ids: list[int], sent: Any) -> list[TokenLogprob]:
        """The lists of a complete can start at different tokens, but all end at the last."""
        values = self._last(len(ids), sent.token_logprobs, "logprobs")
        records = [
            TokenLogprob(i, value, {}, {}, self._token_text(i))
            for i, value in zip(ids, values, strict=True)
        ]
        if self._request.top_logprobs:
            rows = self._last(len(ids), sent.top_logprobs, "top_logprobs")
            for record, row in zip(records, rows, strict=True):
                record.top.update(self._top(row))
        if self._request.token_ids_logprob:
            rows = self._last(len(ids), sent.token_ids_logprobs, "token_ids_logprob")
            for record, row in zip(records, rows, strict=True):
                record.requested.update(row_of(row))
        return records

    def _prompt_logprobs(self, sent: Any) -> list[PromptLogprob]:
        start = self._request.prompt_logprobs_from
        skipped = max(start - 1, 0)
        # Our own ids are used, because upstream reports the vocabulary's last id as 0.
        first, *scored = self._prompt_ids[skipped:] or [0]
        if self._request.images:  # The server has expanded the prompt.
            first, *scored = sent.token_ids[skipped * self._scores_whole_prompt :] or [0]
        values = self._last(len(scored), sent.token_logprobs, "prompt_logprobs")
        tops: list[dict[int, float]] = [{} for _ in scored]
        if self._request.top_logprobs:
            tops = list(map(self._top, self._last(len(scored), sent.top_logprobs, "top_logprobs")))
        text = self._token_text
        return [PromptLogprob(first, None, {}, text(first))] * (start == 0) + [
            PromptLogprob(i, entry.value if entry.HasField("value") else None, top, text(i))
            for i, entry, top in zip(scored, values, tops, strict=True)
        ]

    def _check_prompt_logprobs(self, complete: Any) -> None:
        is_missing = self._prompt_logprobs_due and not complete.input_logprobs.token_logprobs
        if is_missing and complete.finish_reason != "abort":
            raise self._ignored("prompt_logprobs")

    @staticmethod
    def _matched_stop(complete: Any) -> int | str | None:
        kind = complete.WhichOneof("matched_stop")
        return None if kind is None else getattr(complete, kind)

    def _top(self, row: Any) -> dict[int, float]:
        return self._best(row_of(row))


def row_of(row: Any) -> dict[int, float]:
    try:
        return dict(zip(row.token_ids[:], row.values[:], strict=True))
    except ValueError:
        raise ProtocolError(
            f"a row of logprobs has {len(row.token_ids)} ids but {len(row.values)} values"
        ) from None
