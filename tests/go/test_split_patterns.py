"""A pre-tokenizer's pattern cuts text in Go where Oniguruma does, or is refused."""

import itertools
import json
import random
import subprocess

import pytest
from tokenizers import Regex, Tokenizer, models
from tokenizers import pre_tokenizers as pre

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
READ = [
    KIMI,
    r"[^a-z&&[^b]]+|[a-z&&[^ab]&&\w]",
    r" ?[^(\s|[.,!?…。])]+",
    r"[a[^\p{L}]]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[一-龥぀-ゟ]+|[a-]|[--/]""",
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,2}+|\s++$|\s",
    r"\d{1,3}(?=(?:\d{3})*\b)|\Ba",
    r"\w+|[^\w\s]+",
    r"[\w]+|\W\W|[\Wa]",
    r"\h+|\H\H",
    r"1{,2}a|a1{2}?|b{1,2}?|\{1|1{x",
    r"^.|.$|\n^|\Aa|b\z|\R",
    r"\p{^L}\P{^N}|\p{Greek}|\p{Uppercase_Letter}|\x21|\u4f60|\x{1F600}",
    r"(?i)k|i|s(?-i:a)",
    r"(?<=a)b|(?<!1)2|(?>a|ab)1|(a|b)+?",
]
REFUSED = [
    *(
        r"[[:alpha:]]",
        r"\p{Punct}",
        r"\pL",
        r"(?m:.)",
        r"(?x) a",
        r"a(?i)b|c",
        r"(?i:ss)",
        r"(?i:ß)",
    ),
    *(
        r"(?i:\p{Lu})",
        r"(?i:[^a])",
        r"(a)\1",
        r"(?<n>a)\g<n>",
        r"a\Kb",
        r"\Qa\E",
        r"(?~a)",
        r"[]a]",
    ),
    *(r"\X", r"\xC3\xA9", r"[a&&]", r"[a-[b]]"),
]
CHARACTERS = [
    *"aabbkKsSiIAB112 \n\r\t'-./_!{&[…。éßſİıKǅαΩ²½٣Ⅷⓐ你好々あ😀\u0301\u093e\u200d\x85",
    "'LL",
]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
rng = random.Random(0)
TEXTS = ["".join(rng.choices(CHARACTERS, k=rng.randint(1, 12))) for _ in range(300)]


def save(pattern, folder):
    """Each word of TEXTS is one token, so the ids show every cut."""
    cutter = pre.Sequence([pre.Split(Regex(pattern), "isolated"), BYTES])
    words = (word for text in TEXTS for word, _ in cutter.pre_tokenize_str(text))
    vocabulary = dict.fromkeys(itertools.chain(pre.ByteLevel.alphabet(), words))
    ids = {word: at for at, word in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = cutter
    spec = json.loads(tokenizer.to_str()) | {"decoder": {"type": "ByteLevel"}}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return tokenizer


@pytest.mark.parametrize("pattern", READ, ids=range(len(READ)))
def test_the_ids_are_the_librarys(drive, pattern, tmp_path):
    theirs = save(pattern, tmp_path)
    answers = drive(tmp_path, [{"text": text} for text in TEXTS])
    for text, ours in zip(TEXTS, answers, strict=True):
        assert ours["ids"] == theirs.encode(text).ids, ascii(text)


def test_syntax_that_go_would_misread_is_refused(go_program, tmp_path):
    for pattern in REFUSED:
        save(pattern, tmp_path)
        command = [go_program("chat/internal/driver"), tmp_path]
        done = subprocess.run(command, input="[]", capture_output=True, text=True)
        assert "Split pattern is not supported" in done.stderr, pattern
