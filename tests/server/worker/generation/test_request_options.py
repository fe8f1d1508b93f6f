"""Hidden states, input embeddings, reasoning, processors, salts and priorities."""

import logging
import math
import shutil

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_ref_server.config import StartupError
from tests.support.answers import ask
from tests.support.checkpoints import random_prompts
from tests.support.oracle import TOLERANCE, Oracle, largest_error
from tests.support.servers import engine_held, eventually, serve
from tests.support.upstream import completes, connect, pb, refusal, request

(PROMPT,) = random_prompts(37)
EOS = 258


@pytest.fixture(params=["own", "transformers"])
def folder(request, checkpoint, other):
    return checkpoint("qwen3") if request.param == "own" else other("gemma2")


@pytest.mark.shows("return_hidden_states")
def test_hidden_states_cover_every_position_even_when_the_prompt_is_cached(folder):
    model = Oracle(folder).model.base_model
    fields = {"n": 2, "temperature": 1, "seed": 0, "max_new_tokens": 5, "ignore_eos": True}
    with serve(folder, chunked_prefill_size=20) as server, connect(server.address) as stub:
        assert not completes(stub.Generate(request(PROMPT, **fields)))[0].all_hidden_states
        replies = list(
            stub.Generate(request(PROMPT, return_hidden_states=True, stream=True, **fields))
        )
    for index, complete in enumerate(completes(replies)):
        expected = model(torch.tensor([[*PROMPT, *complete.output_ids[:-1]]]))[0][0]
        states = complete.all_hidden_states
        assert [(each.layer, each.position) for each in states] == [(-1, at) for at in range(41)]
        assert largest_error([list(each.values) for each in states], expected) < TOLERANCE
        own = [reply.chunk for reply in replies if reply.chunk.index == index]
        assert [x for chunk in own for x in chunk.hidden_states] == [
            x for each in states for x in each.values
        ]
    assert index == 1


@pytest.mark.shows("input_embeds")
def test_input_embeds_replace_the_prompt_and_have_their_own_cache_entries(folder):
    oracle, others = Oracle(folder), PROMPT[::-1]
    values = oracle.model.get_input_embeddings()(torch.tensor(others)).flatten().tolist()
    with serve(folder, chunked_prefill_size=20) as server:
        ask(server, PROMPT, 1)
        answers = [ask(server, PROMPT, 5, input_embeds=values) for _ in range(2)]
        oracle.check(ask(server, PROMPT, 5))
    assert [answer.cached_tokens for answer in answers] == [0, 32]
    for answer in answers:
        answer.prompt[:] = others
        oracle.check(answer)


def test_a_salt_keeps_cache_entries_apart(stub):
    def cached(salt):
        message = request([7] * 40, max_new_tokens=1, custom_params={"cache_salt": salt})
        return completes(stub.Generate(message))[0].cached_tokens

    assert [cached(salt) for salt in ("a", "b", "a", "ab")] == [0, 0, 32, 0]


def test_a_nan_never_reaches_the_cache(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][200] = math.nan
    save_file(tensors, folder / "model.safetensors")
    start = list(range(16))
    with serve(folder, chunked_prefill_size=32) as server, connect(server.address) as stub:
        refusal(stub.Generate(request([*start, 200, *[5] * 30])), grpc.StatusCode.INTERNAL)
        Oracle(folder).check(ask(server, [*start, 7], 1))


def dictate(logits, output, params):
    if len(output) < len(params["say"]):
        logits[params["say"][len(output)]] = 99


def halve(logits, output, params):
    return logits / 2


@pytest.fixture(scope="module")
def server():
    processors = tuple(f"{name}={__name__}:{name}" for name in ("dictate", "halve"))
    with serve(logit_processor=processors) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with connect(server.address) as stub:
        yield stub


def saying(text, **fields):
    params = {"say": list(text.encode())}
    return request(custom_logit_processor="dictate", custom_params=params, **fields)


@pytest.mark.shows("custom_logit_processor", "custom_params")
def test_a_processor_changes_the_logits_in_place_or_returns_new_ones(server, stub):
    found = completes(stub.Generate(saying("yes", n=2, temperature=1, max_new_tokens=3)))
    assert [bytes(each.output_ids) for each in found] == [b"yes"] * 2
    halved = ask(server, [1], 9, temperature=1, custom_logit_processor="halve")
    assert halved == ask(server, [1], 9, temperature=2)


