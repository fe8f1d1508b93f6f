import json
import shutil

import grpc
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from sglang_ref_server.config import StartupError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as ours
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as our_rpc
from tests.support import foreign
from tests.support.checkpoints import random_prompts
from tests.support.hub import MINILM, RERANKER, SENTIMENT, TEXTS
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.servers import engine_held, eventually, have_reached_engine, serve
from tests.support.upstream import connect, pb, refusal, request


def message(ids=(), request_id="e", **fields):
    return pb.EmbedRequest(request_id=request_id, tokenized={"input_ids": ids}, **fields)


def embed_together(server, inputs):
    with connect(server.address) as stub:
        with engine_held(server):
            calls = [stub.Embed.future(message(ids, str(i))) for i, ids in enumerate(inputs)]
            eventually(lambda: have_reached_engine(server, len(inputs)))
        return [list(call.result().embedding) for call in calls]


def refused(stub, *ids, **fields):
    with pytest.raises(grpc.RpcError) as failure:
        stub.Embed(message(*ids, **fields))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return failure.value.details()


@pytest.fixture(scope="module")
def minilm():
    with serve(MINILM) as server:
        yield server


@pytest.mark.interop
@pytest.mark.shows("Embed", "EmbedRequest.tokenized")
def test_a_batch_is_one_step_and_matches_sentence_transformers(minilm, record_property):
    oracle, steps = SentenceTransformer(MINILM, device="cpu"), minilm.worker.engine.load.steps
    found = embed_together(minilm, oracle.tokenizer(TEXTS)["input_ids"])
    assert minilm.worker.engine.load.steps == steps + 1
    error = largest_error(found, oracle.encode(TEXTS))
    assert error < 1e-5
    record_property("error", error)


@pytest.mark.interop
@pytest.mark.shows("EmbedRequest.request_id")
def test_the_reply_has_both_layouts(minilm):
    with grpc.insecure_channel(minilm.address) as channel:
        asked = ours.EmbedRequest(request_id="mine", tokenized={"input_ids": [101] * 512})
        reply = our_rpc.SglangSchedulerStub(channel).Embed(asked)
    assert reply.request_id == "mine" and reply.embedding == reply.complete.embedding
    for layout in (reply, reply.complete):
        assert (len(layout.embedding), layout.embedding_dim, layout.prompt_tokens) == (
            384,
            384,
            512,
        )


@pytest.mark.interop
@pytest.mark.shows("EmbedRequest.data_parallel_rank")
def test_bad_input_is_refused_by_name(minilm, stub):
    assert "--is-embedding" in refused(stub, [1])
    with connect(minilm.address) as own:
        assert not own.GetModelInfo(pb.GetModelInfoRequest()).is_generation
        assert "call Embed" in refusal(own.Generate(request()))
        for field, ids, fields in [
            ("tokenized.input_ids", [], {}),
            ("tokenized.input_ids", [1] * 513, {}),
            ("token_type_ids", [1], {"token_type_ids": [0, 0]}),
            ("token_type_ids", [1], {"token_type_ids": [2]}),
            ("is_cross_encoder", [1], {"is_cross_encoder": True}),
            ("texts", [1], {"texts": ["a", "b"]}),
            ("data_parallel_rank", [1], {"data_parallel_rank": 1}),
            ("mm_inputs.image_data", [1], {"mm_inputs": {"image_data": [b"x"]}}),
        ]:
            assert refused(own, ids, **fields).startswith(f"{field}: ")


@pytest.mark.interop
def test_abort_ends_an_embed_call(minilm):
    with connect(minilm.address) as stub:
        with engine_held(minilm):
            call = stub.Embed.future(message([1]))
            eventually(lambda: minilm.worker.engine.open_requests)
            abort = stub.Abort.future(pb.AbortRequest(request_id="e"))
            eventually(lambda: minilm.worker.engine.core._inbox.qsize() == 2)
        assert abort.result().success and call.code() == grpc.StatusCode.ABORTED


