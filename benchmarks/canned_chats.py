"""Tokenizers that make a chat's reply of the canned stream, whose ids count upwards."""

import json
import tempfile
from pathlib import Path

from benchmarks.canned_streams import VOCAB_SIZE
from sglang_scheduler.text import Tokenizer

MESSAGES = [{"role": "user", "content": "Go on."}]
TOOLS = [{"name": "note", "parameters": {"properties": {"body": {"type": "string"}}}}]
# Each reply has a parser, a first token and a last one.
REPLIES = {
    "prose, with tools offered": ("hermes", "So", "."),
    "thinking": ("hermes", "<think>", "</think>"),
    "a long call in JSON": (
        "hermes",
        '<tool_call>{"name": "note", "arguments": {"body": "',
        '"}}</tool_call>',
    ),
    "a long call in tags": (
        "qwen3_coder",
        "<tool_call>\n<function=note>\n<parameter=body>\n",
        "\n</parameter>\n</function>\n</tool_call>",
    ),
}
# One token in ten has a sign that could belong to a marker, as in source code.
_SIGNS = ("<", ">", "[", "]", "{", "}", "(", ")")


def reply_tokenizer(first: str, last: str) -> Tokenizer:
    words = [f" w{i}" + _SIGNS[i // 10 % len(_SIGNS)] * (i % 10 == 0) for i in range(VOCAB_SIZE)]
    words[0], words[-1] = first, last
    vocab = {word.replace(" ", "Ġ").replace("\n", "Ċ"): i for i, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "Ġw1"}
    with tempfile.TemporaryDirectory() as folder:
        decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        Path(folder, "tokenizer.json").write_text(json.dumps({"model": model, "decoder": decoder}))
        Path(folder, "chat_template.jinja").write_text("{{ tools }}{{ messages[0].content }}")
        return Tokenizer.load(folder)
