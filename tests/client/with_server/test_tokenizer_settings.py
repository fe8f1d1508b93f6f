"""The files beside tokenizer.json are read as transformers reads them."""

import json

import pytest
from transformers import AutoTokenizer, BertTokenizer, GPT2Tokenizer

from sglang_scheduler import SchedulerClient, TokenizerError
from sglang_scheduler.text import Tokenizer
from tests.support import tokenizer_folders as folders
from tests.support.checkpoints import edit_json
from tests.support.servers import serve


def observed(tokenizer):
    ids = tokenizer.encode(folders.TEXT)
    prompts = [tokenizer.render_chat(folders.MESSAGES, tools=t) for t in (None, folders.TOOLS)]
    return ids, tokenizer.decode(ids), prompts


@pytest.mark.parametrize("case", folders.CASES)
def test_ids_text_and_prompts_are_those_of_transformers(case, tmp_path):
    expected = folders.expected(case, tmp_path / "clean")
    for folder in (tmp_path / "clean", folders.write(case, tmp_path / "saved", as_windows=True)):
        assert observed(Tokenizer.load(folder)) == expected


@pytest.mark.parametrize("case", ["templates", "added-tokens"])
def test_the_servers_archive_carries_them(case, tmp_path):
    expected = folders.expected(case, tmp_path)
    with (
        serve("sim", tokenizer_path=str(tmp_path)) as server,
        SchedulerClient(server.address) as client,
    ):
        assert observed(client.tokenizer()) == expected


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        (BertTokenizer, {"do_lower_case": False}),
        (BertTokenizer, {"strip_accents": False}),
        (BertTokenizer, {"tokenize_chinese_chars": False}),
        (GPT2Tokenizer, {"add_prefix_space": True}),
    ],
)
def test_a_setting_that_outranks_tokenizer_json(kind, edit, tmp_path):
    words = ["[UNK]", "[CLS]", "[SEP]", "a", "A", "e", "é", "日", "本", "Ġ"]
    merges = {"merges": []} if kind is GPT2Tokenizer else {}
    before = kind(vocab={word: i for i, word in enumerate(words)}, **merges)
    before.save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", edit)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text := "A é 日本")
    assert Tokenizer.load(tmp_path).encode(text) == expected != before.encode(text)


@pytest.mark.parametrize(
    "edit",
    [
        {"added_tokens_decoder": []},
        {"added_tokens_decoder": {"x": {"content": "a"}}},
        {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]},
    ],
    ids=json.dumps,
)
def test_a_setting_that_cannot_be_followed_is_named(edit, tmp_path):
    edit_json(folders.write("split", tmp_path) / "tokenizer_config.json", edit)
    with pytest.raises(TokenizerError, match=next(iter(edit))):
        Tokenizer.load(tmp_path)
