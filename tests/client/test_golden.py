"""The cases of tests/golden, which the Go client must pass too."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang_0_5_3rc0 import sglang_scheduler_pb2 as rc0
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as api_v1
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as vllm_native
from tests.support.outcomes import message_types, outcome_of
from tests.support.paths import ROOT

GOLDEN = json.loads((ROOT / "tests/golden/streams.json").read_text("utf-8"))
SCHEMAS = {
    "sglang": pb,
    "sglang-0.5.3rc0": rc0,
    "sglang-api-v1": api_v1,
    "vllm-native": vllm_native,
}
METHODS = dict.fromkeys(("generate", "stream", "score"), "Generate") | {
    "embed": "Embed",
    "health": "HealthCheck",
    "model_info": "GetModelInfo",
    "kv_events": "SubscribeKvEvents",
}


def matches(request, part):
    merged = type(request)()
    merged.CopyFrom(request)
    merged.MergeFrom(ParseDict(part, type(request)()))
    return merged == request


class Player(grpc.GenericRpcHandler):
    """Answers as one case says. On the wire, a unary reply is a stream of one."""

    def __init__(self, case):
        self.case, self.requests = case, []
        self.schema, self.method = SCHEMAS[case.get("protocol", "sglang")], METHODS[case["call"]]
        if self.schema is vllm_native and case["call"] == "stream":
            self.method = "GenerateStream"
        self.request_type, self.reply_type = message_types(self.schema, self.method)
        self.answers = case.get("answers", {})
        if "extensions" in case:
            self.answers = {"GetServerInfo": {"scheduler_info": {"extensions": case["extensions"]}}}

    def service(self, handler_call_details):
        name = handler_call_details.method.rpartition("/")[2]
        if name == self.method:
            return grpc.unary_stream_rpc_method_handler(self.play, self.request_type.FromString)
        if name in self.answers:
            reply = ParseDict(self.answers[name], message_types(self.schema, name)[1]())
            return grpc.unary_unary_rpc_method_handler(lambda *_: reply.SerializeToString())
        return None

    def play(self, request, context):
        for name in {"request_id", "rid"} & set(request.DESCRIPTOR.fields_by_name):
            request.ClearField(name)
        self.requests.append(request)
        scripts = self.case.get("calls", [self.case])
        script = next(each for each in scripts if matches(request, each.get("when", {})))
        for reply in script["replies"]:
            yield ParseDict(reply, self.reply_type()).SerializeToString()
        if status := script.get("status"):
            context.abort(grpc.StatusCode[status["code"]], status["message"])


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_the_client_gives_the_expected_outcome(case, connect, request):
    assert GOLDEN["version"] == 2
    player = Player(case)
    server = grpc.server(ThreadPoolExecutor(2), handlers=[player])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    client = connect(address, protocol=case.get("protocol"))
    server.start()
    request.addfinalizer(lambda: server.stop(None).wait())

    expected = {key: case[key] for key in ("events", "result", "error") if key in case}
    assert outcome_of(client, case) == expected
    if "request" in case:
        assert player.requests == [ParseDict(case["request"], player.request_type())]
