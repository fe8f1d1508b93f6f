"""Makes chunks and completes of frames, which hold tokens and may also end their sample."""

import dataclasses
from collections.abc import Iterable
from typing import TypeVar

from sglang_scheduler._conformance.replies import Logprobs, Reply, Scores

_Lists = TypeVar("_Lists", Logprobs, Scores)


def replies_of(frames: Iterable[Reply], *, is_streamed: bool, is_cumulative: bool) -> list[Reply]:
    """`frames` are as they were sent, and one that ends its sample is of the kind "complete".

    A cumulative frame repeats its sample from the start. Any other has only what is new.
    """
    replies: list[Reply] = []
    samples: dict[int, Reply] = {}
    for frame in frames:
        if frame.kind not in ("chunk", "complete"):
            replies.append(frame)
            continue
        before = samples.get(frame.index)
        if is_cumulative:
            whole = frame
            new = dataclasses.replace(_after(before, frame) if before else frame, so_far=frame)
        else:
            whole, new = _joined(before, frame) if before else frame, frame
        samples[frame.index] = whole
        if frame.kind == "chunk" or (is_streamed and (new.ids or new.text)):
            replies.append(dataclasses.replace(new, kind="chunk", finish_reason="", matched=None))
        if frame.kind == "complete":
            replies.append(dataclasses.replace(whole, is_joined=is_streamed and not is_cumulative))
    return replies


def _after(before: Reply, frame: Reply) -> Reply:
    def rest(old: _Lists, lists: _Lists) -> _Lists:
        names = (field.name for field in dataclasses.fields(lists))
        return type(lists)(**{n: getattr(lists, n)[len(getattr(old, n)) :] for n in names})

    return dataclasses.replace(
        frame,
        ids=frame.ids[len(before.ids) :],
        text=frame.text[len(before.text) :],
        logprobs=rest(before.logprobs, frame.logprobs),
        scores=rest(before.scores, frame.scores),
    )


def _joined(before: Reply, frame: Reply) -> Reply:
    def both(old: _Lists, lists: _Lists) -> _Lists:
        names = (field.name for field in dataclasses.fields(lists))
        return type(lists)(**{n: getattr(old, n) + getattr(lists, n) for n in names})

    return dataclasses.replace(
        frame,
        ids=before.ids + frame.ids,
        text=before.text + frame.text,
        logprobs=both(before.logprobs, frame.logprobs),
        scores=both(before.scores, frame.scores),
    )
