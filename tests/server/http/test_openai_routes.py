"""Completions, embeddings, scores, reranking and the parsers' own routes."""

import base64
import math
import shutil
import struct
from types import SimpleNamespace

import pytest

from sglang_ref_server.engine.events import Token
from sglang_ref_server.http.openai.shapes import text_logprobs
from sglang_scheduler import SchedulerClient
from sglang_scheduler.script import Rule
from tests.support.http import events, post
from tests.support.servers import serve

COMPLETIONS = "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("time", "weather")]


@pytest.fixture(scope="module")
def pooler():
    with serve("sim", http_port=0, is_embedding=True) as server:
        yield server


def ids_of(server, text):
    return server.deployment.tokenizer.encode(text)


def test_a_batch_of_completions_is_numbered_prompt_by_prompt(sim):
    with SchedulerClient(sim.address) as client:
        direct = [client.generate(p, n=2, seed=3, max_new_tokens=16) for p in ("one", "three")]
    samples = [sample for each in direct for sample in each.completions]
    body = {"prompt": ["one", "three"], "n": 2, "seed": 3, "return_token_ids": True}
    reply = post(sim, COMPLETIONS, body).ok()
    assert [(c["index"], c["token_ids"], c["text"]) for c in reply["choices"]] == [
        (index, each.token_ids, each.text) for index, each in enumerate(samples)
    ]
    prompts = [ids_of(sim, each) for each in body["prompt"]]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))
    assert post(sim, COMPLETIONS, body | {"prompt": prompts}).ok()["choices"] == reply["choices"]
    texts = dict.fromkeys(range(4), "")
    *chunks, last = events(
        sim, COMPLETIONS, body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    for (choice,) in (each["choices"] for each in chunks):
        texts[choice["index"]] += choice["text"]
    assert list(texts.values()) == [each.text for each in samples]
    assert last["usage"]["total_tokens"] == reply["usage"]["total_tokens"]
    assert [each.prompt for each in sim.admin.journal][-2:] == body["prompt"]


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_repeats_the_prompt_with_its_logprobs(sim, as_ids):
    ids, sampling = ids_of(sim, "Hé"), {"temperature": 0, "max_new_tokens": 2}
    native = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0}
    native = post(sim, "/generate", native | {"sampling_params": sampling}).ok()
    entries = [
        e for side in ("input", "output") for e in native["meta_info"][f"{side}_token_logprobs"]
    ]
    body = {"prompt": ids if as_ids else "Hé", "echo": True, "logprobs": 2}
    body |= {"temperature": 0, "max_tokens": 2}
    (choice,) = post(sim, COMPLETIONS, body).ok()["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "Hé" + native["text"]
    assert logprobs["token_logprobs"] == [each[0] for each in entries]
    assert logprobs["tokens"][:3] == ["H", "\xc3", "\xa9"]
    assert [each and len(each) for each in logprobs["top_logprobs"]] == [None, 2, 2, 2, 2]
    chunks = [each["choices"][0] for each in events(sim, COMPLETIONS, body | {"stream": True})]
    assert "".join(each["text"] for each in chunks) == choice["text"]
    assert [t for each in chunks for t in each["logprobs"]["tokens"]] == logprobs["tokens"]


def test_the_likelier_of_two_tokens_with_one_name_is_listed():
    spellings = ["é".encode(), "é".encode("latin-1")]  # The second begins a Chinese character.
    tokenizer = SimpleNamespace(token_bytes=spellings.__getitem__)
    token = Token(0, logprob=-0.5, top_ids=[0, 1], top_logprobs=[-0.5, -4.0])
    assert text_logprobs(tokenizer, [token], has_tops=True)["top_logprobs"] == [{"é": -0.5}]


def test_a_completion_names_its_stop_and_its_last_hidden_state(sim):
    body = {"prompt": "a", "max_tokens": 3, "temperature": 0, "return_hidden_states": True}
    native = {"text": "a", "sampling_params": {"max_new_tokens": 3, "temperature": 0}}
    states = post(sim, "/generate", native | {"return_hidden_states": True}).ok()["meta_info"]
    (choice,) = post(sim, COMPLETIONS, body).ok()["choices"]
    last = events(sim, COMPLETIONS, body | {"stream": True})[-1]["choices"][0]
    assert choice["hidden_states"] == last["hidden_states"] == states["hidden_states"][-1]
    sim.admin.script(Rule(text="one. two"))
    (choice,) = post(sim, COMPLETIONS, {"prompt": "a", "stop": ["."]}).ok()["choices"]
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == ("one", "stop", ".")


def test_scores_are_the_labels_probabilities_after_each_item(sim):
    body = {"query": "Is ", "items": ["a", "bc"], "label_token_ids": [70, 71]}
    native = {"text": ["Is a", "Is bc"], "return_logprob": True, "token_ids_logprob": [70, 71]}
    replies = post(sim, "/generate", native | {"sampling_params": {"max_new_tokens": 0}}).ok()
    expected = [[e[0] for e in r["meta_info"]["output_token_ids_logprobs"][0]] for r in replies]
    reply = post(sim, "/v1/score", body | {"return_token_logprobs": True}).ok()
    assert reply["token_logprobs"] == expected and reply["usage"]["prompt_tokens"] == 9
    assert reply["scores"] == [list(map(math.exp, row)) for row in expected]
    turned = {"query": ids_of(sim, "a"), "items": [ids_of(sim, "Is ")], "item_first": True}
    turned |= {"label_token_ids": [[70, 71]], "apply_softmax": True, "temperature": 2}
    ((first, second),) = post(sim, "/v1/score", turned).ok()["scores"]
    assert first + second == pytest.approx(1)
    assert 2 * math.log(first / second) == pytest.approx(expected[0][0] - expected[0][1])
    assert post(sim, "/v1/score", body | {"items": []}).ok()["scores"] == []


def test_embeddings_are_those_over_grpc_as_floats_or_in_base64(pooler):
    texts = ["one", "three"]
    with SchedulerClient(pooler.address) as client:
        expected = [client.embed(each) for each in texts]
    reply = post(pooler, "/v1/embeddings", {"input": texts}).ok()
    assert [(each["index"], each["embedding"]) for each in reply["data"]] == [*enumerate(expected)]
    assert reply["usage"]["total_tokens"] == 8
    body = {"input": ids_of(pooler, "one"), "encoding_format": "base64"}
    (only,) = post(pooler, "/v1/embeddings", body).ok()["data"]
    values = struct.iter_unpack("<f", base64.b64decode(only["embedding"]))
    assert [value for (value,) in values] == expected[0]
    body = {"query": "o", "items": ["ne"]}
    assert post(pooler, "/v1/score", body).ok()["scores"] == expected[:1]


def test_a_generating_reranker_is_asked_for_yes_or_no(sim, tmp_path):
    folder = shutil.copytree(sim.deployment.tokenizer_folder, tmp_path / "tokenizer")
    head = 'The answer can only be "yes" or "no".'
    template = head + "{{ instruct }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    added = '{"added_tokens_decoder": {"%d": {"content": "yes"}, "%d": {"content": "no"}}}'
    size = sim.deployment.tokenizer.vocab_size
    (folder / "tokenizer_config.json").write_text(added % (size, size + 1))
    with serve("sim", http_port=0, tokenizer_path=str(folder)) as server:
        body = {"query": "q", "documents": ["a", "b", "c"], "instruct": "i"}
        ranked = post(server, "/v1/rerank", body).ok()
        asked = {"query": f"{head}i|q|", "items": body["documents"], "apply_softmax": True}
        scores = post(server, "/v1/score", asked | {"label_token_ids": [size, size + 1]}).ok()
        expected = sorted(zip((row[0] for row in scores["scores"]), "abc", strict=True))[::-1]
        assert [(each["score"], each["document"]) for each in ranked] == expected
        (best,) = post(server, "/v1/rerank", body | {"top_n": 1, "return_documents": False}).ok()
        assert best == {key: ranked[0][key] for key in ("score", "index", "meta_info")}


def test_calls_are_parsed_from_any_text(sim):
    text = 'Hi <tool_call>{"name": "weather", "arguments": {"city": "é"}}</tool_call>'
    body = {"text": text, "tools": TOOLS, "tool_call_parser": "hermes"}
    call = {"tool_index": 1, "name": "weather", "parameters": '{"city": "é"}'}
    assert post(sim, "/parse_function_call", body).ok() == {"normal_text": "Hi", "calls": [call]}
    plain = post(sim, "/parse_function_call", body | {"tools": []}).ok()
    assert plain == {"normal_text": text, "calls": []}
    half = post(sim, "/parse_function_call", body | {"text": text.replace("é", r"\ud83d")}).ok()
    assert half["calls"][0]["parameters"] == r'{"city": "\ud83d"}'


@pytest.mark.parametrize(
    ("parser", "text", "thought", "rest"),
    [
        ("qwen3", "<think>\na\n</think>\n\nb", "\na\n", "\n\nb"),
        ("qwen3", "b", "", "b"),
        ("deepseek-r1", "a</think>b", "a", "b"),
        ("deepseek-r1", "a", "a", ""),
        ("qwen3", f"<think>{'a' * 65_525}</think>b", "a" * 65_525, "b"),
    ],
    ids=range(5),
)
def test_reasoning_is_separated_from_any_text(sim, parser, text, thought, rest):
    body = {"text": text, "reasoning_parser": parser}
    assert post(sim, "/separate_reasoning", body).ok() == {"reasoning_text": thought, "text": rest}
    blocks = post(sim, "/separate_reasoning", body | {"return_blocks": True}).ok()["blocks"]
    assert [each["text"] for each in blocks] == [thought] * bool(thought) + [rest]


def test_messages_are_tokenized_as_a_chats_prompt(sim):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
    chat = post(sim, "/v1/chat/completions", body | {"max_tokens": 1, "return_token_ids": True})
    ids = chat.ok()["choices"][0]["prompt_token_ids"]
    assert post(sim, "/tokenize", body).ok()["tokens"] == ids
    bare = post(sim, "/tokenize", body | {"add_generation_prompt": False}).ok()["tokens"]
    assert bare + ids_of(sim, "<|im_start|>assistant\n") == ids


SCORE = {"query": "a", "items": ["b"], "label_token_ids": [1]}


def test_each_route_warns_once_of_the_fields_that_it_does_not_use(caplog):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    bodies = {
        "/v1/chat/completions": chat,
        COMPLETIONS: {"prompt": "a", "max_tokens": 1},
        "/v1/embeddings": {"input": "a", "model": "m", "encoding_format": "float"},
        "/v1/score": SCORE,
        "/v1/rerank": {"query": "a", "documents": ["b"], "top_n": 1},
        "/parse_function_call": {"text": "a", "tools": TOOLS, "tool_call_parser": "hermes"},
        "/separate_reasoning": {"text": "a", "reasoning_parser": "qwen3"},
    }
    with serve("sim", http_port=0) as server:
        for extra, count in (({}, 0), ({"truncate": 3}, 1), ({"truncate": 3}, 1)):
            for path, body in bodies.items():
                post(server, path, body | extra)
                assert caplog.text.count(f"the body of {path},") == count, path
        post(server, "/v1/chat/completions", chat | {"top_logprobs": 2}).ok()
    assert "top_logprobs without logprobs" in caplog.text


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        *((COMPLETIONS, {"prompt": each}, "prompt") for each in ("", [], [[]], ["a", ""], [-1], 3)),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "prompt"),
        (COMPLETIONS, {"prompt": [10**6]}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "logprobs": -1}, "logprobs"),
        (COMPLETIONS, {"prompt": ["a"] * 1024, "regex": "a" * 20_000}, "regex"),
        ("/v1/score", SCORE | {"items": [[1]]}, "items[0]"),
        ("/v1/score", SCORE | {"query": "", "items": ""}, "query, items"),
        ("/v1/score", SCORE | {"label_token_ids": None}, "label_token_ids"),
        ("/v1/score", SCORE | {"label_token_ids": [[1], [2]]}, "label_token_ids"),
        ("/v1/score", SCORE | {"label_token_ids": [10**6]}, "label_token_ids"),
        ("/v1/score", SCORE | {"temperature": 0}, "temperature"),
        ("/v1/score", SCORE | {"score_extraction_token": "a"}, "score_extraction_token"),
        ("/v1/embeddings", {"input": " "}, "input"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "dimensions": 2}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "model": "base:mine"}, "model"),
        ("/v1/embeddings", {"input": "a"}, "Embed"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "query, documents"),
        ("/parse_function_call", {"text": "a"}, "tool_call_parser"),
        ("/separate_reasoning", {"text": "a", "reasoning_parser": "x"}, "reasoning_parser"),
        (
            "/separate_reasoning",
            {"text": "", "reasoning_parser": "response_template"},
            "reasoning_",
        ),
        ("/tokenize", {"messages": []}, "messages"),
    ],
)
def test_a_bad_request_is_refused_by_name(sim, path, body, named):
    reply = post(sim, path, body)
    assert (reply.status, reply.json()["object"]) == (400, "error")
    assert reply.message.startswith(named), reply.message
    assert len(sim.admin.journal) == path.startswith("/v1/")
