"""The limits of docs/reference/limits.md on scripts and the journal."""

import json

import grpc
import pytest

from sglang_ref_server.config import StartupError
from sglang_ref_server.worker import limits
from sglang_ref_server.worker.scripting.patterns import Pattern
from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.proto.admin import admin_pb2_grpc
from tests.support.servers import serve
from tests.support.upstream import completes, refusal, request, rpc, sized


@pytest.fixture(scope="module")
def channel():
    options = [("grpc.max_receive_message_length", -1)]
    with (
        serve("sim", enable_admin=True) as server,
        grpc.insecure_channel(server.address, options) as channel,
    ):
        yield channel


@pytest.fixture
def admin(channel):
    admin = admin_pb2_grpc.AdminStub(channel)
    admin.Reset(pb.ResetRequest())
    return admin


@pytest.fixture
def send(channel):
    """Makes a call whose message has this many bytes, and most of them this character."""

    def send(size, character="x"):
        def make(text):
            tokenized = {"input_ids": [1], "original_text": text.replace("x", character)}
            return request(tokenized=tokenized, max_new_tokens=1)

        assert completes(rpc.SglangSchedulerStub(channel).Generate(sized(make, size)))

    return send


def read(admin):
    return admin.ReadJournal(pb.ReadJournalRequest()).calls


def test_a_script_may_have_the_most_bytes(admin):
    def make(text):
        return pb.SetScriptRequest(rules=[{"prompt": text, "delay_s": 1}])

    admin.SetScript(sized(make, limits.SCRIPT_BYTES))
    with pytest.raises(grpc.RpcError, match=f"rules: has {limits.SCRIPT_BYTES + 1} bytes"):
        admin.SetScript(sized(make, limits.SCRIPT_BYTES + 1))


@pytest.mark.slow
def test_a_script_may_have_the_most_rules(admin, channel):
    rules = [{"request_id": str(number), "status": "ABORTED"} for number in range(limits.RULES + 1)]
    admin.SetScript(pb.SetScriptRequest(rules=rules[1:]))
    last = rpc.SglangSchedulerStub(channel).Generate(request(request_id=str(limits.RULES)))
    assert refusal(last, grpc.StatusCode.ABORTED)
    with pytest.raises(grpc.RpcError, match=f"rules: has {limits.RULES + 1} entries"):
        admin.SetScript(pb.SetScriptRequest(rules=rules))


@pytest.mark.slow
def test_a_script_file_has_the_same_limits(tmp_path):
    def start(rules, size):
        script = json.dumps({"version": 1, "rules": [{"delay_s": 1}] * rules})
        (tmp_path / "script.json").write_text(script.ljust(size))
        with serve("sim", script=str(tmp_path / "script.json")) as server:
            return server.worker.scripting.script.rule_count

    assert start(limits.RULES, limits.SCRIPT_BYTES) == limits.RULES
    with pytest.raises(StartupError, match="at most 10000 rules"):
        start(limits.RULES + 1, 0)
    with pytest.raises(StartupError, match="larger than 16 MiB"):
        start(1, limits.SCRIPT_BYTES + 1)


def test_patterns_are_bounded_in_length_alone_and_together(admin, monkeypatch):
    def script(*patterns):
        admin.SetScript(pb.SetScriptRequest(rules=[{"prompt_regex": each} for each in patterns]))

    script("é" * 2048)
    with pytest.raises(grpc.RpcError, match="prompt_regex may have at most 4096 bytes, got 4097"):
        script("é" * 2048 + "a")
    script(r"\pL{50}")
    with pytest.raises(grpc.RpcError, match="prompt_regex is refused by RE2: pattern too large"):
        script(r"\pL{500}")
    monkeypatch.setattr(limits, "PATTERN_INSTRUCTIONS", 2 * Pattern("abc").instructions)
    script("abc", "xyz")
    with pytest.raises(grpc.RpcError, match=r"rules\[1\]: prompt_regex takes the script's"):
        script("abc", "wxyz")


def test_a_calls_arguments_may_be_nested_to_the_limit(admin):
    def script(depth):
        call = {"name": "f", "arguments_json": '{"a": ' * depth + "1" + "}" * depth}
        admin.SetScript(pb.SetScriptRequest(rules=[{"tool_calls": [call]}]))

    script(64)
    with pytest.raises(grpc.RpcError, match="tool_calls arguments may be nested at most 64 deep"):
        script(65)


def test_the_journal_keeps_a_message_whole_up_to_the_limit(admin, send):
    send(limits.JOURNAL_CALL_BYTES)
    send(limits.JOURNAL_CALL_BYTES + 1)
    assert [(bool(call.request_json), call.outcome) for call in read(admin)] == [
        (True, "finished"),
        (False, "finished"),
    ]


@pytest.mark.parametrize(("extra", "first"), [(0, 1), (1, 2)])
def test_the_journal_drops_its_oldest_call_past_its_bytes(admin, send, extra, first):
    send(1000)
    headers = sum(len(key) + len(value) for key, value in read(admin)[0].metadata.items())
    for _ in range(7):
        send(limits.JOURNAL_CALL_BYTES)
    send(limits.JOURNAL_BYTES - 1000 - 7 * limits.JOURNAL_CALL_BYTES - 9 * headers + extra)
    assert [call.number for call in read(admin)] == list(range(first, 10))


@pytest.mark.slow
def test_the_journal_drops_its_oldest_call_past_its_count(admin, channel):
    generate, empty = rpc.SglangSchedulerStub(channel).Generate, request([])
    for _ in range(limits.JOURNAL_CALLS // 100):
        assert all(map(refusal, [generate(empty) for _ in range(100)]))
    assert [call.number for call in read(admin)] == list(range(1, limits.JOURNAL_CALLS + 1))
    refusal(generate(empty))
    assert [call.number for call in read(admin)] == list(range(2, limits.JOURNAL_CALLS + 2))


@pytest.mark.slow
def test_a_read_leaves_out_the_oldest_messages_that_do_not_fit(admin, send):
    size = limits.JOURNAL_REPLY_BYTES // 6 // 6  # JSON spells this character in six bytes.
    for _ in range(6):
        send(size - 100, "\x01")
    calls = read(admin)
    assert all(call.request_json for call in calls)
    assert 0 <= limits.JOURNAL_REPLY_BYTES - sum(call.ByteSize() for call in calls) < 10_000
    send(10_000)
    assert [bool(call.request_json) for call in read(admin)] == [False] + [True] * 6
