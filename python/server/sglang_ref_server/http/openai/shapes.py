"""The parts that the replies of several routes have."""

import json
from collections.abc import Sequence
from typing import Any

from sglang_scheduler.text import Tokenizer

from ...engine.events import Token
from ..errors import flat

_LEAST_LOGPROB = -9999.0  # OpenAI writes this for an impossible token, since JSON has no -inf.


def stream_error(status: int, message: str) -> Any:
    return {"error": flat(status, message)}


def parser_error(status: int, message: str) -> Any:
    return flat(status, message) | {"type": str(status)}


def usage(
    prompt: int, completion: int = 0, reasoning: int | None = None, cached: int | None = None
) -> dict[str, Any]:
    """`reasoning` is None on the routes that generate nothing."""
    return {
        "prompt_tokens": prompt,
        "total_tokens": prompt + completion,
        "completion_tokens": completion,
        "prompt_tokens_details": None if cached is None else {"cached_tokens": cached},
        "reasoning_tokens": reasoning or 0,
        "completion_tokens_details": None if reasoning is None else {"reasoning_tokens": reasoning},
    }


def escaped(text: str) -> str:
    """A model's JSON may spell half of a surrogate pair. UTF-8 has none, so it stays an escape."""
    return text.encode(errors="backslashreplace").decode()


def arguments_text(arguments: object) -> str:
    return escaped(json.dumps(arguments, ensure_ascii=False))


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[Token]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        data = tokenizer.token_bytes(token_id)
        text = data.decode(errors="replace")
        return {"token": text, "bytes": list(data), "logprob": _finite(logprob)}

    content = [
        entry(each.token_id, each.logprob)
        | {"top_logprobs": list(map(entry, each.top_ids, each.top_logprobs))}
        for each in tokens
    ]
    return {"content": content}


def text_logprobs(tokenizer: Tokenizer, tokens: Sequence[Token], *, has_tops: bool) -> Any:
    def name(token_id: int) -> str:
        """Part of a character is spelled in Latin-1, so that its bytes are not lost."""
        data = tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data.decode("latin-1")

    def tops(token: Token) -> dict[str, float | None] | None:
        """Of two tokens with one name, the likelier counts. Evaluators look for the best."""
        found: dict[str, float | None] = {}
        for token_id, logprob in zip(token.top_ids, token.top_logprobs, strict=True):
            found.setdefault(name(token_id), _finite(logprob))
        return found or None

    return {
        "text_offset": [-1] * len(tokens),
        "token_logprobs": [_finite(each.logprob) for each in tokens],
        "tokens": [name(each.token_id) for each in tokens],
        "top_logprobs": list(map(tops, tokens)) if has_tops else [],
    }


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)
