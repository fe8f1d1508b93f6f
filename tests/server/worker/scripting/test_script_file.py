import pytest

from sglang_ref_server.config import StartupError
from sglang_ref_server.worker.scripting.file import read_script
from sglang_scheduler.script import Rule
from tests.support.servers import serve
from tests.support.upstream import completes, connect, request

SCRIPT = """{
  "version": 1,
  "rules": [
    {"times": 1, "status": "unavailable", "nth": null},

    {"prompt_contains": "world",
     "text": "Δ"}
  ]
}
"""
CALL = '"tool_calls": [{"name": "f", "arguments": %s}]'


def read(path, data):
    path.write_bytes(data)
    read_script(str(path), 1000, (rules := []).append)
    return rules


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_however_it_was_saved(tmp_path, encoding, newline):
    rules = read(tmp_path / "s.json", f"\n{SCRIPT}\n".replace("\n", newline).encode(encoding))
    assert rules == [Rule(times=1, status="UNAVAILABLE"), Rule(prompt_contains="world", text="Δ")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "line 2: version must be 1, got 2"),
        ('"version": 1,', "", "line 1: version must be 1"),
        ('"text"', '"txet"', "line 7: 'txet' is not a known key; did you mean text?"),
        ('"Δ"', "5", "line 7: text must be text, got 5"),
        ('"Δ"', '"a", "text": "b"', "line 7: 'text' is given twice"),
        ('"Δ"', '"a", "tokens": [1]', "line 7: text and tokens exclude each other"),
        ('"times": 1', '"times": true', "line 4: times must be a whole number"),
        ('"times": 1', '"delay_s": NaN', "line 4: delay_s must be from 0"),
        ('"times": 1', '"seed": 1', "line 4: seed needs probability"),
        ('"times": 1', '"probability": 30', "line 4: probability must be from 0 to 1, got 30"),
        ('"times": 1', '"load": {}', "line 4: load must have one or more of running"),
        ('"times": 1', '"load": {"queued": 1}', "line 4: load may have only running, .*'queued'"),
        ('"times": 1', '"load": {"running": 0.5}', "line 4: load running must be a whole number"),
        ('"times": 1', '"logprobs": [[-1], [0.5]]', "line 4: logprobs must be from -10000 to 0"),
        ('"times": 1', '"embedding": [1e39]', "line 4: embedding must be from"),
        ('"Δ"', '"a", "embedding": [1]', "line 7: text and embedding exclude each other"),
        ('"times": 1', '"tool_calls": {"name": "f"}', "line 4: tool_calls must be a list"),
        ('"times": 1', '"tool_calls": [{"name": "a b"}]', "line 4: tool_calls name must have"),
        ('"times": 1', '"tool_calls": [{"args": {}}]', "line 4: tool_calls entry may have only"),
        ('"times": 1', CALL % '"{"', "line 4: tool_calls arguments are not JSON"),
        ('"times": 1', CALL % "[]", "line 4: tool_calls arguments must be an object"),
        ('"times": 1', CALL % '{"a": NaN}', "line 4: tool_calls arguments must hold only finite"),
        ('"Δ"}', '"Δ"},', "line [78]: this is not JSON"),
        ("[\n", "[7,\n", "line 3: rules must be a list of objects"),
        (SCRIPT, "[]", "line 1: it must be an object"),
        (SCRIPT, "[" * 999, "nested too deeply"),
        (SCRIPT, " " * 1001, "larger than"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path / "s.json", SCRIPT.replace(old, new).encode())


def test_the_server_follows_it_without_the_admin_service(tmp_path):
    (path := tmp_path / "s.json").write_text(SCRIPT, "utf-8")
    with serve("sim", script=str(path)) as server, connect(server.address) as stub:
        assert stub.Generate(request()).code().name == "UNAVAILABLE"
        assert completes(stub.Generate(request()))[0].output_ids == [*"Δ".encode(), 258]
    path.write_text(SCRIPT.replace('"text": "Δ"', '"tokens": [259]'))
    with pytest.raises(StartupError, match="line 7: tokens must"), serve("sim", script=str(path)):
        pass
