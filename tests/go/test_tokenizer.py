"""The Go tokenizer gives the ids and the text that the `tokenizers` library does."""

import json
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer

from tests.go.tokenizing import SPECIALS, assert_same, strings
from tests.support import tokenizer_folders as folders
from tests.support.hub import GPT2, SMOLLM

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def train(tokenizer, **options):
    trainer = BpeTrainer(vocab_size=1500, special_tokens=SPECIALS, show_progress=False, **options)
    tokenizer.train_from_iterator(strings(1, 1500), trainer)
    tokenizer.add_tokens(
        [
            AddedToken("<think>"),
            AddedToken("[L]", lstrip=True, normalized=False),
            AddedToken("[R]", rstrip=True, normalized=False),
            AddedToken("[W]", single_word=True, normalized=False),
        ]
    )
    return tokenizer


def with_bos(tokenizer):
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def byte_level(split, normalizer=None, **model):
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer = normalizer
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return train(tokenizer, initial_alphabet=pre.ByteLevel.alphabet())


def byte_fallback(normalizer=None, pre_tokenizer=None):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spec = json.loads(train(tokenizer, limit_alphabet=200).to_str())
    vocab = spec["model"]["vocab"]
    for byte in range(256):
        vocab.setdefault(f"<0x{byte:02X}>", len(vocab))
    return with_bos(Tokenizer.from_str(json.dumps(spec)))


def qwen():
    return byte_level(pre.Split(Regex(QWEN_PATTERN), "isolated"), normalizers.NFC())


def llama3():
    pattern = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    return with_bos(byte_level(pre.Split(Regex(pattern), "isolated"), ignore_merges=True))


def llama2():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return byte_fallback(normalizers.Sequence(steps))


def llama2_metaspace():
    return byte_fallback(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False))


def from_hub(name):
    return pytest.param(name, marks=pytest.mark.interop)


def saved(source, folder):
    if isinstance(source, str):
        return hf_hub_download(source, "tokenizer.json")
    source().save(path := str(folder / "tokenizer.json"))
    return path


@pytest.mark.parametrize(
    "source", [*map(from_hub, [SMOLLM, GPT2]), qwen, llama3, llama2, llama2_metaspace]
)
def test_ids_and_text_are_the_librarys(drive, source, tmp_path):
    long_runs = [" " * 20_000 + "a", "ab" * 10_000]
    assert_same(drive, saved(source, tmp_path), strings(0, 10_000) + long_runs)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "contiguous", "merged_with_previous", "merged_with_next"]
)
def test_every_split_behaviour(drive, behavior, invert, tmp_path):
    tokenizer = byte_level(pre.Digits())
    tokenizer.pre_tokenizer = pre.Sequence(
        [pre.Split(Regex(r"[ e]"), behavior, invert), pre.Digits(), pre.ByteLevel(use_regex=False)]
    )
    assert_same(drive, saved(lambda: tokenizer, tmp_path), strings(2, 300))


@pytest.mark.interop
def test_broken_characters_decode_alike(drive):
    path, rng = saved(GPT2, None), random.Random(3)
    cases = [{"ids": rng.choices(range(90, 256), k=8)} for _ in range(2000)]
    expected = Tokenizer.from_file(path).decode_batch([case["ids"] for case in cases])
    assert [answer["text"] for answer in drive(path, cases)] == expected


@pytest.mark.parametrize("source", [from_hub(GPT2), qwen, llama2])
def test_escaped_special_tokens_are_ordinary_text(drive, source, tmp_path):
    path, texts = saved(source, tmp_path), strings(4, 500)
    theirs = Tokenizer.from_file(path)
    theirs.encode_special_tokens = True
    ours = drive(path, [{"text": text, "escape": True} for text in texts])
    for text, answer in zip(texts, ours, strict=True):
        assert answer["ids"] == theirs.encode(text, add_special_tokens=False).ids, ascii(text)


@pytest.mark.parametrize("case", folders.CASES)
def test_the_files_beside_it_are_read_as_transformers_does(drive, case, tmp_path):
    ids, text, prompts = folders.expected(case, tmp_path / "clean")
    chats = [{"chat": {"messages": folders.MESSAGES, "tools": t}} for t in (None, folders.TOOLS)]
    folder = folders.write(case, tmp_path / "saved", as_windows=True)
    encoded, *rendered = drive(folder, [{"text": folders.TEXT}, *chats])
    assert encoded == {"ids": ids, "text": text}
    assert [answer["text"] for answer in rendered] == prompts


def test_lower_casing_and_a_prefix_space_from_the_files_beside_it(drive, tmp_path):
    text = "İSTANBUL ΟΔΟΣ Ab"
    folder = folders.write("unnamed", tmp_path)
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = " " + normalizers.Lowercase().normalize_str(text)
    assert drive(folder, [{"text": text}])[0]["ids"] == list(expected.encode())
