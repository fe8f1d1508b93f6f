"""The text package, with the `tokenizers` library as the oracle."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download

from sglang_scheduler import TokenizerError
from sglang_scheduler.text import StopMatcher, Tokenizer
from tests.support import gpt2_stand_in
from tests.support.fake_scheduler import HELLO_WORLD, zipped
from tests.support.hub import GPT2, RERANKER
from tests.support.vocabularies import BYTE_FALLBACK, UNIGRAM, WORDPIECE, as_json

SPECS = {"byte-fallback": BYTE_FALLBACK, "unigram": UNIGRAM, "wordpiece": WORDPIECE}
PIECES = ["a", " a", "Hello", " ", "  ", "\n", "\t", ".", ",", "é", "Δ", "日本", "🙂", "\ufffd"]
PIECES += ["<s>", "</s>", "<|endoftext|>"]


def library_tokenizer(path):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def save(folder, spec, encoding="utf-8", **other_files):
    for name, content in {"tokenizer": spec, **other_files}.items():
        (folder / f"{name}.json").write_text(as_json(content), encoding)
    return folder


def real_gpt2():
    names = ["tokenizer.json", "tokenizer_config.json"]
    return Path(snapshot_download(GPT2, allow_patterns=names))


@pytest.mark.interop
def test_the_stand_in_has_gpt2s_ids(gpt2_folder):
    ours, theirs = (
        json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        for folder in (gpt2_folder, real_gpt2())
    )
    assert sorted(ours.values()) == sorted(theirs.values())
    shared = {token for token, i in ours.items() if token != f"<{i}>"}
    assert len(shared) == 256 + len(gpt2_stand_in.WORDS) + 1
    assert [token for token in shared if ours[token] != theirs[token]] == []


@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.interop), *SPECS])
def test_encoding_and_decoding_match_the_library(family, tmp_path):
    folder = real_gpt2() if family == "gpt2" else save(tmp_path, SPECS[family])
    ours, theirs = Tokenizer.load(folder), library_tokenizer(folder / "tokenizer.json")
    rng = random.Random(0)
    for _ in range(300):
        text, flag = "".join(rng.choices(PIECES, k=rng.randint(1, 8))), rng.random() < 0.5
        ids = ours.encode(text, add_special_tokens=flag)
        assert ids == list(theirs.encode(text, add_special_tokens=flag).ids), text
        for skip in (True, False):
            expected = theirs.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip_special_tokens=skip) == expected, text


@pytest.mark.interop
def test_incremental_decoding_matches_the_library_on_broken_bytes():
    folder, rng = real_gpt2(), random.Random(0)
    gpt2, theirs = Tokenizer.load(folder), library_tokenizer(folder / "tokenizer.json")
    decoder = gpt2.decoder()
    for _ in range(300):
        ids = [rng.randrange(rng.choice([256, gpt2.vocab_size])) for _ in range(10)]
        text = "".join(map(decoder.push, ids)) + decoder.flush()
        assert text == theirs.decode(ids, skip_special_tokens=True), ids


def test_an_id_beyond_the_vocabulary_has_no_text(gpt2):
    assert gpt2.decode([HELLO_WORLD[0], gpt2.vocab_size, HELLO_WORLD[1]]) == "Hello world"


@pytest.mark.interop
def test_a_hub_name_loads():
    assert Tokenizer.load(GPT2).encode("Hello world") == HELLO_WORLD


def test_saved_truncation_does_not_cut_a_prompt(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    tokenizer = Tokenizer.load(save(tmp_path, BYTE_FALLBACK | {"truncation": truncation}))
    assert tokenizer.encode("a a a") == [1, 5, 5, 5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_load_as_editors_save_them(tmp_path, encoding):
    config, special = {"eos_token": "</s>", "pad_token": None}, {"bos_token": {"content": "<s>"}}
    save(tmp_path, BYTE_FALLBACK, encoding, tokenizer_config=config, special_tokens_map=special)
    tokenizer = Tokenizer.load(tmp_path / "tokenizer.json")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (1, 2, None)
    assert tokenizer.encode("a") == [1, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no tokenizer.json"),
        ("{", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"model": {}}', "no valid vocabulary"),
        ('{"model": {"vocab": {"a": 0.0}}}', "must be integers, got 0.0"),
        ('{"model": {"vocab": {"a": "0"}}}', "must be integers, got '0'"),
    ],
)
def test_a_bad_folder_is_named_with_its_fault(tmp_path, content, message):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(TokenizerError, match=f"{tmp_path.name}.*{message}"):
        Tokenizer.load(tmp_path)


def test_a_file_that_the_library_rejects_is_named(tmp_path):
    folder = save(tmp_path, WORDPIECE | {"normalizer": {"type": "Unheard"}})
    with pytest.raises(TokenizerError, match=r"cannot encode: tokenizer\.json is invalid"):
        Tokenizer.load(folder).encode("a")


def test_an_unknown_decoder_is_refused(tmp_path):
    tokenizer = Tokenizer.load(save(tmp_path, WORDPIECE | {"decoder": {"type": "CTC"}}))
    with pytest.raises(TokenizerError, match="CTC"):
        tokenizer.decoder()


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (b"not a zip", "not a readable ZIP"),
        (zipped({f"{i}.txt": "" for i in range(51)}), "51 entries"),
        (zipped({"inner/tokenizer.json": json.dumps(UNIGRAM)}), "no tokenizer.json"),
    ],
    ids=["garbage", "crowded", "nested"],
)
def test_a_bad_archive_is_refused(archive, message):
    with pytest.raises(TokenizerError, match=message):
        Tokenizer.from_archive(archive)


def test_the_stop_matcher_agrees_with_a_search_of_the_whole_text():
    rng = random.Random(0)

    def word(low, high):
        return "".join(rng.choices("abΔ", k=rng.randint(low, high)))

    for _ in range(1000):
        stops = [word(2, 5), word(2, 5)]
        matcher, text, shown, found = StopMatcher(stops), "", "", []
        while len(text) < 15 and not found:
            text += (piece := word(0, 3))
            shown += matcher.feed(piece)
            found = [stop for stop in stops if stop in text]
            partial = (i for i in range(len(text)) for s in stops if s.startswith(text[i:]))
            assert shown == text[: min(map(text.index, found) if found else partial, default=None)]
        assert matcher.matched == (found[0] if found else None)
        assert shown + matcher.flush() == (shown if found else text)


@pytest.mark.interop
def test_a_pair_is_one_sequence_with_segments():
    tokenizer = Tokenizer.load(RERANKER)
    assert tokenizer.encode_pair("a", "b") == ([101, 1037, 102, 1038, 102], [0, 0, 0, 1, 1])
