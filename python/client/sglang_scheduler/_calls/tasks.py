"""The calls that take several steps."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from grpc import StatusCode

from sglang_scheduler import _checks
from sglang_scheduler._calls import served_model
from sglang_scheduler._calls.server_profile import ServerProfile
from sglang_scheduler._calls.steps import Gather, Once, Routine, Sleep
from sglang_scheduler._input.request import CHAT_ONLY, parse_chat, parse_request
from sglang_scheduler.errors import ProtocolError, ServerError, UnsupportedError
from sglang_scheduler.info import ModelInfo
from sglang_scheduler.types import Classification, GenerateResult, Prompt, Ranked, Score

_T = TypeVar("_T")
Progress = bool | Callable[[int, int], object]

_EMBED_CONCURRENCY = 32
_EMPTY_INPUT = "an input must have at least one token"
_READY_POLL_S = 0.1
_PROGRESS_INTERVAL_S = 0.1


def tokenize(profile: ServerProfile, text: str, *, add_special_tokens: bool) -> Routine[list[int]]:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, got {type(text).__name__}")
    _checks.unicode("text", text)
    tokenizer = yield Once(profile.encoder())
    ids: list[int] = yield partial(tokenizer.encode, text, add_special_tokens=add_special_tokens)
    return ids


def detokenize(
    profile: ServerProfile, ids: Sequence[int], *, skip_special_tokens: bool
) -> Routine[str]:
    tokenizer = yield Once(profile.tokenizer())
    ids = _checks.token_ids("token_ids", ids)
    text: str = yield partial(tokenizer.decode, ids, skip_special_tokens=skip_special_tokens)
    return text


def score(
    profile: ServerProfile, context: Prompt, continuation: Prompt, options: Mapping[str, object]
) -> Routine[Score]:
    before = yield from _ids(profile, "context", context)
    if isinstance(context, str) and isinstance(continuation, str):
        # If one token covers the context's end and the continuation's start, it is scored.
        ids = yield from _ids(profile, "continuation", context + continuation)
        pairs = enumerate(zip(before, ids, strict=False))
        start = next((at for at, (old, new) in pairs if old != new), len(before))
    else:
        after = yield from _ids(profile, "continuation", continuation, is_prompt=False)
        ids, start = [*before, *after], len(before)
    if start >= len(ids):
        raise ValueError("continuation must have at least one token")
    if start == 0:  # Nothing would predict the first token.
        tokenizer = yield Once(profile.tokenizer())
        opening = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None]
        if not opening:
            raise ValueError("context must have a token, since the tokenizer has no BOS or EOS")
        ids, start = [opening[0], *ids], 1
    scoring = {"max_new_tokens": 0, "prompt_logprobs_from": start, "top_logprobs": 1}
    scoring |= {"decode": isinstance(continuation, str)}
    result: GenerateResult = yield parse_request(ids, {**options, **scoring}, stream=False)
    values = [each.logprob for each in result.prompt_logprobs if each.logprob is not None]
    if len(values) != len(ids) - start:
        raise ServerError(StatusCode.ABORTED, "the server ended the request without scoring it")
    if not all(each.top for each in result.prompt_logprobs):
        raise ProtocolError("the server left out the likeliest token at a scored position")
    best = [max(each.top.values()) for each in result.prompt_logprobs]
    is_greedy = all(own >= top for own, top in zip(values, best, strict=True))
    return Score(logprob=sum(values), tokens=result.prompt_logprobs, is_greedy=is_greedy)


def generate_many(
    prompts: Iterable[Prompt | Mapping[str, Any]],
    shared: Mapping[str, object],
    concurrency: int,
    progress: Progress,
) -> Routine[list[GenerateResult | Exception]]:
    def one(item: Prompt | Mapping[str, Any]) -> Routine[GenerateResult]:
        options = {**shared, **(item if isinstance(item, Mapping) else {"prompt": item})}
        if ("prompt" in options) == ("messages" in options):
            raise ValueError('an item must have either "prompt" or "messages"')
        parse = parse_request if "prompt" in options else parse_chat
        given = options.pop("prompt" if "prompt" in options else "messages")
        result: GenerateResult = yield parse(given, options, stream=False)
        return result

    prompts = _checks.listed("prompts", prompts)
    # A bad shared option is the caller's error, not each item's.
    parse_request([0], {k: v for k, v in shared.items() if k not in CHAT_ONLY}, stream=False)
    if shared.get("request_id"):
        raise ValueError("request_id cannot be shared; give each item its own")
    routines = [one(item) for item in prompts]
    concurrency = _checks.integer(1)("concurrency", concurrency)
    step = Gather(routines, concurrency, _counter(progress, len(routines)))
    results: list[GenerateResult | Exception] = yield step
    return results


def _counter(progress: Progress, total: int) -> Callable[[], None]:
    done, shown_at = 0, 0.0

    def count() -> None:
        nonlocal done, shown_at
        done += 1
        if callable(progress):
            progress(done, total)
        elif progress and (done == total or time.monotonic() > shown_at + _PROGRESS_INTERVAL_S):
            shown_at, bar = time.monotonic(), "#" * (30 * done // total)
            end = "\n" * (done == total)
            print(f"\r[{bar:30}] {done}/{total}", end=end, file=sys.stderr, flush=True)

    return count


def embed(profile: ServerProfile, inputs: Any, dimensions: int | None) -> Routine[Any]:
    if dimensions is not None:
        dimensions = _checks.integer(1)("dimensions", dimensions)

    def one(item: Prompt) -> Routine[list[float]]:
        vector = yield from _pool(profile, item)
        if dimensions is None:
            return vector
        if dimensions > len(vector):
            raise ValueError(f"dimensions is {dimensions}, but the model has {len(vector)}")
        kept = vector[:dimensions]
        scale = math.hypot(*vector) / (math.hypot(*kept) or 1)  # A unit vector stays one.
        return [value * scale for value in kept]

    return (yield from _one_or_many(inputs, one))


def classify(profile: ServerProfile, inputs: Any) -> Routine[Any]:
    info = yield from _classifier(profile, "classify")

    def one(item: Prompt) -> Routine[Classification]:
        scores = yield from _pool(profile, item)
        labels = [info.labels.get(index, f"LABEL_{index}") for index in range(len(scores))]
        logits = scores if len(scores) > 1 else [scores[0], 0.0]  # One score means a sigmoid.
        weights = [math.exp(each - max(logits)) for each in logits]
        shares = {name: each / sum(weights) for name, each in zip(labels, weights, strict=False)}
        label = max(shares, key=shares.__getitem__)
        return Classification(label=label, probabilities=shares, scores=scores)

    return (yield from _one_or_many(inputs, one))


def rerank(
    profile: ServerProfile, query: str, documents: Sequence[str], top_n: int | None
) -> Routine[list[Ranked]]:
    documents = _checks.listed("documents", documents)
    if not all(isinstance(t, str) for t in (query, *documents)):
        raise TypeError("query must be a string, and documents a list of them")
    top_n = None if top_n is None else _checks.integer(1)("top_n", top_n)
    info = yield from _classifier(profile, "rerank", needs_labels=False)
    _check_one_score(info.num_labels or 1)
    codec = yield from profile.codec()
    tokenizer = None if codec.dialect.takes_text else (yield Once(profile.encoder()))

    def one(index: int) -> Routine[Ranked]:
        if tokenizer is None:
            scores = yield codec.score_pair(query, documents[index])
            _check_one_score(len(scores))
        else:
            ids, segments = yield partial(tokenizer._encode_input_pair, query, documents[index])
            has_segments = info.model_type != "distilbert"  # It has BERT's tokenizer all the same.
            scores = yield from _pool(profile, ids, segments if has_segments else ())
        return Ranked(index=index, document=documents[index], score=scores[0])

    ranked = yield from _all([one(index) for index in range(len(documents))])
    return sorted(ranked, key=lambda each: -each.score)[:top_n]


def abort(profile: ServerProfile, request_id: str, other_ids: Sequence[str]) -> Routine[bool]:
    """`other_ids` name the request's calls that do not have its own id."""
    codec = yield from profile.codec()
    known: bool = yield codec.abort(request_id)
    for other_id in other_ids:
        yield codec.abort(other_id)
    return known


