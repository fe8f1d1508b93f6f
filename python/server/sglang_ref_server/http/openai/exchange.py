"""Runs a chat or a completion, and wraps its choices in a reply or in the chunks of a stream."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from ...front_end.merging import merged
from ...worker import checks, limits
from ...worker.context import CallInfo
from ...worker.errors import CallError, ErrorKind
from ...worker.generation.framing import Reply, StreamFormat
from ..encoding import Encoded, encode
from ..fields import Fields
from ..generate.generation import off_loop_if_heavy
from ..generate.meta_info import meta_info, routed_experts
from ..generate.requests import Generation
from ..route import Answer, Call, Events, Json, Served
from .requests import model_of
from .shapes import stream_error, usage

_REPLIES = StreamFormat(ending="withheld")  # The reply with the last tokens has the finish too.
# SGLang's clients expect these keys too, which describe other kinds of speculation.
_NO_DRAFTS: dict[str, Any] = {
    **dict.fromkeys(("spec_cap_length", "spec_block_accept_length"), 0.0),
    **dict.fromkeys(("spec_correct_drafts_histogram", "spec_cap_lens_histogram"), ()),
}


class Chunk(NamedTuple):
    """A choice in a stream, without its index. SGLang's kinds of chunk differ in their `usage`."""

    choice: dict[str, Any]
    has_null_usage: bool = False
    may_count: bool = True  # It has the usage so far, if the caller asks for that.


class Choice(Protocol):
    """Writes one sample as a route's choice. One thread uses it at a time."""

    reasoning_tokens: int

    def whole(self, reply: Reply) -> dict[str, Any]:
        """Return the choice of a reply that is not streamed, without its index."""

    def chunks(self, reply: Reply) -> Iterator[Chunk]:
        """Yield what a stream's reply adds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What a route has made of its body."""

    generation: Generation
    infos: Sequence[CallInfo]  # There is one for each prompt.
    new_choice: Callable[[int], Choice]  # It takes the place of the prompt.
    reply_object: str
    chunk_object: str
    trims_last_usage: bool = False  # The last chunk of a stream leaves out its nulls.
    shows_input_ids: bool = False  # These two go into `sglext`.
    shows_output_ids: bool = False
    shows_experts: bool = True  # Otherwise each choice's `meta_info` has its own.


