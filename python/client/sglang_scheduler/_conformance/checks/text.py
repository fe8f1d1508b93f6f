"""Checks of servers that read and write text themselves. The tokenizer is the judge."""

from sglang_scheduler._conformance.samples import Sample, same_greedy
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import equal

_WORDS = "Grüße Δ from 東京"  # Most tokenizers split some of these characters.


def _need_text(target: Target) -> None:
    if not target.dialect.carries_text:
        raise target.dialect.lacking("text in its replies")


def _text_of(sample: Sample) -> str:
    return "".join(chunk.text for chunk in sample.chunks or [sample.complete])


def check_agrees_with_the_ids(target: Target) -> None:
    _need_text(target)
    tokenizer = target.tokenizer
    for stream in (False, True):
        sampling = {"regex": "aΔ b𓀀c", "ignore_eos": False}
        sample = target.sample(tokens=16, stream=stream, sampling=sampling)
        equal(f"the text, stream={stream}", _text_of(sample), tokenizer.decode(sample.ids))


def check_leaves_out_the_stop_string(target: Target) -> None:
    _need_text(target)
    for stream in (False, True):
        sampling = {"regex": "q7q8q9(ab){20}", "stop": ["q7x", "q8q"], "ignore_eos": False}
        sample = target.sample(tokens=16, stream=stream, sampling=sampling)
        equal(f"the text, stream={stream}", _text_of(sample).lstrip(" "), "q7")


def check_held_back_is_released(target: Target) -> None:
    _need_text(target)
    token, text = target.letter()
    sample = target.sample(stream=True, bias={token: FORCE}, sampling={"stop": [text * 5]})
    equal("the text", _text_of(sample), text * 4)


def check_prompt_reads_as_its_ids(target: Target) -> None:
    _need_text(target)
    ids = target.tokenizer.encode(_WORDS)
    expected, actual = target.sample(prompt=ids, top=5), target.sample(text=_WORDS, top=0)
    equal("prompt_tokens", actual.complete.prompt_tokens, len(ids))
    same_greedy("the prompt as text", actual, expected, target.tolerance)


def check_detokenize(target: Target) -> None:
    ids = target.tokenizer.encode(_WORDS, add_special_tokens=False)
    equal("the text", target.adapter.detokenize(ids), target.tokenizer.decode(ids))