def test_a_processor_that_raises_fails_only_its_request(server, stub):
    with engine_held(server):
        broken = stub.Generate(request(custom_logit_processor="dictate"))
        neighbour = stub.Generate(saying("ok", max_new_tokens=2))
        eventually(lambda: server.worker.engine.open_requests == 2)
    assert "KeyError" in refusal(broken, grpc.StatusCode.FAILED_PRECONDITION)
    assert bytes(completes(neighbour)[0].output_ids) == b"ok"
    assert "not registered" in refusal(stub.Generate(request(custom_logit_processor="math:sqrt")))


@pytest.mark.parametrize("entry", ["math:sqrt", "a=math:gone", "a=math:pi", "a=no_such_module:f"])
def test_a_bad_processor_flag_stops_the_start(entry):
    with pytest.raises(StartupError, match="--logit-processor"), serve(logit_processor=(entry,)):
        pass


@pytest.mark.shows("require_reasoning")
def test_reasoning_is_counted_and_the_constraint_starts_after_it(stub):
    fields = {"regex": r"\d", "stream": True, "max_new_tokens": 30}
    replies = list(stub.Generate(saying("hm</think>", require_reasoning=True, **fields)))
    (complete,) = completes(replies)
    assert bytes(complete.output_ids[:10]) == b"hm</think>" and complete.output_ids[11:] == [EOS]
    assert chr(complete.output_ids[10]).isdigit() and complete.reasoning_tokens == 10
    assert [reply.chunk.reasoning_tokens for reply in replies[:-1]] == [*range(1, 11), 10, 10]
    (plain,) = completes(stub.Generate(saying("hm</think>", **fields)))
    assert (len(plain.output_ids), plain.reasoning_tokens) == (2, 0)


def test_eos_waits_for_the_constraint_but_not_on_a_stand_in(stub):
    def length(stub, **fields):
        fields |= {"require_reasoning": True, "max_new_tokens": 3, "logit_bias": {str(EOS): 99}}
        return len(completes(stub.Generate(request(**fields)))[0].output_ids)

    assert (length(stub, regex=r"\d"), length(stub)) == (3, 1)
    with serve("sim", protocol="sglang-smg") as server, connect(server.address) as stand_in:
        assert length(stand_in, regex=r"\d") == 1


def test_a_higher_priority_runs_while_a_lower_one_holds_the_only_place():
    with serve(max_running_requests=1) as server, connect(server.address) as stub:
        low = stub.Generate(request(request_id="low", ignore_eos=True, stream=True))
        next(low)
        high = request(max_new_tokens=3, ignore_eos=True, custom_params={"priority": 1})
        assert len(completes(stub.Generate(high))[0].output_ids) == 3
        assert stub.Abort(pb.AbortRequest(request_id="low")).success


@pytest.mark.shows("GenerateRequest.log_metrics", "EmbedRequest.log_metrics")
def test_each_request_gets_one_line_and_log_metrics_adds_timings(stub, caplog):
    caplog.set_level(logging.INFO, "sglang_ref_server")
    for flag in (False, True):
        fields = {"max_new_tokens": 3, "ignore_eos": True, "log_metrics": flag}
        list(stub.Generate(request([1, 2], request_id="a\nb", n=2, **fields)))
    with serve(is_embedding=True) as server, connect(server.address) as pooling:
        pooling.Embed(pb.EmbedRequest(request_id="e", tokenized={"input_ids": [1]}))
        timed = pb.EmbedRequest(request_id="e", tokenized={"input_ids": [1]})
        # The field is gone from upstream's stubs: number 6, true.
        pooling.Embed(pb.EmbedRequest.FromString(timed.SerializeToString() + b"\x30\x01"))
    lines = [line for line in caplog.messages if line.startswith("finished")]
    assert ["first_token_seconds=" in line for line in lines] == [False, True, False, True]
    counts = "n=2 prompt_tokens=2 cached_tokens=0 output_tokens=6"
    assert lines[0].startswith(f"finished 'a\\nb' outcome=length {counts} seconds=")
