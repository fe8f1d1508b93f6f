"""The prompts that `diff` sends."""

from dataclasses import dataclass
from typing import IO, Any

from sglang_scheduler._checks import integer
from sglang_scheduler._input.request import CHAT_ONLY, parse_chat
from sglang_scheduler.cli._prompts.file import FileOptions, open_prompts
from sglang_scheduler.cli._prompts.rows import Row
from sglang_scheduler.cli._terminal import note
from sglang_scheduler.text._chat import Chat

# None of these can change which token is the likeliest.
_WITHOUT_EFFECT = ("top_p", "top_k", "min_p", "seed", "logprobs", "top_logprobs")
# These values ask for what diff does anyway. Files for OpenAI often spell them out.
_PLAIN = {
    **dict.fromkeys(("temperature", "frequency_penalty", "presence_penalty", "min_new_tokens"), 0),
    **dict.fromkeys(("n", "repetition_penalty"), 1),
    "ignore_eos": False,
    "logit_bias": {},
    "stop": [],
}
_LEDGER = "".join(f"Box {n} holds {n * 37 % 101} keys.\n" for n in range(1, 19))
BUILT_IN = (
    "The",
    "The capital of France is",
    "Once upon a time, in a village by the sea, there lived",
    "def fibonacci(n):\n    ",
    "Q: What is 17 * 23?\nA: Let us work it out step by step.",
    '{"name": "Ada Lovelace", "born": 1815, "known_for": [',
    "Übersetze ins Englische: Der Frühling kommt früh. →",
    "日本の首都は東京です。中国的首都是 🌏",
    "one two three one two three one two",
    f"{_LEDGER}Box 3 holds",  # This spans several KV pages, and its answer lies far back.
)


@dataclass(frozen=True, slots=True)
class GivenPrompt:
    """A prompt as the user gave it, before it is tokenized."""

    name: str
    """Messages refer to the prompt by this name."""
    prompt: str | list[int] | Chat
    max_new_tokens: int | None = None


def gather(
    texts: tuple[str, ...], file: IO[bytes] | None, reading: FileOptions
) -> list[GivenPrompt]:
    if not texts and file is None:
        texts = BUILT_IN
    prompts = [GivenPrompt(f"prompt {number}", text) for number, text in enumerate(texts, start=1)]
    return prompts + (_read(file, reading) if file else [])


def _read(file: IO[bytes], reading: FileOptions) -> list[GivenPrompt]:
    given, idle = [], set[str]()
    with open_prompts(file, reading, prefers_text=True) as prompts:
        for row in prompts.sound_rows():
            try:
                given.append(_given(row))
            except (TypeError, ValueError) as error:
                raise row.blamed(error) from error
            idle |= row.stated().keys() & _WITHOUT_EFFECT
        prompts.note_unsent("Not sent")
    if idle:
        note(f"Without effect, since diff is greedy: {', '.join(sorted(idle))}")
    return given


def _given(row: Row) -> GivenPrompt:
    fields = row.stated()
    limit = fields.pop("max_new_tokens", None)
    limit = None if limit is None else integer(1)("max_new_tokens", limit)
    prompt = _chat(fields) if "messages" in fields else _text_or_ids(fields.pop("prompt"))
    for name, value in fields.items():
        if name not in _WITHOUT_EFFECT and value != _PLAIN.get(name):
            raise ValueError(
                f"it must be a plain greedy request, but has {name!r}. "
                f"To go on without it, use --ignore-column {name}"
            )
    return GivenPrompt(row.name, prompt, limit)


def _chat(fields: dict[str, Any]) -> Chat:
    """Remove from the fields whatever the chat template reads."""
    options = {name: fields.pop(name) for name in CHAT_ONLY if name in fields}
    request = parse_chat(fields.pop("messages"), options, stream=False)
    if request.images:
        raise ValueError("diff sends no images")
    if request.is_constrained:
        raise ValueError("diff cannot force a call, as this tool_choice does")
    assert isinstance(request.prompt, Chat)
    return request.prompt


def _text_or_ids(prompt: object) -> str | list[int]:
    match prompt:
        case str(text):
            return text
        case list(ids) if all(type(each) is int and 0 <= each < 2**31 for each in ids):
            return ids
    raise ValueError('"prompt" must be text or a list of token ids')
