"""Small tokenizer.json files, one for each family of decoder that GPT-2 does not cover."""

import json
import string


def as_json(spec):
    return json.dumps(spec, indent=2, ensure_ascii=False)


def _spec(special, model, **parts):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [{"id": i, "content": text, "special": True, **flags} for i, text in enumerate(special)]
    unset = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": added, **unset, **parts, "model": model}


def _numbered(tokens):
    return {token: i for i, token in enumerate(tokens)}


_SPECIAL = ["<unk>", "<s>", "</s>"]
_BOS, _TEXT = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}

# Llama 2's layout.
BYTE_FALLBACK = _spec(
    _SPECIAL,
    {
        "type": "BPE",
        "unk_token": "<unk>",
        "byte_fallback": True,
        "vocab": _numbered([*_SPECIAL, "▁", "a", "▁a", *(f"<0x{b:02X}>" for b in range(256))]),
        "merges": [["▁", "a"]],
    },
    normalizer={
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    post_processor={
        "type": "TemplateProcessing",
        "single": [_BOS, _TEXT],
        "pair": [_BOS, _TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    },
    decoder={
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ],
    },
)

_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
UNIGRAM = _spec(
    _SPECIAL,
    {
        "type": "Unigram",
        "unk_id": 0,
        "byte_fallback": False,
        "vocab": [[token, -1.0] for token in [*_SPECIAL, "▁", "▁a", *string.ascii_letters, *".,é"]],
    },
    pre_tokenizer=_METASPACE,
    decoder=_METASPACE,
)

_LETTERS = string.ascii_letters
WORDPIECE = _spec(
    ["[UNK]"],
    {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": _numbered(["[UNK]", *".,", *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]),
    },
    pre_tokenizer={"type": "BertPreTokenizer"},
    decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
)
