"""A result's logprobs in the shapes that other programs expect."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sglang_scheduler._json import plain
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.types import Completion, GenerateResult

__all__ = ["Padded", "to_meta_info", "to_openai", "to_padded"]

_OPENAI_LEAST = -9999.0


def to_openai(completion: Completion, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the `logprobs` of an OpenAI chat choice. As there, -inf becomes -9999."""

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token_id)
        token = data.decode(errors="replace")
        return {"token": token, "logprob": max(logprob, _OPENAI_LEAST), "bytes": list(data)}

    _check(completion)
    content = [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*t) for t in each.top.items()]}
        for each in completion.logprobs
    ]
    return {"content": content}


def to_meta_info(
    result: GenerateResult, index: int = 0, tokenizer: Tokenizer | None = None
) -> dict[str, Any]:
    """Return the logprob keys of SGLang's `meta_info`: `[logprob, token id, text]` triples.

    The text is None without a tokenizer.
    """

    def triple(token_id: int, logprob: float | None) -> list[Any]:
        return [plain(logprob), token_id, tokenizer.token_text(token_id) if tokenizer else None]

    def row(entries: Mapping[int, float]) -> list[list[Any]] | None:
        return [triple(*entry) for entry in entries.items()] or None

    inputs, outputs = result.prompt_logprobs, _check(result.completions[index]).logprobs
    info: dict[str, Any] = {
        "input_token_logprobs": [triple(each.token_id, each.logprob) for each in inputs],
        "output_token_logprobs": [triple(each.token_id, each.logprob) for each in outputs],
    }
    if any(each.top for each in inputs) or any(each.top for each in outputs):
        info["input_top_logprobs"] = [row(each.top) for each in inputs]
        info["output_top_logprobs"] = [row(each.top) for each in outputs]
    if any(each.requested for each in outputs):
        info["output_token_ids_logprobs"] = [row(each.requested) for each in outputs]
    return info


class Padded(NamedTuple):
    """Each field is [samples, longest], padded on the right, as nested lists or a numpy array."""

    token_ids: Any
    logprobs: Any
    mask: Any


def to_padded(
    completions: Iterable[Completion], *, pad_token_id: int = 0, numpy: bool = False
) -> Padded:
    """Pad samples into rectangles for a trainer. Padding has logprob 0 and mask False."""
    samples = [_check(each) for each in completions]
    width = max((len(each.token_ids) for each in samples), default=0)

    def padded(rows: Iterable[list[Any]], fill: Any, dtype: str) -> Any:
        full = [row + [fill] * (width - len(row)) for row in rows]
        if not numpy:
            return full
        import numpy as np

        return np.array(full, dtype).reshape(len(full), width)

    return Padded(
        padded((each.token_ids for each in samples), pad_token_id, "int64"),
        padded(([t.logprob for t in each.logprobs] for each in samples), 0.0, "float32"),
        padded(([True] * len(each.token_ids) for each in samples), False, "bool"),
    )


def _check(completion: Completion) -> Completion:
    if len(completion.logprobs) != len(completion.token_ids):
        raise ValueError("the completion has no logprobs; ask for them with logprobs=True")
    return completion
