"""One server's two ports give a client the same answers. test_protocols.py has more."""

import asyncio
import contextlib
import json

import pytest
import trustme
from click.testing import CliRunner
from grpc import StatusCode

from sglang_scheduler import (
    AdminClient,
    AsyncSchedulerClient,
    SchedulerClient,
    ServerError,
    Tls,
    UnsupportedError,
)
from sglang_scheduler.cli import main
from sglang_scheduler.script import Rule
from tests.support.foreign import write_adapter, write_vision
from tests.support.hub import MINILM, RERANKER, SENTIMENT, TEXTS
from tests.support.pictures import picture, png
from tests.support.servers import serve

GREEDY = {"temperature": 0, "max_new_tokens": 4}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


@contextlib.contextmanager
def both_ports(*model, **flags):
    with (
        serve(*model, http_port=0, **flags) as server,
        SchedulerClient(server.http_url) as server.http,
        SchedulerClient(server.address) as server.grpc,
    ):
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    with both_ports(enable_admin=True, context_length=1024, allowed_path=(str(folder),)) as server:
        server.folder = folder
        yield server


@pytest.fixture
def admin(server):
    with AdminClient(server.address) as admin:
        admin.reset()
        yield admin
        admin.reset()


def same(server, call):
    """Returns the answer, which must be the same over both ports."""
    answer = call(server.http)
    assert answer == call(server.grpc)
    return answer


def essence(result):
    return result.completions, result.prompt_logprobs, result.weight_versions