class _Counts(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int
    image: int


class Exchange:
    """One request's samples, numbered prompt by prompt. It belongs to the event loop."""

    def __init__(self, served: Served, body: Fields, plan: Plan) -> None:
        self._worker, self._plan, self._model = served.worker, plan, model_of(body)
        options = body.inner("stream_options")
        self._ends_with_usage = options.get("include_usage", bool, False)
        self._always_has_usage = options.get("continuous_usage_stats", bool, False)
        self._shows_cache = body.get("return_cached_tokens_details", bool, False)
        self._shows_drafts = body.get("return_spec_tokens_details", bool, False)
        self._drafts: dict[int, dict[str, Any]] = {}
        self._created = int(time.time())
        self._counts: dict[int, _Counts] = {}  # These are the finished samples'.
        self._first_meta: dict[str, Any] = {}
        self._experts: dict[str, str] = {}
        self._input_ids: Sequence[int] = ()
        self._output_ids: dict[int, list[int]] = {}

    async def answer(self, call: Call) -> Answer:
        if self._plan.generation.prompts[0].stream:
            return Events(self._events(call), stream_error)
        choices, size = {}, 0
        async with contextlib.aclosing(self._replies(call)) as replies:
            async for index, choice, reply in replies:
                write = partial(_whole, index, choice, reply)
                written = await off_loop_if_heavy(self._worker.deployment, reply, write)
                choices[index], size = Encoded(written), size + len(written)
                checks.count("body", size, limits.BODY_REPLY_BYTES, "bytes in its reply")
                await self._record(index, choice, reply)
        if len(choices) < len(self._plan.infos) * self._plan.generation.samples:
            raise CallError(ErrorKind.INTERNAL, "a rule cut the reply short")
        value = self._envelope(self._plan.reply_object, 0, [choices[i] for i in sorted(choices)])
        value["usage"] = self._total_usage()
        value["metadata"] = {k: self._first_meta[k] for k in ("weight_version", "weight_versions")}
        return Json(encode(value | self._extension()))

    async def _events(self, call: Call) -> AsyncGenerator[bytes, None]:
        kind = self._plan.chunk_object
        async with contextlib.aclosing(self._replies(call)) as replies:
            async for index, choice, reply in replies:
                write = partial(self._chunks, index, choice, reply)
                for chunk in await off_loop_if_heavy(self._worker.deployment, reply, write):
                    yield chunk
                if reply.output is not None:
                    await self._record(index, choice, reply)
        if extension := self._extension():
            yield encode(self._envelope(kind, 0, []) | {"usage": None} | extension)
        if self._ends_with_usage:
            total = self._total_usage()
            if self._plan.trims_last_usage:
                total = {key: value for key, value in total.items() if value is not None}
            yield encode(self._envelope(kind, 0, []) | {"usage": total})

    async def _replies(self, call: Call) -> AsyncGenerator[tuple[int, Choice, Reply], None]:
        """One prompt's error ends every prompt."""
        plan, samples = self._plan, self._plan.generation.samples
        streams = [
            self._worker.generate(
                call, info, partial(plan.generation.prompts.__getitem__, at), _REPLIES
            )
            for at, info in enumerate(plan.infos)
        ]
        choices: dict[int, Choice] = {}
        async with contextlib.aclosing(merged(streams)) as arrivals:
            async for place, reply in arrivals:
                if isinstance(reply, Exception):
                    raise reply
                if reply is None:
                    continue
                if (index := place * samples + reply.update.index) not in choices:
                    choices[index] = plan.new_choice(place)
                yield index, choices[index] if reply.output is None else choices.pop(index), reply
                if samples > 1:
                    await asyncio.sleep(0)  # One step may bring a reply for every sample.

    def _chunks(self, index: int, choice: Choice, reply: Reply) -> list[bytes]:
        plan, chunks = self._plan, []
        for each in choice.chunks(reply):
            place = index // plan.generation.samples
            chunk = self._envelope(plan.chunk_object, place, [{"index": index, **each.choice}])
            if self._always_has_usage and each.may_count:
                chunk["usage"] = self._usage(_counts(choice, reply))
            elif each.has_null_usage:
                chunk["usage"] = None
            chunks.append(encode(chunk))
        return chunks

    async def _record(self, index: int, choice: Choice, reply: Reply) -> None:
        self._counts[index] = _counts(choice, reply)
        if index == 0:
            self._first_meta = meta_info(reply, self._worker, 0)
            self._input_ids = reply.update.request.prompt
        if (
            index == 0
            and self._plan.shows_experts
            and reply.update.request.experts_from is not None
        ):
            write = partial(routed_experts, reply)
            self._experts = await off_loop_if_heavy(self._worker.deployment, reply, write)
        if self._shows_drafts and reply.update.drafted_tokens:
            meta = meta_info(reply, self._worker, 0).items()
            self._drafts[index] = _NO_DRAFTS | {k: v for k, v in meta if k.startswith("spec_")}
        if self._plan.shows_output_ids:
            self._output_ids[index] = output_ids(reply)

    def _envelope(self, kind: str, place: int, choices: list[Any]) -> dict[str, Any]:
        return {
            "id": self._plan.infos[place].request_id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _total_usage(self) -> dict[str, Any]:
        """A prompt counts once, however many samples it has."""
        every, samples = self._counts.values(), self._plan.generation.samples
        firsts = [each for index, each in self._counts.items() if index % samples == 0]
        return self._usage(
            _Counts(
                sum(each.prompt for each in firsts),
                sum(each.cached for each in firsts),
                sum(each.completion for each in every),
                sum(each.reasoning for each in every),
                sum(each.image for each in firsts),
            )
        )

    def _usage(self, counts: _Counts) -> dict[str, Any]:
        cached = counts.cached if self._worker.deployment.config.enable_cache_report else None
        found = usage(counts.prompt, counts.completion, counts.reasoning, cached)
        if counts.image:
            details = {"cached_tokens": cached or 0, "image_tokens": counts.image}
            found["prompt_tokens_details"] = details
        return found

    def _extension(self) -> dict[str, Any]:
        found: dict[str, Any] = {**self._experts}
        if self._shows_cache and (details := self._first_meta.get("cached_tokens_details")):
            found["cached_tokens_details"] = details
        if drafts := [each for _, each in sorted(self._drafts.items())]:
            found["spec_tokens_details"] = (
                drafts if self._plan.generation.samples > 1 else drafts[0]
            )
        if self._plan.shows_input_ids:
            found["input_ids"] = self._input_ids
        if self._plan.shows_output_ids:
            found["output_ids"] = [ids for _, ids in sorted(self._output_ids.items())]
        return {"sglext": found} if found else {}


def ending(reply: Reply) -> dict[str, Any]:
    finish = reply.update.finish if reply.output is not None else None
    matched = finish.matched if finish and finish.reason == "stop" else None
    return {"finish_reason": finish and finish.reason, "matched_stop": matched}


def output_ids(reply: Reply) -> list[int]:
    return [token.token_id for token in reply.output or ()]


def last_state(body: Fields, reply: Reply, width: int) -> dict[str, Any]:
    """Return the key for a finished sample's last hidden state, if that was asked for."""
    if reply.output is None or not reply.vectors:
        return {}
    # With `true`, SGLang gives the last state only if it is not the prompt's.
    is_shown = reply.completion_tokens > 1 or body.values["return_hidden_states"] == "last"
    return {"hidden_states": reply.vectors[-1][-width:].tolist() if is_shown else []}


def _whole(index: int, choice: Choice, reply: Reply) -> bytes:
    return encode({"index": index, **choice.whole(reply)})


def _counts(choice: Choice, reply: Reply) -> _Counts:
    prompt, cached = len(reply.update.request.prompt), reply.update.cached_tokens
    image = reply.update.request.conditioning.image_tokens
    return _Counts(prompt, cached, reply.completion_tokens, choice.reasoning_tokens, image)
