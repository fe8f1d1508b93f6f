"""What only the engines' own services ask of the client. test_protocols.py has the rest."""

import json

import pytest
from click.testing import CliRunner

from sglang_scheduler import (
    AdminClient,
    ContextLengthError,
    SchedulerClient,
    ServerError,
    UnsupportedError,
)
from sglang_scheduler.cli import main
from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer
from tests.support.foreign import write_adapter
from tests.support.servers import serve

GREEDY = {"temperature": 0, "max_new_tokens": 6, "regex": "[a-c]{9}"}
# Under exact_quirks there is no reflection. test_protocols.py has SGLang's cumulative frames.
FLAGS = {"sglang-api-v1": {"incremental_streaming_output": True}, "vllm-native": {}}


@pytest.fixture(scope="module", params=FLAGS)
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def server(protocol, folder):
    flags = {"exact_quirks": True, "enable_admin": True, "context_length": 512, **FLAGS[protocol]}
    with serve(protocol=protocol, allowed_path=(str(folder),), **flags) as server:
        yield server


@pytest.fixture
def native(server):
    with SchedulerClient(server.address) as native:
        yield native


def test_text_needs_no_tokenizer_here(client, native, protocol, monkeypatch):
    options = GREEDY | {"n": 2, "top_logprobs": 1, "prompt_logprobs": True}
    expected, sought = client.generate("Hello", **options), []

    def load(source):
        sought.append(source)
        raise TokenizerError("it is on another machine")

    monkeypatch.setattr(Tokenizer, "load", load)
    assert native.generate("Hello", **GREEDY).completions[0].text == expected.completions[0].text
    assert sought == []
    for result in (native.generate("Hello", **options), native.stream("Hello", **options).result()):
        for ours, theirs in zip(result.completions, expected.completions, strict=True):
            assert (ours.text, ours.token_ids) == (theirs.text, theirs.token_ids)
            assert [t.top for t in ours.logprobs] == [t.top for t in theirs.logprobs]
        # vLLM does not spell a token alone.
        spelled = [
            t.text if protocol == "sglang-api-v1" else None for t in expected.prompt_logprobs
        ]
        assert [token.text for token in result.prompt_logprobs] == spelled
    assert len(sought) == (protocol == "vllm-native")
    assert native.protocol() == protocol


def test_text_is_handled_here_for_a_server_without_a_tokenizer(client):
    options = {"temperature": 0, "max_new_tokens": 9, "logit_bias": {97: 50}, "stop": "aaa"}
    with (
        serve(protocol="sglang-api-v1", skip_tokenizer_init=True) as server,
        SchedulerClient(server.address, tokenizer=client.tokenizer()) as native,
    ):
        for given in (options, options | {"stop": None}):
            expected = client.generate("Hello", **given).completions
            assert native.generate("Hello", **given).completions == expected


def test_another_client_aborts_every_sample_by_the_one_id(native, server):
    with SchedulerClient(server.address) as other, AdminClient(server.address) as admin:
        admin.reset()
        admin.pause("in_place")
        with native.stream("Hello", n=3, request_id="job") as stream:
            calls = admin.journal.wait_for(3, "arrived")
            assert other.abort("job")
            admin.resume()
            reasons = [sample.finish_reason for sample in stream.result().completions]
    assert [call.request_id for call in calls] == ["job"] * 3
    assert reasons == ["abort"] * 3


def test_the_longest_prompt_is_the_one_that_is_reported(native):
    longest = native.model_info().max_req_input_len
    assert native.generate([5] * longest).usage.prompt_tokens == longest
    with pytest.raises(ContextLengthError) as refusal:
        native.generate([5] * (longest + 1))
    assert (refusal.value.prompt_tokens, refusal.value.limit) == (longest + 1, longest)


def test_a_limit_beyond_the_context_is_lowered(native):
    result = native.generate("a" * 500, n=2, max_new_tokens=50, ignore_eos=True)
    room = 512 - result.usage.prompt_tokens
    assert [(e.finish_reason, len(e.token_ids)) for e in result.completions] == [
        ("length", room)
    ] * 2


def test_an_adapter_is_loaded_used_and_unloaded_by_its_name(tiny, native, protocol, folder):
    def scored(**options):
        return native.score([5, 6], [7], **options).logprob

    path = write_adapter(tiny.deployment.tokenizer_folder, folder / protocol)
    assert native.load_lora("a", path) == ["a"]
    assert scored(lora_id="a") != scored()
    if protocol == "vllm-native":
        assert [(e.lora_id, e.lora_path) for e in native.list_loras()] == [("a", str(path))]
    assert native.unload_lora("a") == []
    for call in (lambda: scored(lora_id="a"), lambda: native.unload_lora("a")):
        with pytest.raises(ServerError, match=r"\ba\b"):
            call()


def test_a_profile_is_captured_where_the_service_can(native, protocol, folder):
    if protocol == "vllm-native":
        with pytest.raises(UnsupportedError, match="start_profile"):
            native.start_profile()
        return
    native.start_profile(output_dir=str(folder / "traces"), activities=["CPU"], with_stack=False)
    native.generate([5], max_new_tokens=1)
    native.stop_profile()
    assert list((folder / "traces").iterdir())


def test_a_result_names_its_weights(native, server):
    with AdminClient(server.address) as admin:
        admin.set_weight_version("v7")
    assert native.generate("Hello", n=2, **GREEDY).weight_versions == ["v7"]


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("embed", lambda client: client.embed("Hello")),
        ("loads", lambda client: client.loads()),
        ("flush_cache", lambda client: client.flush_cache()),
        ("kv_events", lambda client: next(client.kv_events())),
        ("a name that differs", lambda client: client.load_lora("a", "path", name="b")),
    ],
)
def test_what_a_service_lacks_is_refused_by_name(native, protocol, named, call):
    with pytest.raises(UnsupportedError, match=f"{protocol} cannot honour {named}"):
        call(native)


def test_info_shows_no_state_that_was_not_reported(server):
    shown = CliRunner().invoke(main, ["info", "--target", server.address]).stdout
    assert "longest prompt" in shown and "active requests" not in shown


def test_diff_finds_the_same_model(tiny, server):
    arguments = ["diff", tiny.address, server.address, "--json", "--max-new-tokens", "2"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)


@pytest.mark.parametrize("protocol", ["sglang-api-v1"], indirect=True)
def test_an_abort_before_the_first_read_is_not_undone_by_a_second_try(native):
    with native.stream([7], max_new_tokens=1 << 20, ignore_eos=True) as stream:
        native.abort(stream.request_id)
        assert stream.result().completions[0].finish_reason == "abort"
