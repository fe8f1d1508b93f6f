"""Reading SGLang's Generate stream, in each form that its servers give it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sglang_scheduler._request import Request
from sglang_scheduler._update import Finish, Update
from sglang_scheduler._wire import status
from sglang_scheduler._wire.rpc import parse
from sglang_scheduler.errors import ProtocolError, UnsupportedError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.types import PromptLogprob, TokenLogprob

_T = TypeVar("_T")


class StreamReader:
    """Turns the messages of one call into updates."""

    def __init__(
        self, request: Request, prompt_ids: Sequence[int], token_text: Callable[[int], str | None]
    ) -> None:
        self._token_text = token_text
        self._request = request
        self._prompt_ids = prompt_ids
        self._prompt_logprobs_due = request.prompt_logprobs
        self._token_counts: dict[int, int] = {}
        self._completed: set[int] = set()

    def read(self, data: bytes) -> Update | None:
        """Return None for a kind of message that is newer than our schema."""
        response = parse(pb.GenerateResponse, data)
        kind = response.WhichOneof("response")
        if kind == "chunk":
            chunk = response.chunk
            return self._update(chunk, chunk.index, chunk.token_ids[:], None)
        if kind == "complete":
            return self._complete(response.complete)
        if kind == "error":
            raise status.from_http_status(response.error.http_status_code, response.error.message)
        return None

    def _complete(self, complete: pb.GenerateComplete) -> Update:
        index = complete.index
        if not self._request.stream and index == 0 and 0 in self._completed:
            index = len(self._completed)  # Upstream numbers every unstreamed sample 0.
        self._completed.add(index)

        # The ids may be the whole output or its last step, streamed before or not. The count tells.
        ids, seen = complete.output_ids, self._token_counts.get(index, 0)
        unseen = max(0, complete.completion_tokens - seen)
        if unseen > len(ids):
            raise ProtocolError(
                f"sample {index} has {complete.completion_tokens} tokens, "
                f"but only {seen + len(ids)} were sent"
            )
        new_ids = ids[len(ids) - unseen :] if seen else ids[:]
        return self._update(complete, index, new_ids, self._finish(complete))

    def _finish(self, complete: pb.GenerateComplete) -> Finish:
        request = self._request
        kind = complete.WhichOneof("matched_stop")
        matched_stop = None if kind is None else getattr(complete, kind)
        next_token: dict[int, float] = {}
        if complete.finish_reason != "abort":
            if self._prompt_logprobs_due and not complete.input_logprobs.token_logprobs:
                raise _ignored("prompt_logprobs")
            if request.max_new_tokens == 0 and request.token_ids_logprob:
                rows = complete.output_logprobs.token_ids_logprobs
                next_token = _row(_last(1, rows, "token_ids_logprob")[0])
            if request.hidden_states and not complete.all_hidden_states:
                raise _ignored("hidden_states")
        states = [each.values[:] for each in complete.all_hidden_states]
        reason, reasoning = complete.finish_reason, complete.reasoning_tokens
        return Finish(reason, matched_stop, next_token, reasoning, states)

    def _update(
        self,
        message: pb.GenerateStreamChunk | pb.GenerateComplete,
        index: int,
        ids: list[int],
        finish: Finish | None,
    ) -> Update:
        self._token_counts[index] = self._token_counts.get(index, 0) + len(ids)
        logprobs = []
        if self._request.logprobs and ids:
            logprobs = self._output_logprobs(ids, message.output_logprobs)
        prompt = None
        # Every sample repeats them, some twice; the first copy will do.
        if self._prompt_logprobs_due and message.input_logprobs.token_logprobs:
            prompt = self._prompt_logprobs(message.input_logprobs)
            self._prompt_logprobs_due = False
        return Update(
            index, ids, logprobs, message.prompt_tokens, message.cached_tokens, prompt, finish
        )

    def _output_logprobs(self, ids: list[int], sent: pb.OutputLogProbs) -> list[TokenLogprob]:
        """The lists of a complete can start at different tokens, but all end at the last."""
        values = _last(len(ids), sent.token_logprobs, "logprobs")
        records = [
            TokenLogprob(i, value, {}, {}, self._token_text(i))
            for i, value in zip(ids, values, strict=True)
        ]
        if self._request.top_logprobs:
            rows = _last(len(ids), sent.top_logprobs, "top_logprobs")
            for record, row in zip(records, rows, strict=True):
                record.top.update(_best_first(row))
        if self._request.token_ids_logprob:
            rows = _last(len(ids), sent.token_ids_logprobs, "token_ids_logprob")
            for record, row in zip(records, rows, strict=True):
                record.requested.update(_row(row))
        return records

    def _prompt_logprobs(self, sent: pb.InputLogProbs) -> list[PromptLogprob]:
        # Our own ids are used, because upstream reports the vocabulary's last id as 0.
        start = self._request.prompt_logprobs_from
        first, *scored = (
            sent.token_ids if self._request.images else self._prompt_ids[max(start - 1, 0) :]
        )
        values = _last(len(scored), sent.token_logprobs, "prompt_logprobs")
        rows: Sequence[pb.TopLogProbs] = [pb.TopLogProbs()] * len(scored)
        if self._request.top_logprobs:
            rows = _last(len(scored), sent.top_logprobs, "top_logprobs")
        text = self._token_text
        return [PromptLogprob(first, None, {}, text(first))] * (start == 0) + [
            PromptLogprob(
                i, entry.value if entry.HasField("value") else None, _best_first(row), text(i)
            )
            for i, entry, row in zip(scored, values, rows, strict=True)
        ]


def _last(count: int, entries: Sequence[_T], option: str) -> Sequence[_T]:
    if len(entries) >= count:
        return entries[len(entries) - count :]
    if not entries:
        raise _ignored(option)
    raise ProtocolError(f"the server sent {option} for {len(entries)} of {count} tokens")


def _ignored(option: str) -> UnsupportedError:
    return UnsupportedError(f"the server sent nothing for {option}")


def _row(row: pb.TopLogProbs) -> dict[int, float]:
    try:
        return dict(zip(row.token_ids[:], row.values[:], strict=True))
    except ValueError:
        raise ProtocolError(
            f"a row of logprobs has {len(row.token_ids)} ids but {len(row.values)} values"
        ) from None


def _best_first(row: pb.TopLogProbs) -> dict[int, float]:
    return dict(sorted(_row(row).items(), key=lambda item: -item[1]))
