"""Checks of several prompts in one request."""

from sglang_scheduler._conformance.requests import PROMPT, Request
from sglang_scheduler._conformance.samples import same_greedy
from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import equal


def _need_batches(target: Target) -> None:
    if not target.dialect.takes_batches:
        raise target.dialect.lacking("request of several prompts")


def check_items_answer_as_they_do_alone(target: Target) -> None:
    _need_batches(target)
    prompts = [PROMPT[:length] for length in (8, 3, 5)]
    alone = [target.sample(prompt=prompt, top=5) for prompt in prompts]
    for stream in (False, True):
        samples = target.samples(Request(batch=prompts, top=0, stream=stream))
        samples.sort(key=lambda sample: sample.complete.index)
        counts = [(each.complete.index, each.complete.prompt_tokens) for each in samples]
        equal("each index and its prompt_tokens", counts, list(enumerate(map(len, prompts))))
        for index, sample in enumerate(samples):
            same_greedy(f"item {index}, stream={stream}", sample, alone[index], target.tolerance)


def check_bad_item_harms_no_other(target: Target) -> None:
    _need_batches(target)
    target.need_field("item_refusals")
    request = Request(batch=[PROMPT, target.overlong_prompt(), PROMPT], stream=True)
    endings = sorted(
        (reply.index, reply.finish_reason or reply.kind or "", len(reply.ids))
        for reply in target.finish(request).result()
        if reply.kind != "chunk"
    )
    expected = [(0, "length", 4), (1, "refusal", 0), (2, "length", 4)]
    equal("each item's index, ending and count of tokens", endings, expected)
