import math

import grpc
import pytest

from sglang_ref_server.worker import limits
from tests.support.upstream import PROMPT, common, completes, pb, refusal, request

SCORED = {"return_logprob": True}
BAD = [
    ("request_id", {"request_id": ""}),
    ("request_id", {"request_id": "x" * 100_000}),
    ("tokenized.input_ids", {"tokenized": None}),
    ("tokenized.input_ids", {"tokenized": {"original_text": "text alone"}}),
    ("tokenized.input_ids", {"prompt": [1, 259]}),
    ("tokenized.input_ids", {"prompt": [2**32 - 1]}),
    *[
        (f"sampling_params.{name}", {name: value})
        for name, values in {
            "temperature": [-0.1, math.nan, math.inf],
            "top_p": [-0.1, 1.5, math.nan],
            "top_k": [-2],
            "min_p": [-0.1, 1.1, math.nan],
            "frequency_penalty": [-2.1, 2.1, math.nan],
            "presence_penalty": [-2.1, 2.1, math.nan],
            "repetition_penalty": [-1, 2.1, math.nan],
            "n": [1025, 2**32 - 1],
            "stream_interval": [-1],
            "stop": [[""], ["a"] * 33, ["a" * 1025]],
            "stop_token_ids": [[259]],
            "logit_bias": [
                *({key: 1} for key in ["259", "-1", "a", "", "07", " 7", "٣", "²", "9" * 9000]),
                {"7": math.nan},
                {"7": math.inf},
                dict.fromkeys(map(str, range(259)), -math.inf),
            ],
            "custom_params": [{"seed": 1}, {"\n" + "é" * 9000: 1}],
            "regex": ["(", "(?=a)b", "a" * 1_000_001],
            "json_schema": ["{", "[]", '{"$ref": "#/$defs/gone"}', '{"const": NaN}', "[" * 9000],
            "ebnf_grammar": ['other ::= "a"', "root ::= gone", 'root ::= ("a"', "root ::= *", "?"],
            "structural_tag": ["{}", "7", '{"format": {"type": "dream"}}'],
        }.items()
        for value in values
    ],
    *[
        ("sampling_params.custom_params.sampling_seed", {"seed": seed})
        for seed in [-1, 2**31, 1.5, "7", True, [1], math.nan]
    ],
    ("sampling_params.min_new_tokens", {"min_new_tokens": 3, "max_new_tokens": 2}),
    ("sampling_params.min_new_tokens", {"min_new_tokens": 1, "stop_token_ids": range(258)}),
    ("top_logprobs_num", {"top_logprobs_num": -1, **SCORED}),
    ("top_logprobs_num", {"top_logprobs_num": 260, **SCORED}),
    ("token_ids_logprob", {"token_ids_logprob": [259], **SCORED}),
    ("token_ids_logprob", {"token_ids_logprob": [1] * 4097, **SCORED}),
    ("top_logprobs_num, token_ids_logprob", {"token_ids_logprob": [1] * 2000, **SCORED}),
    ("top_logprobs_num, token_ids_logprob", {"top_logprobs_num": 99, "n": 99, **SCORED}),
    ("logprob_start_len", {"logprob_start_len": -2, **SCORED}),
    ("logprob_start_len", {"logprob_start_len": len(PROMPT) + 1, **SCORED}),
    ("data_parallel_rank", {"data_parallel_rank": 1}),
    ("mm_inputs.image_data", {"mm_inputs": {"image_data": [b"x"]}}),
    ("sampling_params.custom_params.priority", {"custom_params": {"priority": 0.5}}),
    ("sampling_params.custom_params.cache_salt", {"custom_params": {"cache_salt": 1}}),
    ("input_embeds", {"prompt": [1], "input_embeds": [math.inf] * 64}),
    ("disaggregated_params", {"disaggregated_params": {"bootstrap_room": 0}}),
    ("return_hidden_states", {"return_hidden_states": True, "n": 1000}),
    ("custom_logit_processor", {"custom_logit_processor": "x"}),
    ("input_embeds", {"input_embeds": [0.0]}),
    ("lora_id", {"lora_id": "x"}),
]


@pytest.mark.parametrize(("field", "fields"), BAD, ids=[field for field, _ in BAD])
@pytest.mark.shows("GenerateRequest.data_parallel_rank", "disaggregated_params")
def test_bad_input_is_refused_by_name_before_any_message(stub, field, fields):
    for stream in (False, True):
        message = refusal(stub.Generate(request(stream=stream, **fields)))
        assert message.startswith(f"{field}: ")
        assert len(message) < 300 and "\n" not in message


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": ""},
        {"mm_inputs": {}},
        {"data_parallel_rank": 0},
        {"seed": None},
        {"seed": 2**31 - 1, "temperature": 3e38, "top_k": 2**31 - 1},
        {"temperature": 1e-6, "top_p": 1e-38, "min_p": 1},
        {"temperature": 1, "repetition_penalty": 1e-38, "frequency_penalty": -2},
        {"temperature": 1e-6, "logit_bias": {"1": 3e38, "2": -3e38}},
        {"top_logprobs_num": 259, "token_ids_logprob": [258, 258]},
        {"timestamp": {"seconds": 1}, "log_metrics": True},
    ],
    ids=str,
)
def test_values_at_the_edge_of_the_range_work(stub, fields):
    message = request(max_new_tokens=4, ignore_eos=True, **SCORED, **fields)
    (complete,) = completes(stub.Generate(message))
    assert len(complete.output_ids) == 4
    assert all(value <= 0 for value in complete.output_logprobs.token_logprobs)


def test_refusals_leave_the_server_healthy(stub):
    for _ in range(6):
        assert refusal(stub.Generate(request(top_p=1.5))) == (
            "sampling_params.top_p: must be from 0 to 1, got 1.5"
        )
    assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
    assert len(completes(stub.Generate(request(max_new_tokens=1)))) == 1


def test_bytes_that_are_no_request_are_invalid_argument(tiny):
    with grpc.insecure_channel(tiny.address) as channel:
        generate = channel.unary_stream("/sglang.grpc.scheduler.SglangScheduler/Generate")
        assert "not a valid GenerateRequest" in refusal(generate(b"\xff\xff\xff"))


def test_a_request_may_pass_grpcs_default_size(stub):
    tokenized = {"input_ids": PROMPT, "original_text": "x" * (5 << 20)}
    assert len(completes(stub.Generate(request(tokenized=tokenized, max_new_tokens=1)))) == 1


def test_a_bias_of_minus_infinity_bans_a_token(stub):
    bans = dict.fromkeys(map(str, range(258)), -math.inf)
    message = request(temperature=1, logit_bias=bans, token_ids_logprob=[7], **SCORED)
    (complete,) = completes(stub.Generate(message))
    assert complete.output_ids == [258]
    assert complete.output_logprobs.token_ids_logprobs[0].values == [-math.inf]


def test_a_reply_past_the_message_limit_is_not_mistaken_for_a_full_queue(stub, monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 100)
    call = stub.GetTokenizer(common.GetTokenizerRequest())
    assert "the limit is 100" in refusal(call, grpc.StatusCode.OUT_OF_RANGE)
