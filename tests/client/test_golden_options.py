"""The table of tests/golden/options.json, which the Go client must pass too."""

import base64
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from sglang_scheduler import SchedulerClient
from sglang_scheduler.errors import ServerError, UnsupportedError
from sglang_scheduler.options import GenerateOptions
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as superset
from sglang_scheduler.proto.sglang_0_5_3rc0 import sglang_scheduler_pb2 as rc0
from sglang_scheduler.proto.sglang_0_5_3rc2 import sglang_scheduler_pb2 as rc2
from sglang_scheduler.proto.sglang_0_5_6 import sglang_scheduler_pb2 as old
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as api_v1
from sglang_scheduler.proto.sglang_smg import sglang_scheduler_pb2 as smg
from sglang_scheduler.proto.vllm import vllm_engine_pb2 as vllm
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as vllm_native
from tests.support.fake_http import FakeHttp
from tests.support.fake_scheduler import WAIT_S, tokenizer_pieces, zipped
from tests.support.outcomes import message_types
from tests.support.paths import ROOT

GOLDEN = ROOT / "tests/golden"
TABLE = json.loads((GOLDEN / "options.json").read_text("utf-8"))
ROWS = [row for row in TABLE["rows"] if row.get("only", "python") == "python"]
# Each request is read with its own revision's schema, so a field that the revision lacks is seen.
SCHEMAS = {
    "sglang": superset,
    "sglang-smg": smg,
    "sglang-0.5.6": old,
    "sglang-0.5.3rc2": rc2,
    "sglang-0.5.3rc0": rc0,
    "vllm": vllm,
    "sglang-api-v1": api_v1,
    "vllm-native": vllm_native,
}


def protocol_of(server):
    return server.partition("/")[0]


def look_up(entries, server):
    """The entry that names the server, or else its protocol, or else "*"."""
    names = (server, protocol_of(server), "*")
    return next(entries[key] for name in names for key in entries if name in key.split())


