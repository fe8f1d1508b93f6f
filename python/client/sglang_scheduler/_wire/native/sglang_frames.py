"""The part of reading SGLang's own frames that is the same in protobuf and in JSON."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire import status
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler._wire.native.reader import NativeReader
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.types import Prompt, PromptLogprob

Entry: TypeAlias = tuple[float | None, int, str | None]
"""A logprob, its token's id and that token's text."""
_ABORTED = 499  # This is the HTTP status of a request whose client has left.


class FrameReader(NativeReader):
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
        self._is_cumulative = True  # This describes the latest frame.

    def _new_ids(self, sent: Any, total: int, finish: Finish | None) -> list[int] | None:
        """Return None for an abort, which may count nothing or repeat a token."""
        seen = self._token_count
        self._is_cumulative = len(sent) == total >= seen
        if not self._is_cumulative and seen + len(sent) != total:
            if finish is not None and finish.reason == "abort":
                return None
            raise ProtocolError(
                f"a frame has {len(sent)} tokens and counts {total}, after {seen} earlier ones"
            )
        self._token_count = total
        ids: list[int] = sent[seen if self._is_cumulative else 0 :]
        return ids

    def _new_text(self, sent: str) -> str:
        text = sent[self._character_count :] if self._is_cumulative else sent
        self._character_count += len(text)
        return text

    def _scored_prompt(
        self,
        entries: Sequence[Entry],
        top_rows: Sequence[Any],
        read_row: Callable[[Any], dict[int, float]],
        told_ids: Sequence[int],
        prompt_tokens: int,
        finish: Finish | None,
    ) -> list[PromptLogprob] | None:
        self._check_scoring_start(prompt_tokens)
        if not entries:
            if finish is not None and finish.reason != "abort":
                raise self._ignored("prompt_logprobs")
            return None
        self._prompt_logprobs_due = False
        # The first entry has no value. It is the prompt's first token, or the one before the start.
        start = self._request.prompt_logprobs_from
        count = prompt_tokens - max(start, 1) if prompt_tokens else len(entries) - 1
        scored = self._last(count, entries, "prompt_logprobs")
        tops: list[dict[int, float]] = [{} for _ in scored]
        if self._request.top_logprobs:
            rows = self._last(count, top_rows, "top_logprobs")
            tops = [self._best(read_row(row)) for row in rows]
        # The entries give the vocabulary's last id as 0, so the prompt's own ids come first.
        own_ids = () if self._request.images else self._prompt_ids  # An image adds tokens.
        known = own_ids or told_ids or [entry[1] for entry in entries]
        ids = self._last(count, known, "prompt_logprobs")
        first = PromptLogprob(known[0], None, {}, self._text(known[0], *entries[0][1:]))
        return [first] * (start == 0) + [
            PromptLogprob(i, logprob, top, self._text(i, sent_id, text))
            for i, (logprob, sent_id, text), top in zip(ids, scored, tops, strict=True)
        ]

    def _text(self, token_id: int, sent_id: int, sent_text: str | None) -> str | None:
        is_spelled = self._reads_text and sent_id == token_id
        return sent_text if is_spelled else self._token_text(token_id)


def only_finish(finish: Finish | None) -> Update:
    return Update(0, [], [], 0, 0, None, finish)


def read_error(http_status: int, message: str) -> Update:
    """Raise the error that a frame holds, unless it only says that the request was aborted."""
    if http_status != _ABORTED:
        raise status.from_http_status(str(http_status), message)
    return only_finish(Finish("abort"))


def check_abort(http_status: int, message: str) -> None:
    """The engine refuses a request by an abort that has a status."""
    if http_status >= 400:
        read_error(http_status, message)
