"""The prompts that `diff` sends."""

import io
from dataclasses import dataclass
from typing import IO

from sglang_scheduler.cli._input import numbered_lines, parse_object

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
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
    prompt: str | list[int]


def gather(texts: tuple[str, ...], file: IO[bytes] | None) -> list[GivenPrompt]:
    if not texts and file is None:
        texts = BUILT_IN
    prompts = [GivenPrompt(f"prompt {number}", text) for number, text in enumerate(texts, start=1)]
    return prompts + (_read(file) if file else [])


def _read(file: IO[bytes]) -> list[GivenPrompt]:
    # The file's name decides, since a plain prompt may itself be JSON.
    is_json = str(getattr(file, "name", "")).lower().endswith(_JSON_SUFFIXES)
    prompts = []
    for number, line in list(numbered_lines(io.BytesIO(file.read()))):
        try:
            prompts.append(
                GivenPrompt(f"line {number}", _from_json(line) if is_json else _plain(line))
            )
        except ValueError as error:
            raise ValueError(f"line {number} of the prompts file: {error}") from error
    if not prompts:
        raise ValueError("the prompts file has no lines")
    return prompts


def _plain(line: str) -> str:
    if "\0" in line:  # The file is binary, or is UTF-16 that went unrecognised.
        raise ValueError("it holds a NUL byte; save the file as UTF-8 text")
    if any("\udc80" <= each <= "\udcff" for each in line):
        raise ValueError("it is not UTF-8; save the file as UTF-8")
    return line


def _from_json(line: str) -> str | list[int]:
    item = parse_object(line)
    if extra := sorted(item.keys() - {"prompt", "id"}):
        raise ValueError(f'it may have only "prompt" and "id", but has {extra[0]!r:.80}')
    match item.get("prompt"):
        case str(text):
            return text
        case list(ids) if all(type(each) is int and 0 <= each < 2**31 for each in ids):
            return ids
    raise ValueError('"prompt" must be text or a list of token ids')