def patched(base, changes):
    """A null stays in the result, where it means unset."""
    return base | {
        key: patched(base[key], value) if isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


class Mock(grpc.GenericRpcHandler):
    """One of the table's servers. It notes each call, and fails it unless told to reply."""

    def __init__(self, name, folder):
        self.model, self.folder = look_up(TABLE["models"], name), folder
        if "folder" in self.model:
            (folder / "config.json").write_text(json.dumps(self.model["folder"]))
        self.schema, self.info = SCHEMAS.get(protocol_of(name)), TABLE["servers"][name]
        self.name, self.calls, self.replies = name, [], False

    def service(self, handler_call_details):
        method = handler_call_details.method.rpartition("/")[2]
        if method in ("Generate", "GenerateStream"):
            parse = self.schema.GenerateRequest.FromString
            return grpc.unary_stream_rpc_method_handler(self.generate, parse)
        if method == "GetServerInfo" and self.info is not None:
            reply = ParseDict(
                self.info, message_types(self.schema, method)[1]()
            ).SerializeToString()
            return grpc.unary_unary_rpc_method_handler(lambda *_: reply)
        if method == "GetModelInfo" and "info" in self.model:
            path = {"model_id" if self.schema is vllm_native else "model_path": str(self.folder)}
            info = message_types(self.schema, method)[1](**path)
            reply = ParseDict(self.model["info"], info).SerializeToString()
            return grpc.unary_unary_rpc_method_handler(lambda *_: reply)
        if method == "GetTokenizer" and "archive" in self.model:
            pieces = tokenizer_pieces(zipped({"config.json": json.dumps(self.model["archive"])}))
            replies = [piece.SerializeToString() for piece in pieces]
            return grpc.unary_stream_rpc_method_handler(lambda *_: iter(replies))
        return None

    def generate(self, request, context):
        has_deadline = context.time_remaining() < 86_400
        self.calls.append((request, dict(context.invocation_metadata()), has_deadline))
        self.all_arrived.wait(
            WAIT_S
        )  # The first failure would cancel the calls that are on their way.
        if not self.replies:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the request has arrived")
        is_older = self.schema in (
            smg,
            old,
            rc2,
        )  # The table's replies are in the superset's terms.
        _, kind = message_types(superset if is_older else self.schema, "Generate")
        for reply in look_up(TABLE["replies"], self.name):
            yield ParseDict(reply, kind()).SerializeToString()

    def start(self, stack):
        server = grpc.server(ThreadPoolExecutor(2), handlers=[self])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        stack.callback(lambda: server.stop(None).wait())
        return address

    def id_of(self, request):
        return request.rid.one if self.schema is api_v1 else request.request_id

    def expected(self, fields, request_id):
        named = (
            {"rid": {"one": request_id}} if self.schema is api_v1 else {"request_id": request_id}
        )
        return ParseDict(named | fields, self.schema.GenerateRequest())


class HttpMock(Mock):
    def start(self, stack):
        routes = {"/generate": self.generate, "/server_info": self.info, "/v1/models": {"data": []}}
        routes["/model_info"] = {"model_path": str(self.folder), **self.model["info"]}
        return stack.enter_context(FakeHttp(routes)).url

    def generate(self, exchange):
        headers = {name.lower(): value for name, value in exchange.headers.items()}
        self.calls.append((exchange.body, headers, None))  # HTTP carries no deadline.
        self.all_arrived.wait(WAIT_S)
        if self.replies:
            exchange.frames(*look_up(TABLE["replies"], self.name))
        else:
            exchange.reply({"error": "the request has arrived"}, 400)

    def id_of(self, request):
        return request["rid"]

    def expected(self, fields, request_id):
        return {"rid": request_id} | {k: v for k, v in fields.items() if v is not None}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Each server's mock, and a client for it."""
    with contextlib.ExitStack() as stack:
        started = {}
        for name in TABLE["servers"]:
            kind = Mock if protocol_of(name) in SCHEMAS else HttpMock
            mock = kind(name, tmp_path_factory.mktemp("model"))
            address, tokenizer = mock.start(stack), GOLDEN / "tokenizer.json"
            client = SchedulerClient(address, protocol=protocol_of(name), tokenizer=tokenizer)
            started[name] = mock, stack.enter_context(client)
        yield started


def keywords(row):
    options = {"decode": True} | row["options"]
    if "logit_bias" in options:
        options["logit_bias"] = {int(key): bias for key, bias in options["logit_bias"].items()}
    if "images" in options:
        options["images"] = [e.get("url") or base64.b64decode(e["data"]) for e in options["images"]]
    return options


def generate(client, row):
    with client.stream(row.get("prompt", TABLE["prompt"]), **keywords(row)) as stream:
        result = stream.result()
    (sample,) = result.completions
    return {
        "token_ids": sample.token_ids,
        "text": sample.text,
        "top": [list(token.top) for token in sample.logprobs],
        "prompt_logprobs": [token.logprob for token in result.prompt_logprobs],
    }


def check(server, mock, client, row):
    want = look_up(row["outcomes"], server)
    want = want.get("python", want)
    mock.calls, mock.replies = [], "result" in want
    sent = want.get("sent", [])
    sent = sent if isinstance(sent, list) else [sent]
    mock.all_arrived = threading.Barrier(len(sent) or 1)
    if "refused" in want:
        with pytest.raises(UnsupportedError, match=rf"\b{want['refused']}\b") as refusal:
            generate(client, row)
        assert protocol_of(server) in str(refusal.value)
    elif "invalid" in want:
        with pytest.raises((TypeError, ValueError), match=rf"\b{want['invalid']}\b"):
            generate(client, row)
    elif "result" in want:
        got = generate(client, row)
        assert {key: got[key] for key in want["result"]} == want["result"]
    else:
        with pytest.raises(ServerError, match="the request has arrived"):
            generate(client, row)

    assert len(mock.calls) == len(sent)
    for _, headers, has_deadline in mock.calls:
        assert headers.items() >= want.get("headers", {}).items()
        assert has_deadline in (want.get("deadline", False), None)
    arrived = [request for request, *_ in mock.calls]
    for changes in sent:
        # The request's own id is not empty, and no call has a shorter one.
        request_id = min((mock.id_of(each) for each, *_ in mock.calls), key=len)
        assert request_id
        for key in ("request_id", "rid"):
            if isinstance(changes.get(key), str):
                changes = changes | {key: changes[key].replace("ID", request_id)}
        expected = mock.expected(patched(look_up(TABLE["defaults"], server), changes), request_id)
        assert expected in arrived
        arrived.remove(expected)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])
def test_an_option_has_the_tables_outcome_on_every_server(row, servers):
    for name, (mock, client) in servers.items():
        print("server:", name)  # A failure's captured output then ends with the server at fault.
        check(name, mock, client, row)


def test_every_option_has_a_row():
    assert TABLE["version"] == 3
    assert {name for row in ROWS for name in row["options"]} == set(GenerateOptions.__annotations__)


def test_every_protocol_has_a_server():
    with pytest.raises(ValueError, match="one of") as refusal:
        SchedulerClient("127.0.0.1:0", protocol="?")
    *protocols, _ = str(refusal.value).partition("one of ")[2].split(", ")
    assert set(protocols) == set(map(protocol_of, TABLE["servers"]))


def test_a_row_names_each_server_at_most_once_and_no_other():
    for row in TABLE["rows"]:
        names = " ".join(row["outcomes"]).split()
        assert sorted(names) == sorted(set(names) & {"*", *TABLE["servers"]}), row["name"]
