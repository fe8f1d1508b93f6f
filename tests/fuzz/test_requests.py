"""Any request gets a valid answer or a refusal that names a field, and leaves no page held."""

import collections
import contextlib
import importlib
import math
import re
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.engine.events import NO_TOKEN_LEFT
from sglang_scheduler.proto.admin import admin_pb2, admin_pb2_grpc
from tests.fuzz.messages import CONTEXT, VOCAB_SIZE, requests
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.thorough

# The schema, and what a streamed complete holds.
PROTOCOLS = {
    "sglang": ("sglang.sglang_scheduler_pb2", "whole"),
    "sglang-smg": ("sglang_smg.sglang_scheduler_pb2", "repeated"),
    "sglang-0.5.6": ("sglang_0_5_6.sglang_scheduler_pb2", "withheld"),
    "sglang-0.5.3rc2": ("sglang_0_5_3rc2.sglang_scheduler_pb2", "withheld"),
    "sglang-0.5.3rc0": ("sglang_0_5_3rc0.sglang_scheduler_pb2", "withheld"),
    "vllm": ("vllm.vllm_engine_pb2", "repeated"),
}
ABORTS = ("abort", 4)  # 0.5.3rc0 has an enum for the reason.
SERVERS = [
    pytest.param(
        f"{model} {name}", marks=[pytest.mark.slow] * (model == "tiny" and name != "sglang")
    )
    for model in ("sim", "tiny")
    for name in PROTOCOLS
]


@contextlib.contextmanager
def target(model, protocol, rpc):
    schema, ending = PROTOCOLS[protocol]
    module = importlib.import_module(f"sglang_scheduler.proto.{schema}")
    (service,) = module.DESCRIPTOR.services_by_name.values()
    method = service.methods_by_name[rpc]
    kind, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    # SGLang keeps back part of its context. With this one, its longest prompt is the others' too.
    is_sglang = protocol.startswith("sglang-")
    context, max_length = (CONTEXT + 6, CONTEXT + 4) if is_sglang else (CONTEXT, CONTEXT)
    flags = {"context_length": context, "max_total_tokens": 128, "page_size": 4}
    flags |= {"threads": 1} if model == "tiny" else {}
    flags |= {"protocol": protocol, "enable_admin": True, "is_embedding": rpc == "Embed"}
    flags |= {"enable_return_routed_experts": model == "sim" and rpc == "Generate"}
    with serve(model, **flags) as server, grpc.insecure_channel(server.address) as channel:
        admin = admin_pb2_grpc.AdminStub(channel)
        # On the wire, a unary reply is a stream of one.
        package = "vllm.grpc.engine" if protocol == "vllm" else "sglang.grpc.scheduler"
        path = f"/{package}.{service.name}/{rpc}"
        yield SimpleNamespace(
            call=channel.unary_stream(path, kind.SerializeToString, reply.FromString),
            state=lambda: admin.GetState(admin_pb2.GetStateRequest()),
            requests=requests(kind),
            protocol=protocol,
            ending=ending,
            max_length=max_length,
            accepted=(accepted := collections.Counter()),
        )
    assert accepted[True] >= accepted.total() / 5, "too few requests got past the checks"


@pytest.fixture(params=SERVERS)
def generator(request):
    with target(*request.param.split(), "Generate") as served:
        yield served


@pytest.fixture(params=SERVERS)
def embedder(request):
    with target(*request.param.split(), "Embed") as served:
        yield served


def check_refusal(request, text):
    field = re.match(r"\w+(?=[^:]*: )", text)
    names = {*request.DESCRIPTOR.fields_by_name, *request.DESCRIPTOR.oneofs_by_name}
    is_named = field and field[0] in names
    assert is_named or NO_TOKEN_LEFT in text, text


