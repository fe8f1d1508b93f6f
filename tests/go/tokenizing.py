"""Seeded texts, and the comparison of Go's tokenizer with the `tokenizers` library on them."""

import functools
import random

from tokenizers import Tokenizer

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "</s>", "<unk>"]
SAMPLE = (
    "the quick brown fox isn't we'll I'M they'Re he'd x'\u017f 2026 3.14159 1234567 "
    "f(x)={a:[1]}; --> ... naïve e\u0301 \u212b \ufb01 ½ Ⅷ ٣٤ привет 你好世界 한국어 "
    "👩\u200d👩\u200d👧 🇯🇵 👍🏽 ❤\ufe0f ▁ ▁▁ Ġ <0x41> <|im_ <think> [L] [R] [W] \ufffd "
)
WORDS = SAMPLE.split() + SPECIALS
SPACES = [*"    \n\n\t\r\v\f\0\x1c\x85\xa0\u2003\u2028\u3000\u200b\ufeff", "", "", "\r\n", "    "]
# Latin to Arabic, Indic, Thai, Jamo, punctuation, kana, Han, Hangul, emoji and Han's extension B.
BLOCKS = [
    *[(0, 0x7F), (0x80, 0x24F), (0x300, 0x34E), (0x370, 0x52F), (0x5D0, 0x6FF), (0x900, 0x97F)],
    *[(0xE01, 0xE5B), (0x1100, 0x11FF), (0x2000, 0x218B), (0x3041, 0x30FF), (0x4E00, 0x9FA5)],
    *[(0xAC00, 0xD7A3), (0x1F300, 0x1F64F), (0x20000, 0x200FF)],
]


@functools.cache
def strings(seed, count):
    rng = random.Random(seed)

    def word():
        if rng.random() < 0.6:
            return rng.choice(WORDS)
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(*block)) for _ in range(rng.randint(0, 4)))

    return [
        "".join(word() + rng.choice(SPACES) for _ in range(rng.randint(0, 6))) for _ in range(count)
    ]


def assert_same(drive, path, texts):
    theirs = Tokenizer.from_file(path)
    theirs.no_padding()
    theirs.no_truncation()
    cases = [{"text": text, "special": i % 2 == 0} for i, text in enumerate(texts)]
    for case, ours in zip(cases, drive(path, cases), strict=True):
        ids = theirs.encode(case["text"], add_special_tokens=case["special"]).ids
        text = theirs.decode(ids, skip_special_tokens=not case["special"])
        assert ours == {"ids": ids, "text": text}, ascii(case)
