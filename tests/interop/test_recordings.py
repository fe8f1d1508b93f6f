"""Each stand-in on SmolLM2 answers the recorded requests as its real engine did."""

import grpc
import pytest

from sglang_scheduler._wire.status import from_status
from tests.support import recording
from tests.support.checkpoints import hub_folder
from tests.support.hub import SMOLLM
from tests.support.oracle import Oracle
from tests.support.recorded_differences import VOLATILE, differences, fields_of
from tests.support.recorded_engines import ENGINES, table
from tests.support.recorder import scrubbed, warm_up
from tests.support.servers import serve

# Beside the volatile fields, only the name of the program's own release may differ.
FREE = (*VOLATILE, "sglang_version", "replies.version", "engine_version")
# Each program lists its own flags in GetServerInfo. Gateways and clients read these.
SETTINGS = (
    *("model_path", "tokenizer_path", "served_model_name", "weight_version", "dtype"),
    *("context_length", "max_total_num_tokens", "max_req_input_len", "status"),
    *("is_embedding", "skip_tokenizer_init", "disaggregation_mode", "dp_size", "tp_size"),
)
DEPLOYMENT = (*SETTINGS, "nnodes", "dp_rank", "page_size", "kv_event_sources")
_READ = {"server_args": SETTINGS, "scheduler_info": SETTINGS, "deployment_info": DEPLOYMENT}
# The stand-in of a revision describes the schema of its first release, and this is a later one.
LATER_SCHEMA = {"sglang-0.5.9": ("file_descriptor_response",)}
# The engine was started without the flag that this needs. Its stand-in needs none.
NOT_SENT = {"sglang-0.5.23": "info/kv-events"}
# Their gRPC library says nothing of a service that is absent, and ours has a sentence.
IN_RUST = ("sglang-1.0.1", "vllm-0.35.0-native")

# Without --exact-quirks, a stand-in adds these, and differs in these cases and in no other.
ADDITIONS = ("trailers.weight-versions", "grpc.reflection.v1.ServerReflection")
_OF_SGLANG = (
    *("raw/empty-request-id", "raw/top-p-above-1", "raw/penalty-above-2", "raw/unknown-adapter"),
    *("raw/minimum-above-the-limit", "raw/logprobs-at-a-temperature"),
    "logprobs/last-id-of-the-vocabulary",
)
QUIRKS = {
    "sglang-0.5.9": (*_OF_SGLANG, "raw/empty-request"),
    "sglang-0.5.23": (*_OF_SGLANG, "raw/embed", "ending/prefill-only"),
    "vllm-0.35.0": ("raw/empty-request-id", "raw/regex-with-ignore-eos"),
    # Both have reflection, which changes the detection.
    "sglang-1.0.1": (
        *("info/protocol", "raw/logprobs-at-a-temperature"),
        "logprobs/last-id-of-the-vocabulary",
    ),
    "vllm-0.35.0-native": (
        *("info/protocol", "info/model", "info/adapters", "raw/unknown-adapter"),
        *("raw/regex-with-ignore-eos", "stop/string-across-tokens"),
    ),
}


@pytest.fixture(scope="module")
def folder():
    return hub_folder(SMOLLM)


def in_substance(engine, call):
    """Our sentences are our own, so of each this keeps the numbers that a client reads in it."""

    def gist(fields):
        for key, value in fields.items():
            if key in ("message", "details") and value:
                fields[key] = from_status(grpc.StatusCode.UNKNOWN, value).args[2:] or "a sentence"
            elif key in _READ:
                fields[key] = {name: value[name] for name in _READ[key] if name in value}
            elif isinstance(value, dict):
                gist(value)

    fields = fields_of(engine, call)
    if engine.name in IN_RUST and engine.message_types(call.method) is None:
        del fields["details"]
    if call.status != "OK":  # vLLM's own service may tell of a prompt before it finds a fault.
        fields["replies"] = [each for each in fields["replies"] if "prompt_info" not in each]
    for each in (fields, *fields["replies"]):
        gist(each)
    return fields


def differences_by_case(engine, folder, exact_quirks):
    settings = {"protocol": engine.protocol, "exact_quirks": exact_quirks, **engine.settings}
    free = FREE + LATER_SCHEMA.get(engine.name, ()) + (() if exact_quirks else ADDITIONS)
    found = {}
    with (
        serve(folder, dtype="float32", **settings) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        warm_up(server.address)
        for real in (call for call in engine.recorded() if call.case != NOT_SENT.get(engine.name)):
            ours = scrubbed(engine, recording.send(channel, real.method, real.requests))
            ours.case = real.case
            pair = (in_substance(engine, call) for call in (real, ours))
            if lines := list(differences(*pair, free)):
                found.setdefault(real.case, []).extend(lines)
    return found


def report(found):
    return "".join(f"\n{case}: {line}" for case, lines in found.items() for line in lines)


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_with_exact_quirks_a_stand_in_answers_as_its_engine_did(engine, folder):
    found = differences_by_case(engine, folder, exact_quirks=True)
    assert not found, report(found)


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_by_default_a_stand_in_lacks_only_the_listed_quirks(engine, folder):
    found = differences_by_case(engine, folder, exact_quirks=False)
    assert set(found) == set(QUIRKS[engine.name]), report(found)


def stated_logprobs(case, result):
    """Yields each logprob that a result states, after the tokens that end in the scored one."""
    prompt = case["arguments"]["input_ids"]

    def entries(before, tokens):
        for token in tokens:
            if "logprob" in token:
                chosen = [token["token_id"], token["logprob"]]
                for each, value in (chosen, *token.get("top", []), *token.get("requested", [])):
                    yield [*before, each], value
            before = [*before, token["token_id"]]

    scored = result.get("prompt_logprobs", [])
    yield from entries(prompt[: len(prompt) - len(scored)], scored)
    yield from entries(prompt, ({"token_id": i, "logprob": v} for i, v in result.get("tokens", [])))
    for sample in result.get("completions", []):
        yield from entries(prompt, sample.get("logprobs", []))
        yield from (([*prompt, i], value) for i, value in sample.get("next_token_logprobs", []))


def test_the_logprobs_that_the_clients_must_give_are_those_of_transformers(folder):
    oracle = Oracle(folder)
    pairs = [
        (case["name"], value, round(oracle.logprobs(ids[:-1])[-1, ids[-1]].item(), 4))
        for case in table("cases")["cases"]
        for outcome in case["outcomes"].values()
        if outcome and "result" in outcome and case["call"] in ("generate", "stream", "score")
        for ids, value in stated_logprobs(case, outcome["result"])
    ]
    assert len(pairs) >= 90  # The walk has not lost a kind of logprob.
    assert [each for each in pairs if abs(each[1] - each[2]) > 2e-4] == []