def answer(served, request):
    """The messages, or None after a proper refusal."""
    call, replies = served.call(request, timeout=60), []
    with contextlib.suppress(grpc.RpcError):
        replies.extend(call)
    if call.code() is not grpc.StatusCode.OK:
        if call.code() is grpc.StatusCode.FAILED_PRECONDITION:
            assert NO_TOKEN_LEFT in call.details(), call.details()
        else:
            assert call.code() is grpc.StatusCode.INVALID_ARGUMENT, call.details()
            assert served.ending != "withheld", "these revisions refuse in a message"
            assert not replies
            check_refusal(request, call.details())
        return None
    last = replies[-1]
    if "error" in last.DESCRIPTOR.fields_by_name and last.HasField("error"):
        assert served.ending == "withheld" and len(replies) == 1
        return check_refusal(request, last.error.message)
    if served.ending == "withheld" and getattr(last.complete, "finish_reason", "") in ABORTS:
        return None
    return replies


def judge(served, request, check):
    if replies := answer(served, request):
        check(served, request, replies)
    served.accepted[bool(replies)] += 1
    eventually(lambda: not ((s := served.state()).used_pages or s.running or s.waiting), 10)


def check_stream(served, request, replies):
    params, streamed, ended = request.sampling_params, collections.defaultdict(list), {}
    is_numbered = request.stream or served.protocol in ("sglang", "vllm")
    for reply in replies:
        kind = reply.WhichOneof("response")
        assert kind == "complete" or (kind == "chunk" and request.stream)
        body = getattr(reply, kind)
        index = body.index if is_numbered else len(ended)
        assert index not in ended and (is_numbered or body.index == 0)
        ids = list(body.token_ids if kind == "chunk" else body.output_ids)
        assert all(0 <= each < VOCAB_SIZE for each in ids)
        assert all(each <= 1e-5 for each in body.output_logprobs.token_logprobs)  # And not NaN.
        if kind == "chunk":
            streamed[index] += ids
        elif not request.stream or served.ending == "withheld":
            ended[index] = body, streamed[index] + ids
        else:
            start = 0 if served.ending == "whole" else len(streamed[index]) - len(ids)
            assert ids == streamed[index][start:]
            ended[index] = body, streamed[index]
    assert sorted(ended) == list(range(params.n or 1)) and set(streamed) <= set(ended)

    name = "max_tokens" if served.protocol == "vllm" else "max_new_tokens"
    limit = getattr(params, name) if params.HasField(name) else served.max_length
    limit = limit or (128 if served.protocol == "sglang-0.5.3rc2" else 0)
    for complete, ids in ended.values():
        most = min(limit, served.max_length - complete.prompt_tokens)
        assert complete.finish_reason in ("stop", "length")
        assert len(ids) == most if complete.finish_reason == "length" else len(ids) <= most
        assert served.protocol == "vllm" or complete.completion_tokens == len(ids)
        assert complete.cached_tokens <= complete.prompt_tokens


def check_first_revisions_stream(served, request, replies):
    *chunks, last = replies
    assert all(each.chunk.completion_tokens == 1 for each in chunks)
    assert len(last.complete.output_ids) == 1 and last.complete.finish_reason == last.complete.STOP
    ids = [*(each.chunk.token_id for each in chunks), *last.complete.output_ids]
    assert all(0 <= each < VOCAB_SIZE for each in ids)
    room = served.max_length - len(request.tokenized.input_ids)
    assert len(ids) <= min(request.sampling_params.max_new_tokens or 128, room)


def check_vector(served, request, replies):
    (reply,) = replies
    body = reply.complete if served.ending == "withheld" else reply
    assert len(body.embedding) == body.embedding_dim > 0
    assert all(map(math.isfinite, body.embedding))
    assert body.prompt_tokens == len(request.tokenized.input_ids)


@settings(max_examples=50)
@given(data=st.data())
def test_generate(generator, data):
    is_first = generator.protocol == "sglang-0.5.3rc0"
    check = check_first_revisions_stream if is_first else check_stream
    judge(generator, data.draw(generator.requests), check)


@settings(max_examples=10)
@given(data=st.data())
def test_embed(embedder, data):
    judge(embedder, data.draw(embedder.requests), check_vector)
