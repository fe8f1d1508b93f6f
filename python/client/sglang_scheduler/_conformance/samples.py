"""Joins a call's replies into samples, by a rule that suits every protocol.

That way a quirk of framing fails the check that is about it, and not every check that reads ids.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._conformance.replies import Reply, TopRow
from sglang_scheduler._conformance.requests import Request
from sglang_scheduler._conformance.verdicts import close, equal, fail

_T = TypeVar("_T")
Row = list[tuple[int, float]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One whole output, and the replies that it was joined from."""

    ids: list[int]
    logprobs: list[float]
    logprob_ids: list[int]
    rows: list[Row]
    chunks: list[Reply]
    complete: Reply

    @property
    def ending(self) -> tuple[str, int | str | None]:
        """The finish reason, and the token or string that matched."""
        return self.complete.finish_reason, self.complete.matched


def rows_of(rows: Sequence[TopRow]) -> list[Row]:
    """Pair each row's ids with its logprobs. The check fails if their counts differ."""
    for row in rows:
        equal("the count of values in a top row", len(row.values), len(row.ids))
    return [list(zip(row.ids, row.values, strict=True)) for row in rows]


def completes_of(call: Call[list[Reply]]) -> list[Reply]:
    return [reply for reply in call.result() if reply.kind == "complete"]


def samples_of(call: Call[list[Reply]], request: Request) -> list[Sample]:
    replies = call.result()
    completes = [reply for reply in replies if reply.kind == "complete"]
    equal("the count of completes", len(completes), len(request.batch) or max(request.n, 1))
    if not request.stream:
        return [_joined([], each, len(each.ids)) for each in completes]
    samples = []
    for complete in sorted(completes, key=lambda each: each.index):
        own = [each for each in replies if each.kind == "chunk" and each.index == complete.index]
        unsent = complete.completion_tokens - sum(len(chunk.ids) for chunk in own)
        samples.append(_joined(own, complete, unsent))
    return samples


def _joined(chunks: list[Reply], complete: Reply, unsent: int) -> Sample:
    """`unsent` counts the tokens that no chunk had, which are taken from the complete's end."""

    def streamed(part: Callable[[Reply], list[_T]]) -> list[_T]:
        sent = [each for chunk in chunks for each in part(chunk)]
        return sent + (part(complete)[-unsent:] if unsent > 0 else [])

    def logprobs(part: Callable[[Reply], list[_T]]) -> list[_T]:
        return streamed(part) if chunks else part(complete)

    return Sample(
        ids=streamed(lambda reply: reply.ids),
        logprobs=logprobs(lambda reply: reply.logprobs.values),
        logprob_ids=logprobs(lambda reply: reply.logprobs.ids),
        rows=rows_of(logprobs(lambda reply: reply.logprobs.top_rows)),
        chunks=chunks,
        complete=complete,
    )


def is_near_best(token: int, row: Row, tolerance: float) -> bool:
    """Whether a token nearly ties with the best. One outside the row counts as the row's last."""
    values = [value for _, value in row]
    # Each of two logprobs may be off by the tolerance.
    return bool(row) and max(values) - dict(row).get(token, min(values)) <= 2 * tolerance


def same_greedy(what: str, actual: Sample, expected: Sample, tolerance: float) -> None:
    """Expect two greedy runs to agree, up to any near-tie that fell the other way.

    `expected` must have top rows, which show the near-ties.
    """
    equal(f"{what}: the count of tokens", len(actual.ids), len(expected.ids))
    equal("the count of top rows", len(expected.rows), len(expected.ids))
    for at, (token, wanted) in enumerate(zip(actual.ids, expected.ids, strict=True)):
        if token != wanted:
            if is_near_best(token, expected.rows[at], tolerance):
                return
            fail(f"{what}: token {at}", f"{wanted}, or a near-tie in {expected.rows[at]}", token)
        if actual.logprobs:
            close(f"{what}: logprob {at}", actual.logprobs[at], expected.logprobs[at], tolerance)
