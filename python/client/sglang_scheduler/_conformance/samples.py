"""A Generate reply as samples, joined by the rule that suits every revision.

That way a quirk of framing fails the check that is about it, and not every check that reads ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._conformance.verdicts import close, equal, fail
from sglang_scheduler._conformance.wires import Ask

Row = list[tuple[int, float]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    ids: list[int]
    logprobs: list[float]
    logprob_ids: list[int]
    rows: list[Row]
    chunks: list[Any]
    complete: Any

    @property
    def ending(self) -> tuple[str, int | str | None]:
        """The finish reason, and what matched."""
        matched = self.complete.WhichOneof("matched_stop")
        return self.complete.finish_reason, matched and getattr(self.complete, matched)


def rows_of(rows: Sequence[Any]) -> list[Row]:
    for row in rows:
        equal("the count of values in a top row", len(row.values), len(row.token_ids))
    return [list(zip(row.token_ids, row.values, strict=True)) for row in rows]


def prompt_scores(body: Any) -> list[float | None]:
    entries = body.input_logprobs.token_logprobs
    return [each.value if each.HasField("value") else None for each in entries]


def samples_of(call: Call, ask: Ask) -> list[Sample]:
    completes, chunks = call.bodies("complete"), call.bodies("chunk")
    equal("the count of completes", len(completes), max(ask.n, 1))
    if not ask.stream:
        return [_joined([], each, len(each.output_ids)) for each in completes]
    samples = []
    for complete in sorted(completes, key=lambda each: each.index):
        own = [chunk for chunk in chunks if chunk.index == complete.index]
        unsent = complete.completion_tokens - sum(len(chunk.token_ids) for chunk in own)
        samples.append(_joined(own, complete, unsent))
    return samples


def _joined(chunks: list[Any], complete: Any, unsent: int) -> Sample:
    def tail(values: Sequence[Any]) -> list[Any]:
        return list(values)[-unsent:] if unsent > 0 else []

    def logprobs(name: str) -> list[Any]:
        sent = [each for chunk in chunks for each in getattr(chunk.output_logprobs, name)]
        last = getattr(complete.output_logprobs, name)
        return sent + (tail(last) if chunks else list(last))

    return Sample(
        ids=[each for chunk in chunks for each in chunk.token_ids] + tail(complete.output_ids),
        logprobs=logprobs("token_logprobs"),
        logprob_ids=logprobs("token_ids"),
        rows=rows_of(logprobs("top_logprobs")),
        chunks=chunks,
        complete=complete,
    )


def is_near_best(token: int, row: Row, tolerance: float) -> bool:
    """A token outside the row is at best as likely as the row's last."""
    values = [value for _, value in row]
    # Each of two logprobs may be off by the tolerance.
    return bool(row) and max(values) - dict(row).get(token, min(values)) <= 2 * tolerance


def same_greedy(what: str, actual: Sample, expected: Sample, tolerance: float) -> None:
    """`expected` has top rows. Past a near-tie that fell the other way, nothing is comparable."""
    equal(f"{what}: the count of tokens", len(actual.ids), len(expected.ids))
    equal("the count of top rows", len(expected.rows), len(expected.ids))
    for at, (token, wanted) in enumerate(zip(actual.ids, expected.ids, strict=True)):
        if token != wanted:
            if is_near_best(token, expected.rows[at], tolerance):
                return
            fail(f"{what}: token {at}", f"{wanted}, or a near-tie in {expected.rows[at]}", token)
        if actual.logprobs:
            close(f"{what}: logprob {at}", actual.logprobs[at], expected.logprobs[at], tolerance)
