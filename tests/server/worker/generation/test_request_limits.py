"""A request at each limit of docs/reference/limits.md is served, and one just past it is not."""

import json
import shutil

import grpc
import pytest

from sglang_ref_server.worker import limits
from sglang_scheduler.proto.admin import admin_pb2, admin_pb2_grpc
from tests.support import vllm
from tests.support.servers import serve
from tests.support.upstream import completes, connect, pb, refusal, request, sized

VOCAB, CONTEXT, WIDTH, EOS = 1200, 32_768, 32, 258
SCORED = {"return_logprob": True}
ENDS_AT_ONCE = {"logit_bias": {str(EOS): 1000}}
LOGPROBS, CUSTOM = "top_logprobs_num, token_ids_logprob", "sampling_params.custom_params"
WIDE = "\N{GRINNING FACE}"  # It has the most bytes that a character can have.


@pytest.fixture(scope="module")
def sim(tmp_path_factory):
    """It has more tokens than `top_logprobs_num` may be."""
    folder = tmp_path_factory.mktemp("padded")
    with serve("sim") as plain:
        shutil.copytree(plain.deployment.tokenizer_folder, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"vocab_size": VOCAB, "eos_token_id": EOS}))
    processor = ("p=tests.support.processors:unchanged",)
    with (
        serve("sim", tokenizer_path=str(folder), logit_processor=processor) as server,
        connect(server.address) as stub,
    ):
        yield stub


def short(**fields):
    return request(**{"max_new_tokens": 1, **fields})


def with_arguments(arguments):
    message = short(custom_logit_processor="p")
    message.sampling_params.custom_params.update(arguments)
    return message


def arguments_of(size):
    def make(text):
        return with_arguments({"a": text}).sampling_params.custom_params

    return with_arguments({"a": sized(make, size)["a"]})


def tokenized_of(size):
    return short(tokenized=sized(lambda t: pb.TokenizedInput(input_ids=[1], original_text=t), size))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def could_run_to(tokens, **fields):
    return request(max_new_tokens=tokens, **ENDS_AT_ONCE, **fields)


