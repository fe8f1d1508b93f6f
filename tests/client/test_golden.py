"""The cases of tests/golden, which the Go client must pass too."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.outcomes import outcome_of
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


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_the_client_gives_the_expected_outcome(case, connect, request):
    assert GOLDEN["version"] == 1
    player = Player(case)
    server = grpc.server(ThreadPoolExecutor(2), handlers=[player])
    client = connect(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    request.addfinalizer(lambda: server.stop(None).wait())

    expected = {key: case[key] for key in ("events", "result", "error") if key in case}
    assert outcome_of(client, case) == expected
    if "request" in case:
        assert player.requests == [ParseDict(case["request"], player.request_type())]