def wait_until_ready(profile: ServerProfile, timeout_s: float | None) -> Routine[None]:
    end = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    problem = "it did not answer"
    while time.monotonic() < end:
        try:
            codec = yield from profile.codec()
            if health := (yield dataclasses.replace(codec.health(), retries=False)):
                return
            problem = health.message or "it is unhealthy"
        except ServerError as error:
            if error.code is StatusCode.DEADLINE_EXCEEDED:
                break
            if error.code is not StatusCode.UNAVAILABLE:
                raise
            problem = error.message
        yield Sleep(_READY_POLL_S)
    raise ServerError(StatusCode.DEADLINE_EXCEEDED, f"the server is not ready: {problem}")


def _check_one_score(count: int) -> None:
    if count != 1:
        raise UnsupportedError(f"rerank needs one score, but the model gives {count}")


def _classifier(
    profile: ServerProfile, method: str, *, needs_labels: bool = True
) -> Routine[ModelInfo]:
    codec = yield from profile.codec()
    info: ModelInfo = yield codec.model_info()
    classifies = any("Classification" in name for name in info.architectures)
    if codec.dialect.may_hide_labels and classifies and not info.num_labels:
        labels = yield partial(served_model.labels_on_this_machine, info)
        info = dataclasses.replace(info, labels=labels, num_labels=len(labels))
        if not needs_labels:
            return info
    if info.is_generation or not info.num_labels:
        raise UnsupportedError(
            f"{method} needs a classifier, and this server (protocol {codec.dialect.name}) "
            f"reports no labels for {info.model_path}"
        )
    return info


