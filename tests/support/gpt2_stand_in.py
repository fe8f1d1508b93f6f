"""A tokenizer that needs no download, and has GPT-2's ids for what the tests say.

Those are every byte, a few whole words and the end token. client/text/test_text.py compares it
with the real one.
"""

from tests.support.vocabularies import as_json

VOCAB_SIZE = 50257
# As tokenizer.json spells them: "Ġ" is a space, and the last is the start of an emoji.
WORDS = {
    "Hi": 17250,
    "Hello": 15496,
    "Ġworld": 995,
    "red": 445,
    "Ġgreen": 4077,
    "Ġblue": 4171,
    "Ġgray": 12768,
    "ðŁĺ": 47249,
}
_END = "<|endoftext|>"


def write(folder):
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    # The other bytes come after the printable ones, and are spelt from U+0100 up.
    spellings = [*printable, *range(0x100, 0x200 - len(printable))]
    vocab = {chr(code): i for i, code in enumerate(spellings)} | WORDS | {_END: VOCAB_SIZE - 1}
    vocab |= {f"<{i}>": i for i in sorted(set(range(VOCAB_SIZE)) - set(vocab.values()))}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[_END], "content": _END, "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": True},
    }
    (folder / "tokenizer.json").write_text(as_json(spec), "utf-8")
    return folder
