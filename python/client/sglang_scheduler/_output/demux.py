"""Splits a Generate stream by sample, and checks that each one ends exactly once."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler.errors import IncompleteStreamError, ProtocolError
from sglang_scheduler.text import StopMatcher, Tokenizer
from sglang_scheduler.text._detokenizer import Detokenizer, StopTrimmer, TextOptions
from sglang_scheduler.text._replies.choice import Reading, marker_ids
from sglang_scheduler.text._replies.parser import ChatParser
from sglang_scheduler.text._replies.table import default_format
from sglang_scheduler.types import (
    Completion,
    Delta,
    GenerateResult,
    PromptLogprob,
    TokenLogprob,
    ToolCall,
    Usage,
)


@dataclass(slots=True)
class _Sample:
    """What one sample has produced so far, and what its text passes through."""

    index: int
    detokenizer: Detokenizer | None = None
    trimmer: StopTrimmer | None = None
    """This trims the server's own text. A detokenizer has a trimmer inside it."""
    parser: ChatParser | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    completion: Completion | None = None

    def trimmed(self, update: Update) -> str:
        """Return as much of the server's own text as is now safe to show."""
        if self.trimmer is None:
            return update.text
        text = self.trimmer.push(update.text, update.text)
        return text if update.finish is None else text + self.trimmer.flush()

    def snapshot(self, finish: Finish | None, request: Request) -> Completion:
        return Completion(
            index=self.index,
            token_ids=self.token_ids,
            text="".join(self.pieces) if request.decode else None,
            finish_reason=finish.reason if finish else None,
            matched_stop=finish.matched_stop if finish else None,
            logprobs=self.logprobs,
            next_token_logprobs=finish.next_token_logprobs if finish else {},
            reasoning="".join(self.thoughts) or None,
            reasoning_tokens=finish.reasoning_tokens if finish else 0,
            tool_calls=self.parser.calls if self.parser else [],
            hidden_states=finish.hidden_states if finish else [],
            routed_experts=finish.routed_experts if finish else [],
            _parse=request.parse,
        )


