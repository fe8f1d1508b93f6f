"""Checks of the order and the content of a call's chunks and completes."""

import itertools
from collections.abc import Sequence

from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._conformance.replies import Reply
from sglang_scheduler._conformance.requests import PROMPT, Request
from sglang_scheduler._conformance.samples import same_greedy
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import Skipped, equal


def _kinds(call: Call[list[Reply]]) -> list[str | None]:
    return [reply.kind for reply in call.result()]


def check_ends_with_one_complete(target: Target) -> None:
    kinds = _kinds(target.finish(Request(stream=True)))
    equal("the messages", kinds, ["chunk"] * (len(kinds) - 1) + ["complete"])


def check_no_chunks_unless_asked(target: Target) -> None:
    target.need_field("unstreamed_replies")
    equal("the messages", _kinds(target.finish(Request())), ["complete"])


def check_request_id_is_echoed(target: Target) -> None:
    if "echoed_request_id" in target.dialect.lacks:
        raise Skipped(f"the {target.dialect.name} protocol's replies have no request_id")
    n = 1 if target.dialect.samples_have_own_ids else target.n_or_one(2)
    request = Request(stream=True, n=n)
    echoed = {reply.request_id for reply in target.finish(request).result()}
    equal("request_id", echoed, {request.request_id})


def check_chunks_are_incremental(target: Target) -> None:
    sample = target.sample(stream=True, tokens=6, bias={PROMPT[0]: FORCE})
    equal("the joined ids", sample.ids, [PROMPT[0]] * 6)


def check_every_token_is_in_a_chunk(target: Target) -> None:
    chunks = target.sample(stream=True, tokens=5).chunks
    equal("the count of ids in chunks", sum(len(chunk.ids) for chunk in chunks), 5)


def check_complete_holds_the_whole_sample(target: Target) -> None:
    sample, _ = target.chunked_sample(top=0)
    if sample.complete.is_joined:
        raise Skipped("by design, no message of this stream repeats the sample")
    equal(target.dialect.name_of("ids"), sample.complete.ids, sample.ids)
    equal("its logprobs", sample.complete.logprobs.values, sample.logprobs)


def _begins(what: str, whole: Sequence[object], start: Sequence[object]) -> None:
    equal(f"the start of a frame's {what}", whole[: len(start)], start)


def check_cumulative_frames_only_grow(target: Target) -> None:
    sample, _ = target.chunked_sample(top=2, bias={PROMPT[0]: FORCE})
    frames = [chunk.so_far for chunk in sample.chunks if chunk.so_far]
    if len(frames) < 2:
        raise Skipped("no frame repeats an earlier one")
    for earlier, later in itertools.pairwise(frames):
        _begins("ids", later.ids, earlier.ids)
        _begins("text", later.text, earlier.text)
        _begins("logprobs", later.logprobs.values, earlier.logprobs.values)
        _begins("top rows", later.logprobs.top_rows, earlier.logprobs.top_rows)


def check_interval_loses_nothing(target: Target) -> None:
    expected = target.sample(tokens=8, top=5)
    actual = target.sample(tokens=8, top=0, stream=True, sampling={"stream_interval": 3})
    same_greedy("stream_interval 3", actual, expected, target.tolerance)


def check_options_combine(target: Target) -> None:
    expected = target.sample(top=5)
    for stream, n, top in itertools.product((False, True), {1, target.n_or_one(3)}, (None, 0)):
        for sample in target.samples(Request(stream=stream, n=n, top=top)):
            what = f"stream={stream}, n={n}, logprobs={top is not None}"
            same_greedy(what, sample, expected, target.tolerance)
