"""Our schema, server and clients against the stubs and the servicer in sglang 0.5.3rc0's wheel."""

import contextlib
import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from sglang_scheduler import SchedulerClient, ServerError
from tests.support.installing import UV, run
from tests.support.servers import serve

RC0 = "sglang-0.5.3rc0"
PROMPT = [5, 0, 7]
CALLS = {
    "Generate": {
        "request_id": "g",
        "tokenized": {"input_ids": PROMPT},
        "sampling_params": {"top_k": 1, "max_new_tokens": 3, "ignore_eos": True},
    },
    "Embed": {"request_id": "e", "tokenized": {"input_ids": PROMPT}},
    "HealthCheck": {"tokenized": {"input_ids": PROMPT}},
    "Abort": {"request_id": "unknown"},
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The command that runs upstream's code."""
    folder = tmp_path_factory.mktemp("sglang")
    flags = "--quiet", "--no-deps", "--python", sys.executable, "--target", folder
    run(UV, "pip", "install", *flags, "sglang==0.5.3rc0")
    return sys.executable, Path(__file__).with_name("upstream_rc0.py"), folder


@contextlib.contextmanager
def servicer(release, state):
    with subprocess.Popen([*release, "serve", state], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def mended(release):
    with servicer(release, "mended") as address:
        yield address


def declarations(file):
    """Everything that a file declares, without regard to order."""

    def walk(scope, message):
        yield scope, message.name, *(oneof.name for oneof in message.oneof_decl)
        for field in message.field:
            field.ClearField("json_name")
            yield scope, message.name, str(field)
        yield from ((scope, message.name, str(enum)) for enum in message.enum_type)
        for nested in message.nested_type:
            yield from walk(message.name, nested)

    found = {each for message in file.message_type for each in walk(file.package, message)}
    return found | {(s.name, str(rpc)) for s in file.service for rpc in s.method}


def test_the_schema_is_upstreams(release):
    theirs = FileDescriptorProto.FromString(bytes.fromhex(run(*release, "schema")))
    data = (files("sglang_scheduler.proto.sglang_0_5_3rc0") / "descriptors.binpb").read_bytes()
    ours = FileDescriptorSet.FromString(data).file[-1]
    assert declarations(ours) == declarations(theirs)
    assert (ours.name, ours.syntax) == (theirs.name, theirs.syntax)
    assert len(declarations(theirs)) > 150


def answers(release, address):
    return json.loads(run(*release, "call", address, json.dumps(CALLS)))


def shape(reply):
    """The fields that are set, with the values that depend on neither the model nor the clock."""
    kept = ("request_id", "completion_tokens", "http_status_code", "code", "healthy", "success")
    return {
        name: shape(value) if isinstance(value, dict) else value if name in kept else None
        for name, value in reply.items()
        if name not in ("token_id", "generation_time")
    }


def shapes(replies):
    return {name: list(map(shape, each)) for name, each in replies.items()}


def test_upstreams_stubs_get_from_our_server_what_the_mended_servicer_sends(release, mended):
    with serve(protocol=RC0) as server, serve() as superset:
        replies = answers(release, server.address)
        with SchedulerClient(superset.address) as client:
            expected = client.generate(PROMPT, temperature=0, max_new_tokens=3, ignore_eos=True)
    assert shapes(replies)["Generate"] == shapes(answers(release, mended))["Generate"]
    *chunks, last = replies["Generate"]
    ids = [*(each["chunk"]["token_id"] for each in chunks), *last["complete"]["output_ids"]]
    assert ids == expected.completions[0].token_ids


def test_with_exact_quirks_our_server_fails_as_the_release_does(release):
    with serve(protocol=RC0, exact_quirks=True) as server, servicer(release, "as-released") as real:
        ours, theirs = answers(release, server.address), answers(release, real)
        with SchedulerClient(real) as client, pytest.raises(ServerError, match="lora_path"):
            client.generate(PROMPT)
    assert shapes(ours) == shapes(theirs)
    assert "error" in theirs["Generate"][0] and "error" in theirs["Embed"][0]


@pytest.mark.parametrize(
    ("options", "ids", "ending"),
    [
        ({"max_new_tokens": 0}, [], ("length", None)),
        ({"max_new_tokens": 1}, [5], ("length", None)),
        ({"min_new_tokens": 2, "ignore_eos": True}, [*PROMPT, 1, 2, 1, 100], ("length", None)),
        ({"stop_token_ids": [7]}, PROMPT, ("stop", 7)),
    ],
)
def test_our_python_client_reads_the_servicer(mended, options, ids, ending):
    options = {"temperature": 0, "max_new_tokens": 7} | options
    with SchedulerClient(mended) as client:
        assert client.protocol() == RC0 and client.health()
        results = client.generate(PROMPT, **options), client.stream(PROMPT, **options).result()
    for result in results:
        (sample,) = result.completions
        assert (sample.token_ids, (sample.finish_reason, sample.matched_stop)) == (ids, ending)
        assert result.usage.prompt_tokens == len(PROMPT)


@pytest.mark.parametrize("n", [1, 3])
def test_the_servicers_error_for_our_abort_is_a_finish_reason(mended, n):
    name = f"wait{n}"
    with SchedulerClient(mended) as client, client.stream(PROMPT, n=n, request_id=name) as events:
        assert {next(events).index for _ in range(n)} == set(range(n))
        assert client.abort(name) and not client.abort("unknown")
        assert [each.finish_reason for each in events.result().completions] == ["abort"] * n


def test_our_go_client_reads_the_servicer(mended, go_program):
    flags = "-ids=5,0,7", "-n=1", "-temperature=0", "-max-new-tokens=7", "-no-logprobs", "-json"
    result = json.loads(run(go_program("examples/generate"), f"-target={mended}", *flags))
    (sample,) = result["completions"]
    assert (sample["token_ids"], sample["finish_reason"]) == ([*PROMPT, 1, 0, 0, 100], "length")
