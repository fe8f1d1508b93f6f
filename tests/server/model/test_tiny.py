"""The built-in model: an ordinary checkpoint, the same everywhere, and sensitive to its prompt."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from sglang_ref_server.checkpoint import tiny
from sglang_ref_server.config import StartupError
from sglang_ref_server.model.tiny_weights import write_weights
from sglang_scheduler.text import Tokenizer
from tests.support.answers import ask
from tests.support.oracle import TOLERANCE, largest_error

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
PROSE = list(b"The quick brown fox jumps over the lazy dog. " * 50)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def folder():
    return tiny.ensure_folder(write_weights)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(tiny.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_transformers_gives_the_same_answer(server, oracle):
    answer = ask(server, PROSE[:600], 64, logprob_start_len=0, top_logprobs_num=2)
    assert oracle.check(answer) < TOLERANCE


def test_a_token_is_a_byte_in_both_tokenizers(folder):
    plain = "".join(map(chr, range(256))) + " Δ 日本語 🙂 . , n't"
    text, ids = f"<|im_start|>{plain}<|im_end|>", [257, *plain.encode(), 258]
    for tokenizer in (AutoTokenizer.from_pretrained(folder), Tokenizer.load(folder)):
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids, skip_special_tokens=False) == text
        assert tokenizer.decode(ids, skip_special_tokens=True) == plain
        assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (257, 258)


@pytest.mark.parametrize("arguments", [{"city": "Zürich"}, '{"city": "Zürich"}'])
def test_the_chat_template_renders_tools_calls_and_results(folder, arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "No."},
    ]
    text = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools=[TOOL], add_generation_prompt=True, tokenize=False
    )
    assert text == (
        f"<|im_start|>system\nYou may call these tools:\n{json.dumps(TOOL)}\n"
        'Write each call as <tool_call>{"name": ..., "arguments": {...}}</tool_call><|im_end|>\n'
        "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\nNo.<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("length", [10, 500, 2000])
def test_greedy_output_varies_and_depends_on_the_first_token(server, length):
    answers = [ask(server, [first, *PROSE[:length]], 32) for first in b"ABCD"]
    assert all(len(set(answer.ids)) >= 16 for answer in answers)
    assert len({tuple(answer.ids) for answer in answers}) >= 3
    for other in answers[1:]:
        assert largest_error(other.logprobs, answers[0].logprobs) > 10 * TOLERANCE


def test_the_content_is_pinned_to_the_version(folder):
    """Users keep the folder, so any change to it needs a new `tiny.VERSION`."""
    weights, texts = hashlib.sha256(), hashlib.sha256()
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        weights.update(name.encode() + tensor.numpy().astype("<f4").tobytes())
    for path in sorted(folder.glob("*.json")):
        texts.update(path.read_bytes())
    found = (folder.name, weights.hexdigest()[:16], texts.hexdigest()[:16])
    assert found == ("tiny-v1", "f4cdc0ffa124ea59", "342521dc16bcdded")


def test_servers_that_start_together_all_get_a_whole_folder(folder, empty_cache):
    racers = 4
    all_writing = threading.Barrier(racers, timeout=60)

    def write(config, path):
        write_weights(config, path)
        assert not (empty_cache / folder.name).exists()
        all_writing.wait()

    with ThreadPoolExecutor(racers) as pool:
        seen = list(pool.map(lambda _: contents(tiny.ensure_folder(write)), range(racers)))
    assert seen == [contents(folder)] * racers
    assert [path.name for path in empty_cache.iterdir()] == [folder.name]


def test_a_whole_folder_is_not_written_again(folder):
    assert sorted(contents(folder)) == FILES
    assert tiny.ensure_folder(lambda *_: pytest.fail("the weights were written again")) == folder


@pytest.mark.parametrize("name", FILES)
def test_a_lost_file_is_restored(folder, empty_cache, name):
    (tiny.ensure_folder(write_weights) / name).unlink()
    assert contents(tiny.ensure_folder(write_weights)) == contents(folder)


def test_a_failed_write_leaves_nothing_and_says_what_to_set(empty_cache):
    def write_nowhere(config, path):
        write_weights(config, path / "absent" / path.name)

    with pytest.raises(StartupError, match=f"cannot write the tiny model.*{tiny.CACHE_VARIABLE}"):
        tiny.ensure_folder(write_nowhere)
    assert list(empty_cache.iterdir()) == []


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_written_again(folder, empty_cache, name):
    path = tiny.ensure_folder(write_weights) / name
    good = path.read_bytes()
    for damaged in (b"", good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]):
        path.write_bytes(damaged)
        assert contents(tiny.ensure_folder(write_weights)) == contents(folder)


def test_sims_folder_is_written_again_whatever_took_its_place(empty_cache):
    good = contents(folder := tiny.ensure_folder(None))
    (folder / "tokenizer.json").write_text("{")
    (folder / "config.json").unlink()
    (folder / "config.json").mkdir()
    assert contents(tiny.ensure_folder(None)) == good
    folder.rename(empty_cache / "moved")
    folder.write_text("")
    assert contents(tiny.ensure_folder(None)) == good