@pytest.mark.parametrize(
    "options",
    [
        {"token_ids_logprob": [5, 6], "top_logprobs": 2},
        {"token_ids_logprob": [5], "max_new_tokens": 0},
        {"hidden_states": True, "priority": 3, "cache_salt": "s"},
        {"input_embeds": [[0.5] * 64, [-0.25] * 64]},
        {"json_schema": {"const": 1}, "min_new_tokens": 1},
        {"logit_bias": {65: 100, 66: float("-inf")}, "repetition_penalty": 1.5},
        {"temperature": 1, "seed": 3, "top_k": 5, "stream_interval": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_agree(server, options):
    same(server, lambda client: essence(client.generate([1, 2], **GREEDY | options)))
    same(server, lambda client: essence(client.stream([1, 2], **GREEDY | options).result()))


def test_a_chat_and_its_forced_call_agree(server):
    def calls(client):
        result = client.chat(messages, tools=[TOOL], tool_choice="required", **options)
        return result.completions[0].token_ids

    messages, options = (
        [{"role": "user", "content": "Hi"}],
        {"temperature": 0, "max_new_tokens": 20},
    )
    same(server, lambda client: essence(client.chat(messages, **GREEDY)))
    assert same(server, calls)


def test_a_limit_beyond_the_context_is_lowered(server):
    prompt = [1] * (server.http.model_info().max_req_input_len - 2)
    options = GREEDY | {"max_new_tokens": 100, "ignore_eos": True}
    whole = server.http.generate(prompt, **options).completions
    assert server.http.stream(prompt, **options).result().completions == whole
    assert whole[0].finish_reason == "length" and 0 < len(whole[0].token_ids) < 100


def test_reports_agree(server, admin):
    ours, theirs = server.http.model_info(), server.grpc.model_info()
    for name in ("model_path", "vocab_size", "eos_token_ids", "max_context_length", "labels"):
        assert getattr(ours, name) == getattr(theirs, name)
    same(server, lambda client: client.server_info().max_total_num_tokens)
    (load,) = server.http.loads(include=["memory"], dp_rank=0)
    assert load.memory["token_capacity"] == load.max_total_num_tokens and load.queues is None
    with pytest.raises(UnsupportedError, match="cannot honour images"):
        server.http.generate("a", images=[b"a"])
    with pytest.raises(UnsupportedError, match="sglang-http cannot honour kv_events"):
        next(server.http.kv_events())


@pytest.mark.thorough
def test_an_adapter_is_loaded_used_and_unloaded(server):
    client = server.http
    write_adapter(server.deployment.tokenizer_folder, server.folder / "a")
    assert client.load_lora("a", server.folder / "a") == ["a"]
    assert [each.lora_id for each in client.list_loras()] == ["a"]
    adapted = same(server, lambda each: each.score("a", "bc", lora_id="a"))
    assert adapted != client.score("a", "bc")
    assert client.unload_lora("a") == []
    with pytest.raises(ServerError) as failure:
        client.load_lora("b", server.folder / "b")
    assert failure.value.code is StatusCode.FAILED_PRECONDITION


def test_leaving_or_aborting_ends_every_sample(server, admin):
    async def leave():
        async with AsyncSchedulerClient(server.http_url) as client, client.stream([1], n=2):
            await asyncio.to_thread(admin.journal.wait_for, 2, "stalled")

    admin.script(Rule(stall_after_tokens=1))
    asyncio.run(leave())
    assert len(admin.journal.wait_for(2)) == 2
    with server.http.stream([1], n=2, ignore_eos=True, max_new_tokens=None) as stream:
        admin.journal.wait_for(2, "stalled")
        assert server.http.abort(stream.request_id)
        assert [each.finish_reason for each in stream.result().completions] == ["abort"] * 2


def test_the_cache_is_flushed_only_when_idle(server, admin):
    server.http.generate([1, 2, 3], **GREEDY)
    assert server.http.flush_cache(wait_s=10)
    assert server.http.generate([1, 2, 3], **GREEDY).usage.cached_tokens == 0
    admin.script(Rule(stall_after_tokens=1))
    with server.http.stream([1], ignore_eos=True, max_new_tokens=None):
        admin.journal.wait_for(1, "stalled")
        same(server, lambda client: client.flush_cache())


@pytest.mark.thorough
def test_diff_finds_the_two_ports_alike(server):
    arguments = ["diff", server.http_url, server.address, "--max-new-tokens", "4"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_tls_with_a_client_certificate_and_a_key(tmp_path):
    def written(name, blob):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + blob.bytes())  # As Windows saves it.
        return str(tmp_path / name)

    def code_with(**settings):
        with SchedulerClient(server.http_url, max_retries=0, **settings) as client:
            try:
                client.generate([1], **GREEDY)
            except ServerError as error:
                return error.code
        return StatusCode.OK

    own = (authority := trustme.CA()).issue_cert("127.0.0.1")
    ca, cert = written("ca", authority.cert_pem), written("cert", own.cert_chain_pems[0])
    key = written("key", own.private_key_pem)
    flags = {"tls_cert": cert, "tls_key": key, "tls_client_ca": ca, "api_key": "k"}
    with serve("sim", http_port=0, **flags) as server:
        mutual = Tls(ca_file=ca, cert_file=cert, key_file=key)
        assert code_with(tls=mutual, api_key="k") is StatusCode.OK
        assert code_with(tls=mutual, api_key="other") is StatusCode.UNAUTHENTICATED
        assert code_with(tls=Tls(ca_file=ca), api_key="k") is StatusCode.UNAVAILABLE
        untrusting = Tls(cert_file=cert, key_file=key)
        assert code_with(tls=untrusting, api_key="k") is StatusCode.UNAVAILABLE


@pytest.mark.thorough
def test_embeddings_agree():
    with both_ports(is_embedding=True) as server:
        vectors = same(server, lambda client: client.embed(["ab", [1, 2]], dimensions=8))
        arguments = ["embed", "ab", "--dimensions", "8", "--target", server.http_url]
        printed = CliRunner().invoke(main, arguments, catch_exceptions=False).stdout
    assert str(vectors[0][0])[:6] in json.dumps(json.loads(printed))


@pytest.mark.thorough
def test_images_agree(tmp_path):
    options = GREEDY | {"images": [png(picture(0))], "logprobs": True}
    parts = [{"type": "image", "image": png(picture(1))}, {"type": "text", "text": "What?"}]
    with both_ports(write_vision("llava", tmp_path), disable_radix_cache=True) as server:
        ids = server.grpc.tokenize("<image>What?")
        for prompt in ("<image>What?", ids):
            same(server, lambda client, prompt=prompt: essence(client.generate(prompt, **options)))
        template = "{% for p in messages[0].content %}{{ p.text or '<image>' }}{% endfor %}"
        chat = GREEDY | {"chat_template": template, "prompt_logprobs": True}
        same(server, lambda c: essence(c.chat([{"role": "user", "content": parts}], **chat)))


@pytest.mark.interop
def test_pooling_models_from_the_hub_agree():
    with both_ports(MINILM) as server:
        same(server, lambda client: [client.embed(text) for text in TEXTS])
    with both_ports(RERANKER) as server:
        same(server, lambda client: [client.rerank("Where?", [text]) for text in TEXTS])
    with both_ports(SENTIMENT) as server:
        assert same(server, lambda client: client.classify(TEXTS[0])).label != "LABEL_0"
