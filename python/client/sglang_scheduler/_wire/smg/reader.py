"""The part of reading a Generate stream that is the same for SGLang and vLLM."""

import abc
from collections.abc import Sequence
from typing import Any, TypeVar

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler.errors import ProtocolError, UnsupportedError
from sglang_scheduler.types import PromptLogprob, TokenLogprob

_T = TypeVar("_T")


class Reader(abc.ABC):
    """Turns the messages of one call into updates. The stream's reader owns it.

    Servers repeat tokens and prompt logprobs in later messages. It counts what it has seen, so
    that each is reported once, and raises if the server leaves out something that was asked for.
    """

    _scores_whole_prompt = False  # If so, the server cannot be told where to start scoring.

    def __init__(
        self, dialect: Dialect, request: Request, prompt_ids: Sequence[int], token_text: TokenText
    ) -> None:
        self._protocol = dialect.name
        self._token_text = token_text
        self._request = request
        self._prompt_ids = prompt_ids
        self._prompt_logprobs_due = request.prompt_logprobs
        # The codec asked for one token, where it could not ask for none.
        self._drops_output = request.max_new_tokens == 0 and not dialect.can_only_prefill
        self._token_counts: dict[int, int] = {}
        self._completed: set[int] = set()

    @abc.abstractmethod
    def read(self, data: bytes) -> Update | None:
        """Return None for a kind of message that is newer than our schema."""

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
        best_first = sorted(row_of(row).items(), key=lambda item: -item[1])
        return dict(best_first[: self._request.top_logprobs])

    def _last(self, count: int, entries: Sequence[_T], option: str) -> Sequence[_T]:
        if len(entries) >= count:
            return entries[len(entries) - count :]
        if not entries:
            raise self._ignored(option)
        raise ProtocolError(f"the server sent {option} for {len(entries)} of {count} tokens")

    def _ignored(self, option: str) -> UnsupportedError:
        return UnsupportedError(f"the server (protocol {self._protocol}) sent nothing for {option}")


def row_of(row: Any) -> dict[int, float]:
    try:
        return dict(zip(row.token_ids[:], row.values[:], strict=True))
    except ValueError:
        raise ProtocolError(
            f"a row of logprobs has {len(row.token_ids)} ids but {len(row.values)} values"
        ) from None
