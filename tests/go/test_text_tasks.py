"""Go's Embed, Classify, Rerank, Score and OpenAI logprobs, beside Python's on the same server."""

import json
import shutil
import subprocess

import pytest

from sglang_scheduler import SchedulerClient
from sglang_scheduler.logprobs import to_openai
from sglang_scheduler.text import Tokenizer
from tests.support.checkpoints import edit_json, hub_folder
from tests.support.hub import MINILM, RERANKER, SENTIMENT, SMOLLM, TEXTS
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.servers import serve

QUERY = "Where is the cat?"
# The server cuts the first to max_seq_length, and has no positions for the second.
LONG, TOO_LONG = "cat " * 300, "cat " * 700


@pytest.fixture(scope="module")
def in_go(go_program):
    program = go_program("internal/tasks")
    return lambda server, *cases: json.loads(
        subprocess.check_output([program, server.address], input=json.dumps(cases).encode())
    )


def check_scores(in_go, server):
    pairs = [("red", " green"), ("", "ab"), ("The capi", "tal is é"), ("a ", "cat")]
    cases = [{"call": "score", "prompt": prompt, "texts": [rest]} for prompt, rest in pairs]
    with SchedulerClient(server.address) as client:
        for pair, go in zip(pairs, in_go(server, *cases), strict=True):
            python = client.score(*pair)
            assert [t["TokenID"] for t in go["Tokens"]] == [t.token_id for t in python.tokens]
            assert go["Logprob"] == pytest.approx(python.logprob, abs=TOLERANCE)
            assert go["IsGreedy"] == python.is_greedy


def test_scores_agree(in_go, tiny):
    check_scores(in_go, tiny)
    assert (
        "continuation is empty" in in_go(tiny, {"call": "score", "prompt": "a", "texts": [""]})[0]
    )


@pytest.mark.interop
def test_scores_agree_where_a_token_spans_both_texts(in_go):
    with serve(SMOLLM) as server:
        check_scores(in_go, server)


def test_openai_logprobs_agree(in_go, tiny):
    # The constraint makes all other tokens impossible.
    request = {"Regex": "é", "TopLogprobs": 3, "Temperature": 0}
    (go,) = in_go(tiny, {"call": "logprobs", "prompt": "Hello", "request": request})
    with SchedulerClient(tiny.address) as client:
        result = client.generate("Hello", regex="é", top_logprobs=3, temperature=0)
    python = to_openai(result.completions[0], Tokenizer.load(tiny.deployment.tokenizer_folder))
    assert [each["bytes"] for each in go["content"][:2]] == [[0xC3], [0xA9]]

    def near(value):
        return pytest.approx(float(value), abs=TOLERANCE)

    assert go == json.loads(json.dumps(python), parse_float=near)


@pytest.mark.interop
def test_embeddings_agree(in_go, tmp_path):
    folder = shutil.copytree(hub_folder(MINILM), tmp_path / "model")
    prompt = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    edit_json(folder / "config_sentence_transformers.json", prompt)
    with serve(str(folder)) as server, SchedulerClient(server.address) as client:
        whole, cut, long, too_long, refusal = in_go(
            server,
            {"call": "embed", "texts": TEXTS},
            {"call": "embed", "texts": TEXTS, "dimensions": 64},
            {"call": "embed", "texts": [LONG]},
            {"call": "embed", "texts": ["a", TOO_LONG]},
            {"call": "classify", "texts": TEXTS},
        )
        assert largest_error(whole["Vectors"], client.embed(TEXTS)) < TOLERANCE
        assert largest_error(cut["Vectors"], client.embed(TEXTS, dimensions=64)) < TOLERANCE
        assert whole["PromptTokens"] == sum(len(client.tokenize("Q: " + text)) for text in TEXTS)
        assert largest_error(long["Vectors"], client.embed([LONG])) < TOLERANCE
        assert "input 1" in too_long and "the limit is 512" in too_long
        assert "needs a classifier" in refusal


@pytest.mark.interop
def test_rankings_agree(in_go):
    with serve(RERANKER) as server, SchedulerClient(server.address) as client:
        (go,) = in_go(server, {"call": "rerank", "prompt": QUERY, "texts": TEXTS})
        for found, python in zip(go, client.rerank(QUERY, TEXTS), strict=True):
            score = pytest.approx(python.score, abs=TOLERANCE)
            assert found == {"Index": python.index, "Document": python.document, "Score": score}


@pytest.mark.interop
def test_classifications_agree(in_go):
    with serve(SENTIMENT) as server, SchedulerClient(server.address) as client:
        (go,) = in_go(server, {"call": "classify", "texts": TEXTS})
        for found, python in zip(go, client.classify(TEXTS), strict=True):
            assert found["Label"] == python.label
            assert found["Probabilities"] == pytest.approx(python.probabilities, abs=TOLERANCE)
            assert found["Scores"] == pytest.approx(python.scores, abs=TOLERANCE)