# Each has the field that a refusal names, the limit, and a request of a given size.
EDGES = {
    "field": ("tokenized", limits.FIELD_BYTES, tokenized_of),
    "prompt": ("tokenized.input_ids", CONTEXT - 1, lambda size: short(prompt=[1] * size)),
    "request_id": ("request_id", limits.NAME_CHARS, lambda size: short(request_id=WIDE * size)),
    "cache_salt": (
        f"{CUSTOM}.cache_salt",
        limits.NAME_CHARS,
        lambda size: short(custom_params={"cache_salt": WIDE * size}),
    ),
    "n": ("sampling_params.n", limits.SAMPLES, lambda size: short(n=size)),
    "top_logprobs": (
        "top_logprobs_num",
        limits.TOP_LOGPROBS,
        lambda size: short(top_logprobs_num=size, **SCORED),
    ),
    "requested_logprobs": (
        "token_ids_logprob",
        limits.REQUESTED_LOGPROBS,
        lambda size: short(token_ids_logprob=[1] * size, **SCORED),
    ),
    "logprobs_of_a_sample": (
        LOGPROBS,
        limits.LOGPROBS_PER_SAMPLE // 1024,
        lambda size: could_run_to(
            size, top_logprobs_num=23, token_ids_logprob=[1] * 1000, **SCORED
        ),
    ),
    "logprobs_with_the_prompts": (
        LOGPROBS,
        limits.LOGPROBS_PER_SAMPLE // 1024 - 2,
        lambda size: could_run_to(
            size, prompt=[1, 2, 3], logprob_start_len=0, top_logprobs_num=1023, **SCORED
        ),
    ),
    "logprobs_of_a_request": (
        LOGPROBS,
        limits.LOGPROBS_PER_REQUEST // 1024 // 16,
        lambda size: could_run_to(size, n=16, top_logprobs_num=1023, **SCORED),
    ),
    "logit_bias": (
        "sampling_params.logit_bias",
        VOCAB,
        lambda size: short(logit_bias=dict.fromkeys(map(str, range(size)), 1)),
    ),
    "stop_token_ids": (
        "sampling_params.stop_token_ids",
        VOCAB,
        lambda size: short(stop_token_ids=[1] * size),
    ),
    "stop_strings": (
        "sampling_params.stop",
        limits.STOP_STRINGS,
        lambda size: short(stop=[WIDE * limits.STOP_STRING_CHARS] * size, n=4),
    ),
    "stop_string": (
        "sampling_params.stop",
        limits.STOP_STRING_CHARS,
        lambda size: short(stop=[WIDE * size]),
    ),
    "seed": (f"{CUSTOM}.sampling_seed", limits.SEED, lambda size: short(seed=size, n=2)),
    "hidden_states": (
        "return_hidden_states",
        (limits.HIDDEN_VALUES // WIDTH - 64 * 29_296),
        lambda size: could_run_to(29_296, prompt=[1] * size, n=64, return_hidden_states=True),
    ),
    "custom_params": (CUSTOM, limits.CUSTOM_PARAMS_BYTES, arguments_of),
    "nesting": (CUSTOM, limits.CUSTOM_PARAMS_DEPTH, lambda size: with_arguments(nested(size))),
}


@pytest.mark.parametrize("name", EDGES)
def test_a_request_at_the_limit_is_served_and_the_next_is_refused(sim, name):
    field, limit, make = EDGES[name]
    ends = completes(sim.Generate(message := make(limit)))
    assert len(ends) == max(message.sampling_params.n, 1)
    assert all(len(end.output_ids) == 1 for end in ends)
    assert refusal(sim.Generate(make(limit + 1))).startswith(f"{field}: ")


def test_the_pool_bounds_the_prompt_and_the_vocabulary_the_top_logprobs():
    with serve("sim", max_total_tokens=64) as server, connect(server.address) as stub:
        ends = completes(stub.Generate(request([1] * 63, n=3, top_logprobs_num=259, **SCORED)))
        assert [len(end.output_logprobs.top_logprobs[0].values) for end in ends] == [259] * 3
        assert "the limit is 63" in refusal(stub.Generate(request([1] * 64)))
        assert "0 to 259" in refusal(stub.Generate(short(top_logprobs_num=260, **SCORED)))


@pytest.mark.slow
def test_a_sample_with_the_most_logprobs_arrives_whole(sim):
    ids = [VOCAB - 1] * (limits.REQUESTED_LOGPROBS - 1)
    tokens = limits.LOGPROBS_PER_SAMPLE // limits.REQUESTED_LOGPROBS
    message = request(max_new_tokens=tokens, ignore_eos=True, token_ids_logprob=ids, **SCORED)
    (end,) = completes(sim.Generate(message))
    rows = end.output_logprobs.token_ids_logprobs
    assert sum(1 + len(row.values) for row in rows) == limits.LOGPROBS_PER_SAMPLE


@pytest.mark.parametrize(
    "fields",
    [
        {"return_hidden_states": True},
        {"logprob_start_len": 0, "top_logprobs_num": 40, **SCORED},
        {"token_ids_logprob": [VOCAB - 1] * 40, "return_hidden_states": True, **SCORED},
    ],
    ids=["hidden", "scores", "both"],
)
def test_whatever_is_accepted_fits_one_message(sim, monkeypatch, fields):
    # Every id takes two bytes, which is the most in this vocabulary.
    fields = fields | {"logit_bias": dict.fromkeys(map(str, range(128)), -1000), "ignore_eos": True}
    message = request([VOCAB - 1] * 600, max_new_tokens=100, request_id=WIDE * 1024, **fields)
    (response,) = sim.Generate(message)
    monkeypatch.setattr(limits, "MESSAGE_BYTES", response.ByteSize() - 1)
    assert "a complete could have" in refusal(sim.Generate(message))
    monkeypatch.setattr(limits, "MESSAGE_BYTES", int(response.ByteSize() * 1.2) + (16 << 10))
    assert completes(sim.Generate(message))


def test_logprobs_and_hidden_states_that_each_fit_are_refused_together():
    fields = {"max_new_tokens": 1_600_000, **ENDS_AT_ONCE}
    hidden, scored = {"return_hidden_states": True}, {"top_logprobs_num": 9, **SCORED}
    with serve("sim", context_length=2_000_000) as server, connect(server.address) as stub:
        assert completes(stub.Generate(request(**fields, **hidden)))
        assert completes(stub.Generate(request(**fields, **scored)))
        message = refusal(stub.Generate(request(**fields, **hidden, **scored)))
        assert message.startswith("return_hidden_states: a complete could have")


def test_the_limits_of_vllm():
    def transfer(size):
        return {"kv_transfer_params_json": "{}".ljust(size)}

    edges = [
        ("sampling_params.logprobs", 20, lambda size: {"logprobs": size}),
        ("sampling_params.prompt_logprobs", 20, lambda size: {"prompt_logprobs": size}),
        ("sampling_params.stop", 4, lambda size: {"stop": list("vwxyz"[:size])}),
        ("sampling_params.stop_token_ids", 128, lambda size: {"stop_token_ids": range(size)}),
        ("kv_transfer_params_json", limits.CUSTOM_PARAMS_BYTES, transfer),
    ]
    with serve("sim", protocol="vllm") as server, vllm.connect(server.address) as stub:
        for field, limit, fields in edges:
            assert vllm.generate(stub, **fields(limit)).output_ids
            past = stub.Generate(vllm.request(**fields(limit + 1)))
            assert refusal(past).startswith(f"{field}: ")


@pytest.mark.slow
def test_the_names_the_path_and_the_config_of_an_adapter(checkpoint, tmp_path):
    from tests.support.foreign import write_adapter

    folder = write_adapter(checkpoint("llama"), tmp_path / "adapter")
    config = (folder / "adapter_config.json").read_text()
    data = (folder / "adapter_model.safetensors").read_bytes()
    longest = {
        "lora_id": WIDE * limits.NAME_CHARS,
        "lora_name": "n" * limits.NAME_CHARS,
        "lora_path": str(folder).ljust(limits.PATH_CHARS, "/"),
    }

    def upload(size):
        fields = {"name": "u", "config_json": config.ljust(size), "data": data, "is_last": True}
        return admin.LoadAdapter(iter([admin_pb2.LoadAdapterRequest(**fields)]))

    with (
        serve(checkpoint("llama"), allowed_path=(str(tmp_path),), enable_admin=True) as server,
        connect(server.address) as stub,
        grpc.insecure_channel(server.address) as channel,
    ):
        for field, value in longest.items():
            with pytest.raises(grpc.RpcError, match=f"{field}: has {len(value) + 1} characters"):
                stub.LoadLoRAAdapter(pb.LoadLoRAAdapterRequest(**longest | {field: value + "/"}))
        assert stub.LoadLoRAAdapter(pb.LoadLoRAAdapterRequest(**longest)).success
        assert completes(stub.Generate(short(prompt=[1], lora_id=longest["lora_id"])))
        admin = admin_pb2_grpc.AdminStub(channel)
        upload(limits.CUSTOM_PARAMS_BYTES)
        assert completes(stub.Generate(short(prompt=[1], lora_id="u")))
        with pytest.raises(grpc.RpcError, match="config_json: has 4194305 characters"):
            upload(limits.CUSTOM_PARAMS_BYTES + 1)
