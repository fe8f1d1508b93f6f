"""Any script file is followed or refused by line, and any upload is read or refused."""

import dataclasses
import json
import re

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.backend import InputError
from sglang_ref_server.checkpoint import safetensors_stream
from sglang_ref_server.config import StartupError
from sglang_ref_server.worker.scripting.file import read_script
from sglang_scheduler import AdminClient, Rule
from sglang_scheduler.proto.admin import admin_pb2, admin_pb2_grpc
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as rpc
from tests.fuzz.messages import CONTEXT, JSON, TOKEN, WORD, requests
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.thorough

FEW = st.integers(0, 4)
TOKENS = st.lists(TOKEN, min_size=1, max_size=6)


def maybe(**strategies):
    return st.fixed_dictionaries({}, optional=strategies)


def one(**strategies):
    return st.one_of(st.just({}), *(st.fixed_dictionaries({k: v}) for k, v in strategies.items()))


RULE = st.tuples(
    one(prompt_contains=WORD, prompt_ids_prefix=TOKENS, nth=st.integers(1, 2), times=st.just(1)),
    maybe(prompt_regex=st.just(r"\w|^$"), probability=st.floats(0.5, 1)),
    one(text=WORD | st.lists(WORD, min_size=1), tokens=TOKENS | st.lists(TOKENS, min_size=1))
    | maybe(reasoning=st.just("Hm."), tool_calls=st.just([{"name": "f"}])),
    maybe(logprobs=st.lists(st.floats(-99, 0), min_size=1), load=st.just({"running": 9})),
    maybe(chunks=st.lists(FEW, max_size=5), interleave=st.lists(FEW, max_size=6)),
    one(repeat_index=FEW, unknown_index=FEW, stall_after_tokens=FEW, chunk_delay_s=st.just(1e-4)),
    one(cut_after_tokens=FEW, drop_after_tokens=FEW, error=st.just(503))
    | st.fixed_dictionaries({"status": st.just("DATA_LOSS"), "fail_after_tokens": FEW}),
).map(lambda parts: {key: value for part in parts for key, value in part.items()})
WILD_RULE = st.dictionaries(st.sampled_from([f.name for f in dataclasses.fields(Rule)]), JSON)


@st.composite
def mutated(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        piece = st.binary(max_size=3) | st.sampled_from([b'"', b"{", b"]", b"\r", b"\\ud800", b"-"])
        data[start : start + draw(FEW)] = draw(piece)
    return bytes(data)


SCRIPT = st.builds(
    lambda rules, encoding: json.dumps({"version": 1, "rules": rules}, indent=1).encode(encoding),
    st.lists(RULE | WILD_RULE, max_size=3),
    st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"]),
)


@settings(max_examples=100)
@given(data=mutated(SCRIPT) | st.binary())
def test_a_file_gives_rules_or_names_its_bad_line(tmp_path, data):
    (path := tmp_path / "script.json").write_bytes(data)
    try:
        read_script(str(path), 1 << 20, (rules := []).append)
    except StartupError as error:
        found = re.fullmatch(r"--script \S+(, line (\d+): .+| is not UTF-8 .+)", str(error))
        assert found, error
        assert int(found[2] or 1) <= data.count(b"\n") + data.count(b"\r") + 1
    else:
        text = data.decode(json.detect_encoding(data)).removeprefix("\ufeff")
        entries = [{k: v for k, v in e.items() if v is not None} for e in json.loads(text)["rules"]]
        assert rules == [Rule(**entry) for entry in entries]


@pytest.fixture(scope="module")
def sim():
    with (
        serve("sim", enable_admin=True, context_length=CONTEXT) as server,
        AdminClient(server.address) as admin,
        grpc.insecure_channel(server.address) as channel,
    ):
        yield server.address, admin, admin_pb2_grpc.AdminStub(channel)


@settings(max_examples=40)
@given(rules=st.lists(RULE, min_size=1, max_size=3), request=requests(pb.GenerateRequest, 1))
def test_a_scripted_call_ends_and_is_journaled_once(sim, rules, request):
    address, admin, stub = sim
    admin.reset()
    admin.script(*(Rule(**rule) for rule in rules))

    def ended():
        admin.release_stalls()
        calls = stub.ReadJournal(admin_pb2.ReadJournalRequest(arrived=1), timeout=30).calls
        return calls[0].outcome not in ("running", "stalled") and calls

    # Its own connection, since a rule may drop it.
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = rpc.SglangSchedulerStub(channel).Generate(request, timeout=30)
        (entry,) = eventually(ended, 20)
        try:
            replies = list(call)
        except grpc.RpcError:
            replies = []
        assert call.code().name not in ("INTERNAL", "UNKNOWN", "DEADLINE_EXCEEDED"), call.details()
    assert entry.outcome in ("finished", "fault", "error")
    if entry.outcome == "finished":
        completes = sum(reply.HasField("complete") for reply in replies)
        assert completes == (request.sampling_params.n or 1)
    eventually(lambda: not stub.GetState(admin_pb2.GetStateRequest()).used_pages, 10)


@st.composite
def safetensors(draw):
    header, body = {}, b""
    for name in draw(st.lists(WORD, max_size=3, unique=True)):
        rows, start = draw(st.integers(1, 3)), len(body)
        body += draw(st.binary(min_size=4 * rows, max_size=4 * rows))
        header[name] = {"dtype": "F16", "shape": [rows, 2], "data_offsets": [start, len(body)]}
        if draw(FEW) == 4:
            header[name][draw(st.sampled_from(list(header[name])))] = draw(JSON)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def read(data, step):
    def admit(name, shape, size):
        if size > 1 << 20:
            raise InputError("too large")

    reader = safetensors_stream.Reader(admit)
    try:
        for start in range(0, len(data), step):
            reader.feed(data[start : start + step])
        return {name: bytes(tensor.data) for name, tensor in reader.finish().items()}
    except InputError as error:
        return str(error)


@settings(max_examples=100)
@given(data=mutated(safetensors()) | st.binary(), step=st.integers(1, 9))
def test_an_upload_reads_the_same_however_it_is_cut(data, step):
    whole = read(data, len(data) + 1)
    assert read(data, step) == whole
    assert isinstance(whole, str) or all(values in data for values in whole.values())
