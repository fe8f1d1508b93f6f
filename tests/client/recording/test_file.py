"""Reading, writing and adding to a recording, and finding the ids in its messages."""

import json
import sys
from pathlib import Path

import pytest

from sglang_scheduler._recording import file, ids, schemas
from sglang_scheduler._recording.appending import open_for_appending
from sglang_scheduler._recording.call import Call
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as api

VERSION_1 = Path(__file__).with_name("version_1.jsonl")
HEADER = file.header_line().decode()
PLAIN = {"method": "/a.B/C", "status": "OK", "requests": [], "replies": []}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.jsonl"


def test_version_1_reads_with_its_parts_joined_and_its_runs_apart():
    slow, quick, hung, later = file.read(VERSION_1)
    times = {"request_times_s": [0.001], "reply_times_s": [0.5, 1.5], "duration_s": 2}
    messages = [b"\1"], [b"\2", b"\3"]
    assert slow == Call(
        "/a.B/Slow", *messages, "CANCELLED", abandoned=True, started_at=100.25, **times
    )
    assert (quick.details, quick.trailers, quick.timeout_s) == ("no", [("blob-bin", b"\xff")], 60)
    assert (hung.status, hung.truncated, hung.run) == (None, True, 0)
    assert (later.method, later.run) == ("/a.B/Later", 1)


def test_calls_survive_a_file(path):
    trailers = [("note", "a"), ("note", "b"), ("blob-bin", b"\xff")]
    calls = [Call("/a.B/C", [b"\0", b""], [b"\xfe"], "DATA_LOSS", "Δ\n\u2028", trailers, "case")]
    calls += file.read(VERSION_1)[:3]
    file.write(path, calls)
    assert file.read(path) == calls


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_reads_the_same(path, encoding):
    path.write_bytes(f"\n{VERSION_1.read_text()}\n".replace("\n", "\r\n").encode(encoding))
    assert file.read(path) == file.read(VERSION_1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"format": "sglang-scheduler-recording", "version": 2}', " has version 2, not 1"),
        ('{"prompt": "Hi"}\n', " is not a recording"),
        ("prompt\nHi", " is not a recording"),
        ("[" * 100_000, " is not a recording"),
    ],
    ids=range(4),
)
def test_a_file_of_another_kind_is_refused_and_left_as_it_is(path, text, problem):
    path.write_text(text)
    for use in (file.read, open_for_appending):
        with pytest.raises(ValueError, match=f"a.jsonl{problem}"):
            use(path)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ([], "a call must be a JSON object"),
        ({"method": "/a.B/C"}, "the call has no status"),
        (PLAIN | {"method": "Generate"}, "method must be an RPC's full path"),
        (PLAIN | {"status": "FINE"}, "status must be a gRPC status's name"),
        (PLAIN | {"requests": ["not base64"]}, "requests must be a list of base64"),
        (PLAIN | {"replies": "AA=="}, "replies must be a list"),
        (PLAIN | {"details": "\ud800"}, "details must be text"),
        (PLAIN | {"trailers": [["A b", "c"]]}, "trailers must be"),
        (PLAIN | {"duration_s": float("nan")}, "duration_s must be seconds"),
        (PLAIN | {"started_at": 10**400}, "started_at must be seconds"),
        (PLAIN | {"reply_times_s": [1]}, "reply_times_s must have one time for each reply"),
        (PLAIN | {"id": []}, "id must be a number"),
    ],
)
def test_a_bad_line_is_named_with_its_fault(path, line, problem):
    path.write_text(f"{HEADER}{json.dumps(line)}\n")
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: {problem}"):
        file.read(path)


def test_a_file_that_is_cut_anywhere_in_a_line_reads_and_takes_a_new_run(path):
    old, new = Call("/a.B/Old"), Call("/a.B/New")
    line = file.call_line(Call("/a.B/Cut"))
    for length in range(len(line) + 1):
        path.write_bytes(HEADER.encode() + file.call_line(old) + line[:length])
        kept = ["/a.B/Old", *["/a.B/Cut"] * (length >= len(line) - 1)]
        assert [call.method for call in file.read(path)] == kept
        with open_for_appending(path) as opened:
            opened.write(file.call_line(new))
        assert [call.method for call in file.read(path)] == [*kept, "/a.B/New"]


def test_damage_before_the_end_is_an_error(path):
    path.write_text(f'{HEADER}{{"method\n{json.dumps(PLAIN)}\n')
    with pytest.raises(ValueError, match="line 2: it is not JSON"):
        file.read(path)


def test_a_new_file_is_private_and_has_one_recorder(path):
    with open_for_appending(path):
        assert file.read(path) == []
        if sys.platform != "win32":
            assert path.stat().st_mode & 0o077 == 0
            with pytest.raises(ValueError, match="another recorder is writing"):
                open_for_appending(path)


@pytest.mark.parametrize("protocol", ["", "sglang-0.5.3rc0", "sglang-0.5.3rc2"])
def test_each_place_of_an_id_has_the_name_of_one(protocol):
    for table, side in ((ids.IN_REQUESTS, "input_type"), (ids.IN_REPLIES, "output_type")):
        for method, paths in table.items():
            for numbers in paths:
                kind, names = getattr(schemas.description(method, protocol), side), []
                for number in numbers:
                    names.append(kind.fields_by_number[number].name)
                    kind = kind.fields_by_number[number].message_type
                assert kind is None
                assert {"request_id", "request_ids", "rid", "id"} & set(names), method


def test_a_new_id_of_another_length_changes_nothing_else():
    method = "/sglang.api.v1.SglangService/Generate"

    def request(*names):
        message = api.GenerateRequest(rid={"many": {"items": names}}, text={"one": "a"})
        return message.SerializeToString() + b"\xf8\x7f\x01"  # No schema has this field.

    assert ids.request_ids(method, request("a", "b")) == ["a", "b"]
    renamed = ids.renamed_request(method, request("a", "b"), lambda old: old * 200)
    assert renamed == request("a" * 200, "b" * 200)
    assert ids.renamed_reply(method, b"\x0a\x7f", str.upper) == b"\x0a\x7f"
