"""Go's WordPiece and Unigram give the ids, segments and text that the `tokenizers` library does."""

import functools
import itertools
import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from sglang_scheduler import text as client_text
from tests.go.tokenizing import assert_same, strings
from tests.support.hub import MINILM, RERANKER

XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
# Special tokens, what a decoder treats apart, clusters of every kind, and words at BERT's limit.
AWKWARD = [
    *["[CLS]", "[SEP]", "[MASK]", "[UNK]", "[mask]", "<mask>", "<pad>", "##", "##ing", "do not"],
    *["İ", "ΟΔΟΣ", "ẞ", "ǅ", "\uff21\u0301", "\uff76\uff9e", "\u1100\u1161\u11a8", "क्षि", "\xad"],
    *["\u0600\xaa", "\xaa\u0301\u0301", "\xb2\u200d", "™\ufe0f", "\ufdfa", "㍿", "\u32ff", "\r\n"],
    *["\ue000", "\U000e0041", "\U0010ffff", "\U0001fae9", "\u2e43", "\u1ac1", "a" + "\u0301" * 40],
    *["a" * 100, "a" * 101, "é" * 100, "\x7f", "\x01", " ' ", "$5+^`|~"],
]


@functools.cache
def awkward_strings(count):
    rng = random.Random(5)

    def insert():
        # In a run, several orders of the same pieces have nearly the same score.
        run = rng.choice("0123456789.!-=aowxz哈ㅋ") * rng.randint(2, 30)
        anything = chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
        return rng.choice([*rng.choices(AWKWARD, k=3), run, anything])

    def mixed(text):
        for _ in range(rng.randint(0, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + insert() + text[at:]
        return text

    return [mixed(text) for text in strings(0, count)]


def save(tokenizer, folder):
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.save(path := str(folder / "tokenizer.json"))
    return path


def assert_same_pairs(drive, path, texts):
    theirs, rng = Tokenizer.from_file(path), random.Random(6)
    theirs.no_padding()
    cases = [
        {"text": first, "second": second, "maxTokens": rng.choice([0, rng.randint(6, 60)])}
        for first, second in itertools.pairwise([*texts, ""])
    ]
    for case, ours in zip(cases, drive(path, cases), strict=True):
        theirs.enable_truncation(case["maxTokens"] or 1_000_000)
        pair = theirs.encode(case["text"], case["second"])
        assert (ours["ids"] or [], ours.get("segments", [])) == (pair.ids, pair.type_ids), ascii(
            case
        )


def assert_same_bytes(drive, path, count):
    """After another token, each one decodes as it does in the Python client."""
    python, cases = client_text.Tokenizer.load(path), [[9, i] for i in range(count)]
    ours = drive(path, [{"ids": ids, "special": True} for ids in cases])
    expected = [python.decode(ids, skip_special_tokens=False) for ids in cases]
    assert [answer["text"] for answer in ours] == expected


@pytest.mark.interop
@pytest.mark.parametrize(
    ("name", "count"),
    [
        *[(name, 10_000) for name in (MINILM, RERANKER, XLM_ROBERTA)],
        ("google-bert/bert-base-cased", 1000),
        ("sentence-transformers/all-mpnet-base-v2", 1000),
        ("FacebookAI/roberta-base", 1000),
        ("google-t5/t5-small", 1000),
    ],
)
def test_published_tokenizers_are_the_librarys(drive, name, count, tmp_path):
    # The file is copied as it is, since the library would add the model's type in saving it.
    path = tmp_path / "tokenizer.json"
    path.write_bytes(Path(hf_hub_download(name, path.name)).read_bytes())
    texts = awkward_strings(count)
    assert_same(drive, str(path), [*texts, "ab" * 50_000, "a " * 50_000, "e" + "\u0301" * 50_000])
    assert_same_pairs(drive, str(path), texts)
    assert_same_bytes(drive, str(path), 30_000)


def pieces():
    """Some common characters and pairs of them, so that much of a text is unknown."""
    text = " ".join(awkward_strings(300)[:40]).lower()
    return sorted({text[at : at + n] for at in range(len(text)) for n in (1, 2)})


def word_piece():
    tokens = ["[UNK]", "[CLS]", "[SEP]", *(p + each for each in pieces() for p in ("", "##"))]
    vocab = {token: i for i, token in enumerate(dict.fromkeys(t for t in tokens if " " not in t))}
    tokenizer = Tokenizer(models.WordPiece(vocab, max_input_chars_per_word=12))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram(*, fallback=False):
    rng = random.Random(7)
    tokens = ["<unk>", "<s>", "</s>", *(p.replace(" ", "▁") for p in pieces() if "  " not in p)]
    tokens += [f"<0x{byte:02X}>" for byte in range(0xF0)]  # Emoji stay unknown.
    vocab = [(token, -10 * rng.random()) for token in dict.fromkeys(tokens) if token[1:] != "▁"]
    tokenizer = Tokenizer(models.Unigram(vocab, 0, fallback))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), " ")]
    )
    tokenizer.pre_tokenizer = pre.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def unigram_with_bytes():
    tokenizer = unigram(fallback=True)
    first = pre.Metaspace(prepend_scheme="first")
    tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), first])
    tokenizer.post_processor = tokenizer.decoder = None
    return tokenizer


@pytest.mark.parametrize("build", [word_piece, unigram, unigram_with_bytes])
def test_small_tokenizers_are_the_librarys(drive, build, tmp_path):
    path = save(build(), tmp_path)
    assert_same(drive, path, awkward_strings(300))
    assert_same_pairs(drive, path, awkward_strings(300))
    assert_same_bytes(drive, path, 500)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": False, "strip_accents": None},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"},
    ],
)
def test_berts_settings_beside_the_file_count_as_in_python(drive, settings, tmp_path):
    path, texts = save(word_piece(), tmp_path), awkward_strings(300)
    config = {"tokenizer_class": "BertTokenizer", **settings}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = drive(path, [{"text": text, "special": True} for text in texts])
    python = client_text.Tokenizer.load(tmp_path)
    assert [answer["ids"] for answer in ours] == [python.encode(text) for text in texts]


def precompiled():
    return Tokenizer.from_file(hf_hub_download(XLM_ROBERTA, "tokenizer.json")).normalizer


@pytest.mark.interop
@pytest.mark.parametrize(
    "build", [normalizers.BertNormalizer, precompiled, normalizers.NFKC, pre.BertPreTokenizer]
)
def test_every_code_point(drive, build, tmp_path):
    # This tokenizer decodes to the words that the step made, with "|" before each.
    step, tokenizer = build(), Tokenizer(models.BPE(byte_fallback=True))
    is_normalizer = isinstance(step, normalizers.Normalizer)
    if is_normalizer:
        tokenizer.normalizer = step
    else:
        tokenizer.pre_tokenizer = pre.Sequence([step, pre.Metaspace("|", split=False)])
    tokenizer.decoder = decoders.ByteFallback()
    spec = json.loads(tokenizer.to_str())
    spec["model"]["vocab"] = {f"<0x{byte:02X}>": byte for byte in range(256)}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(spec))

    # The ª before each shows whether the two are one cluster, which Precompiled replaces whole.
    points = [f"ª{chr(point)}" for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    texts = [" ".join(points[at : at + 64]) for at in range(0, len(points), 64)]
    for text, ours in zip(texts, drive(path, [{"text": text} for text in texts]), strict=True):
        if is_normalizer:
            expected = step.normalize_str(text)
        else:
            expected = "".join(f"|{w}".replace("||", "|") for w, _ in step.pre_tokenize_str(text))
        assert ascii(ours["text"]) == ascii(expected)
