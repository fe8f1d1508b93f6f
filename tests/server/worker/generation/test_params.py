"""The one check of parameters: each protocol's names, and each engine's limits."""

import dataclasses
import json
import math
import shutil

import pytest

from sglang_ref_server import config
from sglang_ref_server.assemble import Assembler
from sglang_ref_server.rpc import registry
from sglang_ref_server.rpc.smg.sglang import requests as sglang
from sglang_ref_server.rpc.smg.vllm import requests as vllm
from sglang_ref_server.worker.errors import CallError, ErrorKind
from sglang_ref_server.worker.generation.params import SGLANG, VLLM, VLLM_EXACT, GenerateParams
from sglang_ref_server.worker.generation.requests import RequestBuilder
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2
from sglang_scheduler.proto.vllm import vllm_engine_pb2
from tests.support.workers import bare_worker, failure, in_event_loop, outcomes, start

BAD = {
    "request_id": "",
    "prompt": [-1],
    "truncate_prompt": 0,
    "n": 0,
    "priority": 2**31,
    "stream_interval": -1,
    "temperature": math.nan,
    "top_k": -2,
    "top_p": 1.5,
    "min_p": -0.1,
    "frequency_penalty": 3,
    "presence_penalty": -3,
    "repetition_penalty": -1,
    "logit_bias": {"07": 1.0},
    "logit_processor": "unknown",
    "max_new_tokens": -1,
    "min_new_tokens": -1,
    "stop": [""],
    "stop_token_ids": [-1],
    "top_logprobs": -1,
    "token_ids_logprob": [10**6],
    "logprob_start": 3,
    "prompt_top_logprobs": -1,
    "adapter": "unknown",
    "cache_salt": "s" * 2000,
    "input_embeds": [0.0],
    "data_parallel_rank": 1,
}


@pytest.fixture(scope="module")
def check():
    flags = config.ServerConfig(model_path="sim")
    _, deployment, adapters = Assembler(flags).build(flags)
    metadata = dataclasses.replace(deployment.metadata, vocab_size=2000)
    builder = RequestBuilder(dataclasses.replace(deployment, metadata=metadata), adapters)
    base = {"request_id": "r", "prompt": [5, 6], "logprobs": True, "max_new_tokens": 4}
    return lambda **given: builder.prepare(GenerateParams(**base | given)).request


@pytest.mark.parametrize("name", BAD)
def test_a_refusal_names_the_field_as_the_protocol_does(check, name):
    with pytest.raises(CallError, match=f"^{name}: ") as caught:
        check(**{name: BAD[name]})
    assert caught.value.kind is ErrorKind.INVALID
    with pytest.raises(CallError, match=r"^their\.name: "):
        check(**{name: BAD[name]}, field_names={name: "their.name"})


@pytest.mark.parametrize(
    ("given", "refused_by"),
    [
        ({"temperature": 2.5}, VLLM),
        ({"temperature": 0, "n": 2}, VLLM),
        ({"max_new_tokens": 0}, VLLM),
        ({"stop": list("abcde")}, VLLM),
        ({"stop_token_ids": range(129)}, VLLM),
        ({"top_logprobs": 21}, VLLM),
        ({"repetition_penalty": 2.5}, SGLANG),
    ],
)
def test_each_engine_has_its_own_limits(check, given, refused_by):
    assert check(semantics=SGLANG if refused_by is VLLM else VLLM, **given).prompt == (5, 6)
    with pytest.raises(CallError, match=f"^{[*given][-1]}: "):
        check(semantics=refused_by, **given)


@pytest.mark.parametrize(
    ("name", "most", "fields"),
    [
        ("logit_bias", 1024, lambda size: {"logit_bias": dict.fromkeys(range(size), 1.0)}),
        ("min_new_tokens", 127, lambda size: {"min_new_tokens": 1, "stop_token_ids": range(size)}),
    ],
)
def test_what_kills_vllm_is_unavailable_only_with_its_quirks(check, caplog, name, most, fields):
    assert check(semantics=VLLM_EXACT, **fields(most)).prompt == (5, 6)
    assert check(semantics=VLLM, **fields(most + 1)).prompt == (5, 6)
    with pytest.raises(CallError, match=name) as caught:
        check(semantics=VLLM_EXACT, **fields(most + 1))
    assert caught.value.kind is ErrorKind.UNAVAILABLE and name in caplog.text


def test_a_tiny_temperature_is_greedy_on_sglang_and_raised_on_vllm(check):
    temperatures = [check(semantics=each, temperature=1e-7).sampling for each in (SGLANG, VLLM)]
    assert [each.temperature for each in temperatures] == [0, 0.01]


@pytest.mark.parametrize(
    ("names", "schema"),
    [(sglang.FIELD_NAMES, sglang_scheduler_pb2), (vllm.FIELD_NAMES, vllm_engine_pb2)],
)
def test_a_protocols_names_join_real_parameters_to_real_fields(names, schema):
    assert set(names) <= {field.name for field in dataclasses.fields(GenerateParams)}
    for path in ", ".join(names.values()).split(", "):
        message = schema.GenerateRequest.DESCRIPTOR
        for name in path.partition(".custom_params.")[0].split("."):
            message = message.fields_by_name[name].message_type


def test_the_flag_offers_exactly_the_registered_protocols():
    assert tuple(registry.PROTOCOLS) == config.PROTOCOLS


@pytest.mark.parametrize("given", [{"stop": ["x"]}, {"require_reasoning": True}])
@in_event_loop
async def test_an_unknown_decoder_refuses_only_what_needs_text(tiny, tmp_path, given):
    shutil.copytree(tiny.deployment.tokenizer_folder, tmp_path, dirs_exist_ok=True)
    file, decoder = tmp_path / "tokenizer.json", {"type": "BPEDecoder", "suffix": "</w>"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"decoder": decoder}))
    async with bare_worker(str(tmp_path)) as worker:
        message = (await failure(start(worker, **given))).message
        assert message.startswith(f"{next(iter(given))}: ") and "BPEDecoder" in message
        assert outcomes(await start(worker))[0][0] == "length"
