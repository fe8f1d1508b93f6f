"""Which recorded call answers a request, and what a caller hears if none does."""

import json
import urllib.parse

import pytest

from sglang_ref_server.worker import limits
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.secrets import redacted
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as ours
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as native
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as vllm
from tests.support import recording

from .calls import GENERATE, NATIVE, OLD_ID, SERVICE, call, chunk, complete, data, pb, request

UNKNOWN_FIELD = b"\xf8\x07\x01"  # Field 127 holds 1.


def test_only_the_ids_change_in_replies_status_and_trailers(play):
    recorded = call(request(n=2), chunk(7, f"{OLD_ID}-0"), complete(8, f"{OLD_ID}-1"))
    recorded.replies[0] += UNKNOWN_FIELD
    recorded.status, recorded.details = "ABORTED", f"{OLD_ID} was preempted: Δ"
    recorded.trailers = [("who", OLD_ID), ("blob-bin", b"\xff"), ("content-length", "0")]

    got = play(recorded).send(GENERATE, request("né", n=2))

    first, second = data(chunk(7, "né-0"), complete(8, "né-1"))
    assert got.replies == [first + UNKNOWN_FIELD, second]
    assert (got.status, got.details) == ("ABORTED", "né was preempted: Δ")
    assert got.trailers == [("who", "n?"), ("blob-bin", b"\xff")]


def test_an_id_in_an_error_is_renamed_unless_it_is_short_enough_to_be_there_by_chance(play):
    def failure(request_id, text):
        return ours.GenerateResponse(request_id=request_id, error={"message": text})

    server = play(
        call(request(), failure(OLD_ID, f"{OLD_ID} failed")),
        call(request("1", [4]), failure("1", "n must be 1")),
    )
    assert server.send(GENERATE, request("x")).replies == data(failure("x", "x failed"))
    assert server.send(GENERATE, request("x", [4])).replies == data(failure("x", "n must be 1"))


def test_values_count_and_their_spelling_and_what_belongs_to_one_run_do_not(play):
    def sent(request_id, seconds, room, schema):
        message = request(request_id, json_schema=schema)
        message.timestamp.seconds, message.disaggregated_params.bootstrap_room = seconds, room
        return message

    def biased(*tokens):  # A message's parts may come in any order.
        return b"".join(data(*(request("", (), logit_bias={each: 1}) for each in tokens)))

    recorded = call(sent("a", 1, 2, '{"enum": ["\\u0394"], "type": "string"}'), complete(7))
    recorded.requests[0] += biased("5", "6")
    server = play(recorded)

    (same,) = data(sent("b", 3, 4, '{"enum":["Δ"],"type":"string"}'))
    assert server.send(GENERATE, biased("6", "5") + same).status == "OK"
    assert server.send(GENERATE, biased("6") + same).status == "NOT_FOUND"


def test_a_request_matches_though_the_recorder_took_out_its_credentials(play):
    def sent(signature):
        url = f"https://images.invalid/a.png?X-Amz-Signature={signature}"
        return ours.GenerateRequest(mm_inputs={"image_urls": [url]})

    recorded = redacted(call(sent("first"), complete(7)))
    assert b"first" not in recorded.requests[0]
    assert play(recorded).send(GENERATE, sent("second")).status == "OK"


def test_equal_requests_get_their_answers_in_order_and_then_the_last_until_a_reset(play):
    server = play(
        call(request(), status="UNAVAILABLE"),
        call(request(prompt=[9]), complete(9)),
        call(request("other"), complete(7, "other")),
        call(request(), complete(8)),
        call(request(), chunk(6), status="CANCELLED", abandoned=True),
    )

    def answer():
        got = server.send(GENERATE, request())
        return got.replies or got.status

    assert [answer() for _ in range(3)] == ["UNAVAILABLE", data(complete(7)), data(complete(8))]
    cancelled = server.open(GENERATE, request())
    assert [next(cancelled)] == data(chunk(6)) and cancelled.cancel()
    assert [answer(), answer()] == [data(complete(8))] * 2
    server.admin.reset()
    assert answer() == "UNAVAILABLE"


def frame(request_id, text=""):
    return native.GenerateStreamItem(frame={"text": text, "meta_info": {"id": request_id}})


@pytest.mark.parametrize(
    ("old", "old_replies", "new", "new_replies"),
    [
        ({"one": "a"}, ["a_1", "a_0"], {"one": "long"}, ["long_1", "long_0"]),
        (
            {"many": {"items": ["a", "b"]}},
            ["b", "a"],
            {"many": {"items": ["b", "c"]}},
            ["c", "b"],
        ),
        (None, ["made", "up"], None, ["made", "up"]),
    ],
)
def test_each_prompt_of_a_batch_gets_its_own_id(play, old, old_replies, new, new_replies):
    def batch(rid):
        return native.GenerateRequest(rid=rid, text={"many": {"items": ["x", "y"]}})

    method = f"{NATIVE}/Generate"
    server = play(call(batch(old), *map(frame, old_replies), method=method))
    assert server.send(method, batch(new)).replies == data(*map(frame, new_replies))


def test_a_caller_gets_its_id_where_the_engine_made_one_up(play):
    method, prompt = f"{NATIVE}/Generate", {"one": "x"}
    server = play(call(native.GenerateRequest(text=prompt), frame("made-up"), method=method))
    sent = native.GenerateRequest(rid={"one": "mine"}, text=prompt)
    assert server.send(method, sent).replies == data(frame("mine"))


