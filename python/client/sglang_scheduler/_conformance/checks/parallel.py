"""Checks of several samples of one prompt."""

from sglang_scheduler._conformance.calls import expect_refusal
from sglang_scheduler._conformance.requests import Request, Sampling
from sglang_scheduler._conformance.samples import completes_of
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import equal, expect, fail


def check_count_is_served_or_refused(target: Target) -> None:
    request = Request(n=2)
    if target.dialect.refuses_several_samples:
        target.need_generation()
        expect_refusal(target.adapter.generate(request), f"{target.dialect.name_of('n')} 2")
    else:
        equal("the count of completes", len(completes_of(target.finish(request))), 2)


def check_streamed_samples_each_complete(target: Target) -> None:
    completes = completes_of(target.finish(Request(n=3, stream=True)))
    equal("the completes' indexes", sorted(each.index for each in completes), [0, 1, 2])


def check_unstreamed_samples_are_indexed(target: Target) -> None:
    completes = completes_of(target.finish(Request(n=3)))
    equal("the completes' indexes", [each.index for each in completes], [0, 1, 2])


def check_chunks_belong_to_open_samples(target: Target) -> None:
    unfinished = {0, 1, 2}
    for reply in target.finish(Request(n=3, stream=True)).result():
        if reply.kind == "complete":
            unfinished.discard(reply.index)
        else:
            index = reply.index
            expect(index in unfinished, "a chunk's index", f"one of {sorted(unfinished)}", index)


def _is_ordinary(target: Target, token: int) -> bool:
    sample = target.sample(tokens=2, bias={token: FORCE}, sampling={"ignore_eos": False})
    return len(sample.ids) == 2


def check_samples_end_independently(target: Target) -> None:
    # The biases make the first step a fair toss between a stop token and one that is not EOS.
    row = dict(target.sample(tokens=1, top=8).rows[0])
    other = next((token for token in row if _is_ordinary(target, token)), None)
    if other is None:
        fail("the likeliest first tokens", "one that does not end a sample", list(row))
    stop = min(row.keys() - {other})
    bias = {token: FORCE - row[token] for token in (stop, other)}
    sampling: Sampling = {"temperature": 1, "ignore_eos": False, "stop_token_ids": [stop]}
    for sample in target.samples(Request(n=16, stream=True, bias=bias, sampling=sampling)):
        length = sample.ids.index(stop) + 1 if stop in sample.ids else 4
        equal(f"the length of {sample.ids}", len(sample.ids), length)
        # A stop on the last allowed token has a check of its own.
        if sample.ids[3:] != [stop]:
            equal(f"the end of {sample.ids}", sample.ending[0], "stop" if length < 4 else "length")


def check_samples_differ(target: Target) -> None:
    samples = target.samples(Request(n=4, tokens=16, sampling={"temperature": 2}))
    outputs = [sample.ids for sample in samples]
    expect(outputs.count(outputs[0]) < 4, "four samples at temperature 2", "not all alike", outputs)
