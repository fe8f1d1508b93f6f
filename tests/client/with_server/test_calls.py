"""The client's other calls, against real servers and outside oracles."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
import trustme
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from sglang_scheduler import SchedulerClient, ServerError, Tls, UnsupportedError
from sglang_scheduler.info import BlockStored, CacheCleared
from tests.support.fake_scheduler import FakeScheduler, sample
from tests.support.foreign import write_adapter
from tests.support.hub import MINILM, RERANKER, SENTIMENT, TEXTS
from tests.support.oracle import TOLERANCE, Oracle, largest_error
from tests.support.servers import serve


@contextlib.contextmanager
def client_of(*model, **flags):
    with serve(*model, **flags) as server, SchedulerClient(server.address) as client:
        yield client


def test_a_score_is_that_of_a_forward_pass(tiny, client):
    expected = Oracle(tiny.deployment.tokenizer_folder).scores(list(b"red green"))[2:]
    for score in (client.score("red", " green"), client.score([*b"red"], [*b" green"])):
        assert largest_error([token.logprob for token in score.tokens], expected) < TOLERANCE
        assert abs(score.logprob - expected.sum()) < TOLERANCE and not score.is_greedy
    greedy = client.generate("red", temperature=0, max_new_tokens=4).completions[0].token_ids
    assert client.score("red", greedy).is_greedy
    assert [token.text for token in client.score("", "ab").tokens] == ["a", "b"]


def test_every_request_field_is_reachable(tiny, client):
    greedy = {"temperature": 0, "max_new_tokens": 2, "hidden_states": True}
    table = Oracle(tiny.deployment.tokenizer_folder).model.get_input_embeddings().weight
    extras = {"priority": 3, "cache_salt": "s", "request_fields": {"data_parallel_rank": 0}}
    plain = client.generate([1, 2], **greedy, **extras).completions
    assert client.generate([0, 0], input_embeds=table[[1, 2]], **greedy).completions == plain
    assert torch.tensor(plain[0].hidden_states).shape == (3, 64)
    for field, value in {
        "regex": "ab",
        "ebnf": 'root ::= "ab"',
        "structural_tag": {"format": {"type": "const_string", "value": "ab"}},
    }.items():
        assert client.generate("x", **{field: value}).completions[0].text == "ab"
    (thinker,) = client.generate(
        "x", require_reasoning=True, max_new_tokens=9, ignore_eos=True
    ).completions
    assert (thinker.text, thinker.reasoning_tokens) == ("", 9) and thinker.reasoning
    with pytest.raises(ServerError, match="data_parallel_rank"):
        client.generate([1], request_fields={"data_parallel_rank": 1})
    with pytest.raises(ServerError, match="custom_logit_processor"):
        client.generate([1], logit_processor="none")


def test_stops_are_the_same_without_a_tokenizer_on_the_server(client):
    options = {"n": 3, "seed": 1, "max_new_tokens": None, "ignore_eos": True, "stop": ["a", "b"]}
    with serve(skip_tokenizer_init=True) as server, SchedulerClient(server.address) as bare:
        assert (
            bare.generate("x", **options).completions == client.generate("x", **options).completions
        )
        assert bare.flush_cache(wait_s=60)
        with pytest.raises(ServerError, match="regex: needs a tokenizer"):
            bare.generate("x", regex="a")


@pytest.mark.interop
def test_embed_rerank_and_classify(client):
    with client_of(MINILM) as own:
        oracle = SentenceTransformer(MINILM, device="cpu", truncate_dim=64)
        expected = oracle.encode(TEXTS, normalize_embeddings=True)
        assert largest_error(own.embed(TEXTS, dimensions=64), expected) < TOLERANCE
    with client_of(RERANKER) as own:
        oracle = CrossEncoder(RERANKER, device="cpu", activation_fn=torch.nn.Identity())
        expected, found = (
            oracle.rank("Where is the cat?", TEXTS),
            own.rerank("Where is the cat?", TEXTS),
        )
        assert [each.index for each in found] == [each["corpus_id"] for each in expected]
        assert abs(found[0].score - expected[0]["score"]) < TOLERANCE
    with client_of(SENTIMENT) as own:
        expected = pipeline("text-classification", SENTIMENT, device="cpu")(TEXTS)
        for found, each in zip(own.classify(TEXTS), expected, strict=True):
            assert abs(found.probabilities[found.label] - each["score"]) < TOLERANCE
            assert found.label == each["label"]
    with pytest.raises(UnsupportedError, match="needs a classifier"):
        client.classify("a")


def test_the_other_rpcs(tiny, tmp_path):
    adapter = write_adapter(tiny.deployment.tokenizer_folder, tmp_path / "a")
    with client_of(allowed_path=(str(tmp_path),)) as client:
        assert client.server_info().server_args["page_size"] == 16
        assert (
            client.load_lora("a", adapter, pinned=True) == ["a"] and client.list_loras()[0].pinned
        )
        assert str(tmp_path) in client.start_profile(output_dir=str(tmp_path), with_stack=False)
        client.generate(range(17), max_new_tokens=1, lora_id="a")
        assert ".trace.json" in client.stop_profile()
        (load,) = client.loads(include=["lora"])
        assert (load.lora["slots_used"], load.memory, load.num_running_reqs) == (1, None, 0)
        assert client.flush_cache() and client.unload_lora("a") == []
        with contextlib.closing(client.kv_events()) as batches:
            (stored,), cleared = next(batches).events, next(batches).events
        assert stored == BlockStored(stored.block_hash, None, list(range(16)), "a", None)
        assert cleared == [CacheCleared()]
        with pytest.raises(ServerError, match="no adapter 'a'"):
            client.unload_lora("a")


def test_mutual_tls(tmp_path):
    authority, script = trustme.CA(), FakeScheduler()
    identity = authority.issue_cert("127.0.0.1")
    pair = identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()
    files = dict(
        zip(("key_file", "cert_file", "ca_file"), (*pair, authority.cert_pem.bytes()), strict=True)
    )
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    server = grpc.server(ThreadPoolExecutor(1), handlers=[script])
    credentials = grpc.ssl_server_credentials([pair], files["ca_file"], require_client_auth=True)
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    server.start()
    script.play(*sample([7]))
    with SchedulerClient(address, tls=Tls(**{name: tmp_path / name for name in files})) as client:
        assert client.generate([1]).completions[0].token_ids == [7]
    for tls in (False, True, Tls(ca_file=tmp_path / "ca_file")):
        with SchedulerClient(address, tls=tls, max_retries=0) as client, pytest.raises(ServerError):
            client.generate([1])
    server.stop(None), script.stop()