class Demux:
    """Takes one call's updates and appends the caller's events to `events`.

    The stream's reader owns it, and it does no I/O. A sample's deltas add up to its completion,
    which is its last event. Without a tokenizer, any text is the text that the updates carry.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        events: deque[Delta | Completion],
        prompt_ids: Sequence[int] = (),
    ) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._events = events
        self._prompt_ids = prompt_ids
        self._samples: dict[int, _Sample] = {}
        self._prompt_logprobs: list[PromptLogprob] = []
        self._prompt_tokens = self._cached_tokens = 0
        self._weight_versions: dict[str, None] = {}  # The keys keep their order.

    def feed(self, update: Update) -> None:
        sample = self._samples.get(update.index) or self._sample(update.index)
        if sample.completion is not None:
            raise ProtocolError(f"the server sent more of sample {update.index} after its end")
        # Every message repeats these counts, except that an abort may leave them 0.
        if update.prompt_tokens > self._prompt_tokens:
            self._prompt_tokens = update.prompt_tokens
        if update.cached_tokens > self._cached_tokens:
            self._cached_tokens = update.cached_tokens
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs

        sample.token_ids += update.token_ids
        sample.logprobs += update.logprobs
        text, reasoning = None, ""
        calls: Sequence[ToolCall] = ()
        if sample.detokenizer is not None:
            text = sample.detokenizer.push(update.token_ids)
            if update.finish is not None:
                text += sample.detokenizer.finish(update.finish.reason, update.finish.matched_stop)
        elif self._request.decode:
            text = sample.trimmed(update)
        if text is not None:
            if sample.parser is not None:
                if update.finish is None:
                    text, reasoning, calls = sample.parser.push(text, final=False)
                else:
                    stop = self._trimmed_stop(sample, update.finish)
                    text, reasoning, calls = sample.parser.push(text, final=True, stop=stop)
                if reasoning:
                    sample.thoughts.append(reasoning)
            sample.pieces.append(text)
        if update.token_ids or text or reasoning or calls:
            delta = Delta(update.index, update.token_ids, text, update.logprobs, reasoning, calls)
            self._events.append(delta)
        if update.finish is not None:
            self._weight_versions |= dict.fromkeys(update.finish.weight_versions)
            sample.completion = sample.snapshot(self._counted(sample, update.finish), self._request)
            self._events.append(sample.completion)

    def abort(self) -> None:
        """End the unfinished samples on the server's behalf, once the call is cancelled."""
        for index in self._unfinished():
            self.feed(Update(index, [], [], 0, 0, None, Finish("abort")))

    def end(self, weight_versions: list[str]) -> GenerateResult:
        """Call this when the stream has closed without an error."""
        result = self.so_far(weight_versions)
        if unfinished := self._unfinished():
            message = f"the stream ended with samples {unfinished} unfinished"
            raise IncompleteStreamError(message, result)
        return result

    def so_far(self, weight_versions: list[str]) -> GenerateResult:
        samples = map(self._sample, range(self._request.n))
        return GenerateResult(
            request_id=self._request.request_id,
            completions=[
                sample.completion or sample.snapshot(None, self._request) for sample in samples
            ],
            prompt_logprobs=self._prompt_logprobs,
            usage=self.usage(),
            weight_versions=weight_versions or list(self._weight_versions),
        )

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            completion_tokens=sum(len(sample.token_ids) for sample in self._samples.values()),
        )

    def _counted(self, sample: _Sample, finish: Finish) -> Finish:
        """A forced call's constraint takes in an open <think> block, so no server counts that."""
        request, reading = self._request, self._request.reading
        if not (reading and reading.opens_thinking and "<think>" in (reading.tail or "<think>")):
            return finish
        if request.require_reasoning or not request.is_constrained or self._tokenizer is None:
            return finish
        closer, count = StopMatcher(["</think>"]), 0
        decoder = self._tokenizer.decoder(skip_special_tokens=False)
        while closer.matched is None and count < len(sample.token_ids):
            closer.feed(decoder.push(sample.token_ids[count]))
            count += 1
        return replace(finish, reasoning_tokens=count)

    def _trimmed_stop(self, sample: _Sample, finish: Finish) -> str:
        """Return the stop string or stop token that the sample's text leaves out."""
        request, tokenizer = self._request, self._tokenizer
        if finish.reason != "stop" or request.no_stop_trim:
            return ""
        if isinstance(finish.matched_stop, str):
            return finish.matched_stop
        if tokenizer is None or not sample.token_ids:
            return ""
        last = sample.token_ids[-1]
        is_stop = last in tokenizer.special_token_ids or last in request.stop_token_ids
        return tokenizer.token_text(last) if is_stop else ""

    def _unfinished(self) -> list[int]:
        return [i for i in range(self._request.n) if self._sample(i).completion is None]

    def _sample(self, index: int) -> _Sample:
        if index not in self._samples:
            if index >= self._request.n:
                raise ProtocolError(f"the server sent sample {index}, but n is {self._request.n}")
            self._samples[index] = self._new_sample(index)
        return self._samples[index]

    def _new_sample(self, index: int) -> _Sample:
        request, tokenizer, sample = self._request, self._tokenizer, _Sample(index)
        if not request.decode:
            return sample
        reading = request.reading
        if reading is None and request.require_reasoning:
            reading = Reading(default_format(has_tools=False))
        if reading is not None:
            sample.parser = reading.parser(require_reasoning=request.require_reasoning)
        if tokenizer is not None:
            kept = marker_ids(tokenizer, reading.reply_format) if reading else frozenset()
            options = _text_options(request, kept)
            sample.detokenizer = Detokenizer(tokenizer, options, self._prompt_ids)
        elif request.stop:
            sample.trimmer = StopTrimmer(request.stop, request.no_stop_trim)
        return sample


def _text_options(request: Request, kept_special_ids: frozenset[int]) -> TextOptions:
    return TextOptions(
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        skip_special_tokens=request.skip_special_tokens,
        spaces_between_special_tokens=request.spaces_between_special_tokens,
        no_stop_trim=request.no_stop_trim,
        ignore_eos=request.ignore_eos,
        is_constrained=request.is_constrained,
        kept_special_ids=kept_special_ids,
    )