def _pool(
    profile: ServerProfile, given: Prompt, segments: Sequence[int] = ()
) -> Routine[list[float]]:
    """Return the model's pooled output for one input: a vector, or a classifier's scores."""
    if not isinstance(given, str) and not (given := _checks.token_ids("inputs", given)):
        raise ValueError(_EMPTY_INPUT)
    codec = yield from profile.codec()
    if not (prompt := (yield from profile.encode(codec, given, to_pool=True))):
        raise ValueError(_EMPTY_INPUT)
    yield from profile.check_model(
        codec, lambda model: model.check_embedding(codec.dialect, prompt)
    )
    output: list[float] = yield codec.embed(prompt, segments)
    return output


def _ids(
    profile: ServerProfile, name: str, given: Prompt, *, is_prompt: bool = True
) -> Routine[Sequence[int]]:
    if isinstance(given, str):
        if not is_prompt:
            return (yield from tokenize(profile, given, add_special_tokens=False))
        _checks.unicode("text", given)
        ids: list[int] = yield partial((yield Once(profile.encoder()))._encode_prompt, given)
        return ids
    return _checks.token_ids(name, given)


def _one_or_many(inputs: Any, one: Callable[[Prompt], Routine[_T]]) -> Routine[_T | list[_T]]:
    items = inputs if isinstance(inputs, str) else _checks.listed("inputs", inputs)
    if isinstance(items, str) or (items and not isinstance(items[0], Iterable)):
        return (yield from one(items))
    return (yield from _all([one(item) for item in items]))


def _all(routines: Sequence[Routine[_T]]) -> Routine[list[_T]]:
    results: list[Any] = yield Gather(routines, _EMBED_CONCURRENCY)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
