"""The recordings are whole and hold no path, and the tools that keep them so work."""

import dataclasses
import re

import pytest

from sglang_scheduler._recording.call import Call
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support import http_recording, recorded_engines, recorder
from tests.support.http_setups import SETUPS
from tests.support.recorded_differences import differences, fields_of
from tests.support.recorded_engines import ENGINES, table

ENGINE = ENGINES["sglang-0.5.9"]
SERVICE = "/sglang.grpc.scheduler.SglangScheduler"
# This looks at the bytes themselves, so it shares no blind spot with the scrubbing.
MACHINE_PATH = re.compile(rb"/(home|Users|root|tmp|var|opt|usr|work|build|snapshots|\.cache)/")
each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def paths_in(call):
    texts = [call.details.encode(), repr(call.trailers).encode(), *call.requests, *call.replies]
    return [text for text in texts if MACHINE_PATH.search(text)]


def call_of(method, *replies, case="a", **fields):
    data = [reply.SerializeToString() for reply in replies]
    return Call(f"{SERVICE}/{method}", [b""], data, case=case, **fields)


def chunk(logprob=-1.0, **fields):
    logprobs = {"token_logprobs": [logprob]}
    return pb.GenerateResponse(chunk={"token_ids": [7], "output_logprobs": logprobs, **fields})


WITH_FIELD_15 = pb.GenerateResponse.FromString(chunk().SerializeToString() + b"\x78\x01")


@each_engine
def test_a_recording_holds_no_path_of_a_machine(engine):
    assert [call.case for call in engine.recorded() if paths_in(call)] == []


@each_engine
def test_a_recording_has_each_raw_request_and_no_case_that_is_gone(engine):
    rows = table("requests")["requests"]
    raw = {row["name"] for row in rows if engine.pick(row["sent"]) is not None}
    recorded = {call.case for call in engine.recorded()}
    assert recorded - {case["name"] for case in engine.cases()} == raw


def test_each_recording_has_an_engine_and_each_key_names_one():
    assert {path.stem for path in recorded_engines.FOLDER.glob("*.jsonl")} == set(ENGINES)
    keyed = [case["outcomes"] for case in table("cases")["cases"]]
    keyed += [row["sent"] for row in table("requests")["requests"]]
    assert {name for each in keyed for key in each for name in key.split()} <= {"*", *ENGINES}


def test_paths_are_scrubbed_from_every_kind_of_field():
    info = pb.GetServerInfoResponse(server_type="/opt/engine")
    info.sglang_version = "[12:30:59] 01234567-89ab-cdef-0123-456789abcdef:31"
    info.server_args.update({"model": "/root/m/x", "more": [{"log": "to /tmp/a b"}], "url": "a/b"})
    trace = 'File "/home/ann/lib/site-packages/sglang/io.py", line 3'
    call = call_of("GetServerInfo", info, details=trace, trailers=[("log", "/var/log/x")])
    assert len(paths_in(call)) == 3

    clean = recorder.scrubbed(ENGINE, call)

    assert paths_in(clean) == []
    assert clean.details == 'File "<path>/sglang/io.py", line 3'
    (reply,) = fields_of(ENGINE, clean)["replies"]
    assert reply["sglang_version"] == "[time] <host>"
    assert reply["server_args"] == {
        "model": "<path>",
        "more": [{"log": "to <path> b"}],
        "url": "a/b",
    }


@pytest.mark.parametrize(
    ("call", "path"),
    [
        (call_of("Generate", chunk(-1.0001)), None),
        (call_of("Generate", chunk(-1.01)), "replies[0].chunk.output_logprobs.token_logprobs[0]"),
        (call_of("Generate", chunk(cached_tokens=1)), "replies[0].chunk.cached_tokens"),
        (call_of("Generate", chunk(), chunk()), "replies"),
        (call_of("Generate", chunk(), status="ABORTED"), "status"),
        (call_of("Generate", chunk(), trailers=[("a", "b")]), "trailers.a"),
        (call_of("Generate", WITH_FIELD_15), "replies[0].bytes_in_unknown_fields"),
    ],
)
def test_the_comparison_names_the_field_that_differs(call, path):
    pair = (fields_of(ENGINE, each) for each in (call_of("Generate", chunk()), call))
    assert [line.partition(":")[0] for line in differences(*pair)] == ([path] if path else [])


def test_a_refresh_rewrites_only_the_cases_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded_engines, "FOLDER", tmp_path)
    info = call_of("GetServerInfo", pb.GetServerInfoResponse(uptime_seconds=1), case="info")
    later = call_of("GetServerInfo", pb.GetServerInfoResponse(uptime_seconds=9), case="info")
    stream = call_of("Generate", chunk())
    changed = dataclasses.replace(stream, status="INTERNAL")

    def refresh(*runs):
        recorder.refresh(ENGINE, iter(runs).__next__)
        return ENGINE.recorded()

    assert refresh([info, stream]) == [info, stream]
    assert refresh([later, call_of("Generate", chunk(-1.0001))]) == [info, stream]
    assert refresh([later, changed], [later, stream]) == [info, stream]
    assert refresh([later, changed], [later, changed]) == [info, changed]
    assert refresh([later]) == [info]


def test_an_http_refresh_keeps_what_only_rounding_has_changed(tmp_path):
    path = tmp_path / "http.jsonl"
    first = [{"name": name, "status": 200, "body": -0.5} for name in ("same", "changed", "gone")]
    second = [first[0] | {"body": -0.5001}, first[1] | {"body": -0.6}]

    http_recording.refresh(path, first)
    http_recording.refresh(path, second)

    assert http_recording.read(path) == [first[0], second[1]]
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(ValueError, match="has version 2, not 1"):
        http_recording.read(path)


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_an_http_recording_holds_nothing_of_its_machine_or_run(setup):
    assert http_recording.read(setup.path)
    assert not MACHINE_PATH.findall(setup.path.read_bytes())
    assert not re.findall(r"[0-9a-f]{24}|\d{10}", setup.path.read_text())
