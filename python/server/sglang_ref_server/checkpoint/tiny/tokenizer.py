"""tiny's tokenizer: token i is byte i, and three special tokens follow."""

import json
from importlib import resources

PAD, BOS, EOS = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
SPECIAL_IDS = {PAD: 256, BOS: 257, EOS: 258}
VOCAB_SIZE = 256 + len(SPECIAL_IDS)


def files() -> dict[str, str]:
    """Return the tokenizer's files in Hugging Face's formats, by name."""
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": token_id, "content": content, **plain, "special": True}
            for content, token_id in SPECIAL_IDS.items()
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": _byte_vocabulary() | SPECIAL_IDS, "merges": []},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": PAD,
        "clean_up_tokenization_spaces": False,
        "chat_template": (resources.files(__package__) / "chat_template.jinja").read_text("utf-8"),
    }
    return {
        "tokenizer.json": json.dumps(tokenizer, indent=2),
        "tokenizer_config.json": json.dumps(settings, indent=2),
    }


def _byte_vocabulary() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