def test_an_equal_turn_of_two_sessions_gets_the_answer_to_its_own_history(play):
    method, opening = f"{NATIVE}/Generate", f"{NATIVE}/OpenSession"

    def turn(session, text, after=None):
        params = json.dumps({"id": session, "rid": after})
        return native.GenerateRequest(text={"one": text}, session_params=params)

    opened = native.OpenSessionResponse(session_id="s")
    server = play(
        call(native.OpenSessionRequest(session_id="s"), opened, method=opening),
        *(call(turn(each, each), frame("r"), method=method) for each in ("cats", "dogs")),
        *(
            call(turn(each, "go on", "r"), frame("r", each), method=method)
            for each in ("cats", "dogs")
        ),
    )

    got = server.send(opening, native.OpenSessionRequest(session_id="1"))
    assert got.replies == data(native.OpenSessionResponse(session_id="1"))
    server.send(method, turn("1", "cats"))
    server.send(method, turn("2", "dogs"))
    assert server.send(method, turn("2", "go on", "q")).replies == data(frame("r", "dogs"))
    assert server.send(method, turn("1", "go on", "p")).replies == data(frame("r", "cats"))


def test_a_method_that_no_stub_knows_is_matched_by_its_bytes(play):
    server = play(Call("/other.Service/Do", [b"\xff\x01"], [b"\xfe", b""]))
    assert server.send("/other.Service/Do", b"\xff\x01").replies == [b"\xfe", b""]
    assert (
        "bytes: recorded [255, 1], sent [255]" in server.send("/other.Service/Do", b"\xff").details
    )


def test_a_miss_shows_the_nearest_call_and_each_field_that_differs(play, caplog):
    prompt = list(range(100, 200))
    server = play(
        call(request("same-options", range(100), temperature=0.7, stop=["."]), complete(7)),
        call(request("same-prompt", prompt, top_k=5, max_new_tokens=0), complete(7)),
    )
    prompt[50] = 7

    got = server.send(GENERATE, request("x", prompt, temperature=0.7, stop=["."]))

    assert got.status == "NOT_FOUND"
    assert got.details.splitlines() == [
        "no recorded call matches. The nearest is call 2, with the id 'same-prompt'. It differs in",
        "  tokenized.input_ids, from position 50 (lengths 100 and 100):"
        " recorded [..., 150, 151, 152, 153, 154, 155, ...],"
        " sent [..., 7, 151, 152, 153, 154, 155, ...]",
        "  sampling_params.top_k: recorded 5, sent 0",
        "  sampling_params.max_new_tokens: recorded 0, sent unset",
        "  sampling_params.temperature: recorded 0.0, sent 0.7",
        "  sampling_params.stop: recorded unset, sent ['.']",
        "It asked for input_ids=[100, 101, 102, 103, 104, 105, ...] top_k=5 max_new_tokens=0",
    ]
    assert got.details in caplog.messages


def test_a_miss_shows_where_a_text_parts_and_names_the_other_method(play):
    before = "A long preamble, which both of the two prompts share. "
    recorded = call(vllm.GenerateRequest(text=f"{before}Cats?"), method="/vllm.Inference/Generate")
    sent = vllm.GenerateRequest(text=f"{before}Dogs?").SerializeToString() + UNKNOWN_FIELD

    assert play(recorded).send("/vllm.Inference/GenerateStream", sent).details.splitlines()[
        1:4
    ] == [
        "  the method: recorded 'Generate', sent 'GenerateStream'",
        "  text, from position 54 (lengths 59 and 59):"
        " recorded ...'mpts share. Cats?', sent ...'mpts share. Dogs?'",
        "  <unknown field 127>: recorded unset, sent [1]",
    ]


def test_a_miss_fits_a_status_however_much_differs(play):
    def sent(letter):
        biases = {f"{index}{letter * 999}": float("nan") for index in range(300)}
        return request(letter * 999, range(200_000), logit_bias=biases, stop=[letter * 999] * 9)

    got = play(call(sent("😀"), complete(7))).send(GENERATE, sent("🙁"))

    assert got.status == "NOT_FOUND" and "sampling_params.stop" in got.details
    assert len(urllib.parse.quote(got.details)) <= 6000


def test_what_cannot_be_played_says_why(play):
    server = play(
        call(request(), truncated=True),
        call(pb.EmbedRequest(), method=f"{SERVICE}/Embed", status="UNIMPLEMENTED", details="no"),
    )

    def status(method, sent):
        got = server.send(method, sent)
        return f"{got.status}: {got.details}"

    assert status(GENERATE, request()).startswith("DATA_LOSS: call 1 matches, but it was too large")
    assert status(GENERATE, b"\xff").startswith("INVALID_ARGUMENT: the request is not a valid Gen")
    assert status(f"{SERVICE}/GetLoads", b"").startswith("UNIMPLEMENTED: the recording has no call")
    assert status(f"{SERVICE}/Embed", b"\x12\x00") == "UNIMPLEMENTED: no"
    assert status(GENERATE, request("x" * limits.NAME_CHARS)).startswith("DATA_LOSS")
    assert status(GENERATE, request("x" * (limits.NAME_CHARS + 1))).startswith("INVALID_ARGUMENT")


def test_an_upload_is_matched_whole_within_the_limit_of_one_message(play, monkeypatch):
    method, pieces = "/other.Service/Upload", [b"a" * 500, b"b" * 500]
    server = play(Call(method, pieces, [b"done"]))
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 1064)  # A further message counts 64 bytes more.

    assert recording.send(server.channel, method, pieces).replies == [b"done"]
    assert recording.send(server.channel, method, pieces[:1]).status == "NOT_FOUND"
    assert recording.send(server.channel, method, [*pieces, b""]).status == "RESOURCE_EXHAUSTED"
