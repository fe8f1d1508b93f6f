"""/generate. Each prompt is a call of its own to the worker, its rules and its journal."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from ...front_end.merging import Replies, merged
from ...worker import checks, executors, limits
from ...worker.deployment import Deployment
from ...worker.errors import CallError, ErrorKind, ScriptedStatus, as_call_error
from ...worker.generation.framing import Reply, StreamFormat
from ...worker.generation.params import GenerateParams
from ..encoding import Encoded, encode
from ..errors import Malformed, in_stream, status_of
from ..fields import Fields
from ..route import Answer, Call, Events, Json, Served
from . import batch, requests
from .frames import FrameWriter
from .requests import Generation, OutsideSchema

T = TypeVar("T")

_FRAMES = StreamFormat(ending="withheld")  # The frame with the last tokens has the finish too.
_LIGHT_NUMBERS = 20_000  # A reply with more takes milliseconds to write, so a thread does it.


async def generate(served: Served, call: Call) -> Answer:
    received_at, body = time.monotonic(), call.body()
    is_streamed = body.values.get("stream") is True
    try:
        generation, streams = await _start(served, call, body)
    except CallError as error:
        return await _refuse(served, call, body, error)
    frames = _frames(served, generation, streams, received_at, is_streamed=is_streamed)
    if is_streamed:
        return Events(_events(frames))
    replies, size = {}, 0
    async with contextlib.aclosing(frames):
        async for index, frame in frames:
            replies[index], size = Encoded(frame), size + len(frame)
            checks.count("body", size, limits.BODY_REPLY_BYTES, "bytes in its reply")
            if generation.is_list:
                await asyncio.sleep(0)  # Many samples may end in one step.
    ordered = [replies[index] for index in sorted(replies)]
    if len(ordered) < len(streams) * generation.samples:
        raise CallError(ErrorKind.INTERNAL, "a rule cut the reply short")
    return Json(encode(ordered if generation.is_list else ordered[0]))


async def _start(served: Served, call: Call, body: Fields) -> tuple[Generation, list[Replies]]:
    prompts = batch.split(body, requests.PER_PROMPT)
    generation = await requests.decode_strictly(body, prompts, served)

    def stream(place: int, params: GenerateParams) -> Replies:
        info = batch.prompt_info("Generate", prompts, place, call)
        return served.worker.generate(call, info, lambda: params, _FRAMES)

    return generation, [stream(*each) for each in enumerate(generation.prompts)]


async def _refuse(served: Served, call: Call, body: Fields, refusal: CallError) -> Answer:
    """The refusal goes through the worker, to be journaled."""

    def translate() -> NoReturn:
        raise refusal

    info = batch.refused_info("Generate", body, call)
    with contextlib.suppress(CallError):
        await anext(served.worker.generate(call, info, translate, _FRAMES))
    if isinstance(refusal, OutsideSchema):
        return Json({"error": refusal.message}, 400)
    if isinstance(refusal, Malformed) or body.values.get("stream") is not True:
        raise refusal
    return Events(_only(_error_event(refusal)))


async def _frames(
    served: Served,
    generation: Generation,
    streams: list[Replies],
    received_at: float,
    *,
    is_streamed: bool,
) -> AsyncGenerator[tuple[int, bytes], None]:
    """Yield each frame with its sample's place among all. One prompt's error ends every prompt."""
    worker = served.worker
    writers: list[dict[int, FrameWriter]] = [{} for _ in streams]
    async with contextlib.aclosing(merged(streams)) as arrivals:
        async for place, reply in arrivals:
            if isinstance(reply, Exception):
                raise reply
            if reply is None:
                writers[place].clear()  # They hold the prompt's whole output.
                continue
            if (writer := writers[place].get(sample := reply.update.index)) is None:
                writer = writers[place][sample] = FrameWriter(generation, worker, received_at)
            first = place * generation.samples
            # Only a rule gives a lone sample an index.
            has_index = is_streamed and (generation.is_list or reply.index)
            shown = first + reply.index if has_index else None
            write = partial(writer.frame, reply, shown)
            yield first + sample, await off_loop_if_heavy(worker.deployment, reply, write)


async def off_loop_if_heavy(deployment: Deployment, reply: Reply, write: Callable[[], T]) -> T:
    if (numbers := _numbers(reply)) > _LIGHT_NUMBERS:
        return await executors.run(deployment.executors.for_text(numbers), write)
    return write()


def _numbers(reply: Reply) -> int:
    update, wanted = reply.update, reply.update.request.logprobs
    width = 1 + wanted.top + len(wanted.token_ids) if wanted else 1
    numbers = (len(reply.tokens) + len(update.prompt_scores)) * width
    # Base64 writes about 32 bytes in the time that one number takes as text.
    numbers += sum(map(len, update.finish.experts)) // 32 if update.finish else 0
    return numbers + sum(map(len, update.vectors))


async def _events(frames: AsyncGenerator[tuple[int, bytes], None]) -> AsyncGenerator[Any, None]:
    """SGLang sends its status before it checks any value, so a refusal is an event too."""
    has_begun = False
    try:
        async with contextlib.aclosing(frames):
            async for _, frame in frames:
                has_begun = True
                yield frame
    except Exception as error:
        failure = as_call_error(error)
        # A gateway tries another worker only on a status.
        needs_status = isinstance(failure, ScriptedStatus) or failure.kind is ErrorKind.UNAVAILABLE
        if has_begun or needs_status:
            raise failure from None
        yield _error_event(failure)


async def _only(event: Any) -> AsyncGenerator[Any, None]:
    yield event


def _error_event(error: CallError) -> Any:
    return in_stream(status_of(error), error.message)
