"""The cases of tests/golden, which the Go client must pass too."""

import inspect
import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from sglang_scheduler import errors, info
from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.types import Completion
from tests.support.blocking import Blocking
from tests.support.paths import ROOT

GOLDEN = json.loads((ROOT / "tests/golden/streams.json").read_text("utf-8"))
GENERATE = ("Generate", pb.GenerateRequest, pb.GenerateResponse)
RPCS = {
    "generate": GENERATE,
    "stream": GENERATE,
    "score": GENERATE,
    "embed": ("Embed", pb.EmbedRequest, pb.EmbedResponse),
    "health": ("HealthCheck", pb.HealthCheckRequest, pb.HealthCheckResponse),
    "model_info": ("GetModelInfo", pb.GetModelInfoRequest, pb.GetModelInfoResponse),
    "kv_events": ("SubscribeKvEvents", common.SubscribeKvEventsRequest, common.KvEventBatch),
}


class Player(grpc.GenericRpcHandler):
    """Answers as one case says. On the wire, a unary reply is a stream of one."""

    def __init__(self, case):
        self.case, self.requests = case, []
        self.method, self.request_type, self.reply_type = RPCS[case["call"]]

    def service(self, handler_call_details):
        name = handler_call_details.method.rpartition("/")[2]
        if name == self.method:
            return grpc.unary_stream_rpc_method_handler(self.play, self.request_type.FromString)
        if name == "GetServerInfo" and "extensions" in self.case:
            reply = pb.GetServerInfoResponse()
            reply.scheduler_info["extensions"] = self.case["extensions"]
            return grpc.unary_unary_rpc_method_handler(lambda *_: reply.SerializeToString())
        return None

    def play(self, request, context):
        if hasattr(request, "request_id"):
            request.request_id = ""
        self.requests.append(request)
        for reply in self.case["replies"]:
            yield ParseDict(reply, self.reply_type()).SerializeToString()
        if status := self.case.get("status"):
            context.abort(grpc.StatusCode[status["code"]], status["message"])


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if each not in (None, "", [])}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return "-Infinity" if value == -math.inf else value


def describe_token(token):
    rows = {name: list(getattr(token, name, {}).items()) for name in ("top", "requested")}
    return {"token_id": token.token_id, "logprob": token.logprob, **rows}


def describe_result(result):
    completions = [
        {
            "token_ids": each.token_ids,
            "finish_reason": each.finish_reason,
            "matched_stop": each.matched_stop,
            "logprobs": list(map(describe_token, each.logprobs)),
            "next_token_logprobs": list(each.next_token_logprobs.items()),
            "reasoning_tokens": each.reasoning_tokens or None,
            "hidden_states": each.hidden_states,
        }
        for each in result.completions
    ]
    return {
        "completions": completions,
        "prompt_logprobs": list(map(describe_token, result.prompt_logprobs)),
        "usage": pick(result.usage, "prompt_tokens", "cached_tokens", "completion_tokens"),
    }


def describe_change(change):
    if isinstance(change, info.BlockStored):
        parent = None if change.parent_hash is None else str(change.parent_hash)
        return {"stored": str(change.block_hash), "parent": parent, "token_ids": change.token_ids}
    is_removal = isinstance(change, info.BlockRemoved)
    return {"removed": str(change.block_hash)} if is_removal else "cleared"


def describe_error(error):
    if isinstance(error, errors.ServerError):
        fields = {"kind": "server", "code": error.code.name, "message": error.message}
        if isinstance(error, errors.ContextLengthError):
            fields |= {"kind": "context_length", **pick(error, "prompt_tokens", "limit")}
        return fields
    if isinstance(error, errors.IncompleteStreamError):
        return {"kind": "incomplete", "partial": describe_result(error.partial)}
    kinds = {errors.ProtocolError: "protocol", errors.UnsupportedError: "unsupported"}
    return {"kind": kinds.get(type(error), repr(error))}


def pick(value, *names):
    return {name: getattr(value, name) for name in names}


def perform(client, call, options, events):
    ids = options.pop("input_ids", None)
    if call == "generate":
        return describe_result(client.generate(ids, decode=False, **options))
    if call == "stream":
        with client.stream(ids, **options) as stream:
            for event in stream:
                ended = isinstance(event, Completion)
                events.append([event.index, event.finish_reason if ended else event.token_ids])
            return describe_result(stream.result())
    if call == "score":
        score = client.score(ids, options["continuation"])
        tokens = [[each.token_id, each.logprob] for each in score.tokens]
        return {"tokens": tokens, **pick(score, "logprob", "is_greedy")}
    if call == "embed":
        return client.embed(ids, **options)
    if call == "health":
        return pick(client.health(), "healthy", "message")
    if call == "model_info":
        names = ("model_path", "vocab_size", "max_context_length", "eos_token_ids", "bos_token_id")
        return pick(client.model_info(), *names)
    batches = client.kv_events(**options)
    for batch in Blocking(batches, client._loop) if inspect.isasyncgen(batches) else batches:
        changes = list(map(describe_change, batch.events))
        events.append({"sequence": batch.sequence_number, "changes": changes})
    return None


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_the_client_gives_the_expected_outcome(case, connect, request):
    assert GOLDEN["version"] == 1
    player = Player(case)
    server = grpc.server(ThreadPoolExecutor(2), handlers=[player])
    client = connect(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    request.addfinalizer(lambda: server.stop(None).wait())

    outcome = {"events": []}
    try:
        outcome["result"] = perform(client, case["call"], {**case["arguments"]}, outcome["events"])
    except errors.SchedulerError as error:
        outcome["error"] = describe_error(error)

    assert plain(outcome) == {k: case[k] for k in ("events", "result", "error") if k in case}
    if "request" in case:
        assert player.requests == [ParseDict(case["request"], player.request_type())]