@pytest.mark.interop
@pytest.mark.shows("token_type_ids", "is_cross_encoder", "texts")
def test_a_cross_encoder_by_segments_and_by_texts():
    pair = ["How big is Berlin?", "Berlin has 3.7 million people."]
    inputs = AutoTokenizer.from_pretrained(RERANKER)(*pair, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(RERANKER)(**inputs).logits[0]
    ids, segments = inputs["input_ids"][0].tolist(), inputs["token_type_ids"][0].tolist()
    with serve(RERANKER) as server, connect(server.address) as stub:
        for asked in (
            message(ids, token_type_ids=segments),
            message(texts=pair, is_cross_encoder=True),
        ):
            assert largest_error(list(stub.Embed(asked).embedding), expected) < TOLERANCE
        assert largest_error(list(stub.Embed(message(ids)).embedding), expected) > 0.1
        assert "the limit is 512" in refused(stub, texts=["a " * 600, ""], is_cross_encoder=True)


@pytest.mark.interop
def test_a_classifier_that_has_only_a_vocab_txt():
    inputs = AutoTokenizer.from_pretrained(SENTIMENT)(TEXTS)["input_ids"]
    oracle = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    expected = torch.cat([oracle(torch.tensor([ids])).logits for ids in inputs])
    with serve(SENTIMENT) as server, connect(server.address) as stub:
        assert largest_error(embed_together(server, inputs), expected) < TOLERANCE
        info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (json.loads(info.id2label_json), info.num_labels) == (
        {"0": "NEGATIVE", "1": "POSITIVE"},
        2,
    )


@pytest.mark.parametrize("padding", [256, None])
def test_a_decoder_that_classifies(tmp_path, padding):
    loader = AutoModelForSequenceClassification
    folder = foreign.write_causal("llama", tmp_path, loader, num_labels=3, pad_token_id=padding)
    inputs, oracle = random_prompts(9, 12, 40), loader.from_pretrained(folder)
    expected = torch.cat([oracle(torch.tensor([ids])).logits for ids in inputs])
    with serve(folder) as server:
        assert largest_error(embed_together(server, inputs), expected) < TOLERANCE


@pytest.mark.parametrize("kind", ["own", "transformers", "bare"])
def test_a_decoder_gives_its_last_token_from_any_cache(checkpoint, other, tmp_path, kind):
    folder = {
        "own": lambda: checkpoint("llama"),
        "transformers": lambda: other("gpt2"),
        "bare": lambda: foreign.write_causal("llama", tmp_path, AutoModel),
    }[kind]()
    inputs, oracle = random_prompts(1, 50, 33), AutoModel.from_pretrained(folder)
    last = torch.stack([oracle(torch.tensor([ids]))[0][0, -1] for ids in inputs])
    with serve(folder, is_embedding=True, chunked_prefill_size=20) as server:
        for _ in ("cold", "warm"):
            found = embed_together(server, inputs)
            assert largest_error(found, torch.nn.functional.normalize(last)) < 1e-4


@pytest.fixture(scope="module")
def small_encoder(tmp_path_factory):
    from transformers import AutoConfig

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("roberta", vocab_size=263, max_position_embeddings=66, **shape)
    return foreign.save(AutoModel.from_config(config), tmp_path_factory.mktemp("roberta"))


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
def test_each_pooling_with_a_dense_layer(small_encoder, tmp_path, mode):
    from sentence_transformers.sentence_transformer import modules

    stages = [
        modules.Transformer(str(small_encoder)),
        modules.Pooling(16, mode),
        modules.Dense(16, 5),
    ]
    oracle = SentenceTransformer(modules=stages, device="cpu")
    oracle.save(str(tmp_path), create_model_card=False)
    with serve(tmp_path) as server:
        found = embed_together(
            server, [oracle.preprocess([t])["input_ids"][0].tolist() for t in TEXTS[:2]]
        )
    assert largest_error(found, oracle.encode(TEXTS[:2])) < 1e-4


def test_an_exact_stand_in_needs_segments_as_its_engine_does(small_encoder):
    flags = {"protocol": "sglang-smg", "exact_quirks": True, "is_embedding": True}
    with serve(small_encoder, **flags) as server, connect(server.address) as stub:
        assert stub.Embed.future(message([5, 6])).code() == grpc.StatusCode.UNAVAILABLE
        assert stub.Embed(message([5, 6], token_type_ids=[0, 0])).embedding


def test_an_encoder_that_declares_nothing_gives_its_first_token(small_encoder, tmp_path):
    (ids,) = random_prompts(64)
    first = AutoModel.from_pretrained(small_encoder)(torch.tensor([ids]))[0][:, 0]
    with serve(small_encoder) as server:
        assert server.deployment.context_length == 64
        assert largest_error(embed_together(server, [ids]), first / first.norm()) < 1e-4
    folder = shutil.copytree(small_encoder, tmp_path / "odd")
    (folder / "modules.json").write_text('[{"type": "own.Code"}]')
    with pytest.raises(StartupError, match="got Code"), serve(folder):
        pass
