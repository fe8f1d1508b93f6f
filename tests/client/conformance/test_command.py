"""The command's filters, files and errors, and what it leaves alone."""

import itertools
import re
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest
from grpc import StatusCode

from sglang_scheduler._conformance import calls
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.client.conformance.proxy import on, proxy, put, refuses, replies
from tests.client.conformance.running import CHECKS, check, marked
from tests.support.paths import DOCS

HEALTHY, NAMED = "info/healthy", "info/model-is-named"


@pytest.fixture
def unhealthy(sim):
    with proxy(sim.address, replies("HealthCheck", put(healthy=False))) as address:
        yield address


def test_list_needs_no_server_and_obeys_the_filters(nobody):
    assert check(nobody, "--list").stdout.split() == list(CHECKS)
    listed = check(nobody, "--list", "--only=usage", "--only=*/healthy", "--skip=usage/[cps]*")
    assert listed.stdout.split() == [HEALTHY, "usage/output-leaves-out-the-prompt"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only=strem"], "no check matches 'strem'"),
        (["--skip=*"], "leave no check"),
        (["--tolerance=nan"], "--tolerance"),
        (["--timeout-s=0"], "--timeout-s"),
    ],
)
def test_bad_usage_is_explained(nobody, arguments, words):
    result = check(nobody, *arguments)
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize("arguments", [[], ["--protocol=vllm"]])
def test_an_unreachable_server_is_one_error(nobody, arguments):
    result = check(nobody, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"Error: no server answers at {nobody}")
    assert result.stderr.count("\n") == 1


def test_a_failure_shows_expected_against_actual(unhealthy):
    result = check(unhealthy, "--only", HEALTHY)
    assert result.exit_code == 1
    assert re.search(r"expected: healthy\n +actual: +'unhealthy", result.stdout)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_known_failure_does_not_fail_the_run(unhealthy, tmp_path, encoding, line_end):
    lines = [f"{HEALTHY}  # für später", "", "# A comment", f"\t{HEALTHY} ", "stops/eos"]
    (file := tmp_path / "known.txt").write_bytes(line_end.join(lines).encode(encoding))
    result = check(unhealthy, "--only=info", "--known-failures", file)
    assert (result.exit_code, marked(result, "known")) == (0, {HEALTHY})


def test_a_known_failure_that_passes_fails_the_run(sim, tmp_path):
    (file := tmp_path / "known.txt").write_text(HEALTHY)
    result = check(sim.address, "--only", HEALTHY, "--known-failures", file)
    assert result.exit_code == 1
    assert "take it out of the known failures" in result.stdout


def test_an_unknown_name_is_an_error_by_line(nobody, tmp_path):
    (file := tmp_path / "known.txt").write_text(f"{HEALTHY}\n\ninfo/helthy\n")
    result = check(nobody, "--known-failures", file)
    assert result.exit_code == 2
    assert "line 3: no check is named 'info/helthy'" in result.stderr


def test_server_text_harms_neither_the_terminal_nor_the_xml(sim, tmp_path):
    text = "\x1b[2J\x07\x9b\uffff ]]> <b> & tokenizer"
    tampering = on("Generate", refuses(StatusCode.INVALID_ARGUMENT, text))
    names = (HEALTHY, "stops/token-id", "stops/min-new-tokens")
    report = tmp_path / "reports" / "check.xml"
    with proxy(sim.address, tampering) as address:
        result = check(address, *(f"--only={name}" for name in names), "--junit", report)
    assert result.stdout.count("\\x1b[2J\\x07\\x9b") == 2
    assert not re.search("[\x1b\x07\x9b]", result.stdout)
    suite = ElementTree.parse(report).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"], ["skipped"]]
    assert all("]]> <b> &" in case[0].text for case in suite[1:])


def test_a_missing_rpc_is_skipped_with_the_reason(sim):
    with proxy(sim.address, on("GetLoads", refuses(StatusCode.UNIMPLEMENTED, ""))) as address:
        result = check(address, "--only=info/loads-add-up")
    assert result.exit_code == 0
    assert "skip  info/loads-add-up: the server does not implement GetLoads" in result.stdout


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (itertools.repeat(pb.GenerateResponse(chunk={})), "at most 50 messages"),
        ([b"\xff\xff"], "a well-formed message"),
    ],
)
def test_an_endless_or_garbled_stream_is_a_failure(sim, monkeypatch, answer, words):
    monkeypatch.setattr(calls, "MAX_REPLIES", 50)
    with proxy(sim.address, on("Generate", lambda call: answer)) as address:
        result = check(address, "--only=stops/token-id")
    assert result.exit_code == 1
    assert words in result.stdout


def test_a_silent_server_meets_the_deadline(sim):
    release = threading.Event()
    with proxy(sim.address, on("Generate", lambda call: release.wait() and [])) as address:
        try:
            result = check(address, "--only=stops/token-id", "--timeout-s=1", "--protocol=sglang")
        finally:
            release.set()
    assert "DEADLINE_EXCEEDED" in result.stdout
    assert "a larger --timeout-s" in result.stdout


def test_a_plain_run_changes_nothing_and_sends_its_metadata(sim):
    seen = []
    with proxy(sim.address, lambda call: seen.append(call) or call.forward()) as address:
        check(address, "--metadata", "x-team=blue", "--only=[aci]*")
    reads = {"Check", "HealthCheck", "GetModelInfo", "GetServerInfo", "GetLoads", "GetTokenizer"}
    assert {call.method for call in seen} == reads | {"Generate", "Abort"}
    aborted = [call.request.request_id for call in seen if call.method == "Abort"]
    assert all(re.fullmatch("check-[0-9a-f]{32}", each) for each in aborted)
    assert {call.metadata.get("x-team") for call in seen} == {"blue"}


def test_it_needs_only_the_base_install(sim):
    extras = ("torch", "numpy", "transformers", "grpc_health", "sglang_ref_server")
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({extras}))\n"
        "from sglang_scheduler.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "check", "--target", sim.address]
    done = subprocess.run([*command, "--only=info", "--only=stops"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 0 skipped" in done.stdout


def test_the_manual_names_only_checks_that_exist():
    manual = (DOCS / "guides" / "conformance.md").read_text()
    topics = "|".join({name.partition("/")[0] for name in CHECKS})
    named = set(re.findall(rf"\b(?:{topics})/[a-z0-9-]+", manual))
    assert named
    assert named <= CHECKS.keys()
