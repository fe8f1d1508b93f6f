"""Several samples of one prompt."""

from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import equal, expect
from sglang_scheduler._conformance.wires import PROMPT, Ask


def check_streamed_samples_each_complete(target: Target) -> None:
    completes = target.finish(Ask(n=3, stream=True)).bodies("complete")
    equal("the completes' indexes", sorted(each.index for each in completes), [0, 1, 2])


def check_unstreamed_samples_are_indexed(target: Target) -> None:
    completes = target.finish(Ask(n=3)).bodies("complete")
    equal("the completes' indexes", [each.index for each in completes], [0, 1, 2])


def check_chunks_belong_to_open_samples(target: Target) -> None:
    unfinished = {0, 1, 2}
    for reply in target.finish(Ask(n=3, stream=True)).succeeded():
        if reply.HasField("complete"):
            unfinished.discard(reply.complete.index)
        else:
            index = reply.chunk.index
            expect(index in unfinished, "a chunk's index", f"one of {sorted(unfinished)}", index)


def check_samples_end_independently(target: Target) -> None:
    # Each step is a toss between the stop token and another, so the lengths differ.
    stop, other = PROMPT[:2]
    sampling = {"temperature": 2, "ignore_eos": False, "stop_token_ids": [stop]}
    ask = Ask(n=8, tokens=6, stream=True, bias={stop: FORCE, other: FORCE}, sampling=sampling)
    for sample in target.samples(ask):
        stopped = stop in sample.ids
        equal(
            f"the length of {sample.ids}",
            len(sample.ids),
            sample.ids.index(stop) + 1 if stopped else 6,
        )
        if len(sample.ids) < 6 or not stopped:
            equal(f"the end of {sample.ids}", sample.ending[0], "stop" if stopped else "length")


def check_samples_differ(target: Target) -> None:
    samples = target.samples(Ask(n=4, tokens=16, sampling={"temperature": 2}))
    outputs = [sample.ids for sample in samples]
    expect(outputs.count(outputs[0]) < 4, "four samples at temperature 2", "not all alike", outputs)
