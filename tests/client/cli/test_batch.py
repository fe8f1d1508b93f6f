import asyncio
import contextlib
import fcntl
import json
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from sglang_scheduler.cli._concurrency import for_each
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import FakeScheduler, sample
from tests.support.servers import eventually, serve, spawn

pytestmark = pytest.mark.thorough

MESSAGES = [{"role": "user", "content": "Hi"}]
ITEMS = [
    {"id": "slow", "prompt": "Grüße\u2028", "max_new_tokens": 40, "ignore_eos": True},
    {"messages": MESSAGES},
    {"id": 3, "prompt": [1, 2, 3], "logit_bias": {"65": 100}},
]
LINES = [json.dumps(item, ensure_ascii=False) for item in ITEMS]
TEXT = "\n".join(LINES) + "\n"
FLAGS = ["--temperature", "0", "--max-new-tokens", "2"]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_text(TEXT, "utf-8")
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(run, source, output):
    return lambda *more, **keywords: run("batch", source, "-o", output, *FLAGS, *more, **keywords)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tokens(path):
    return [record["result"]["completions"][0]["token_ids"] for record in records(path)]


@pytest.fixture(scope="module")
def expected(client):
    results = [
        client.generate(ITEMS[0]["prompt"], temperature=0, max_new_tokens=40, ignore_eos=True),
        client.chat(MESSAGES, temperature=0, max_new_tokens=2),
    ]
    return [*(result.completions[0].token_ids for result in results), [65, 65]]


def test_results_are_in_input_order(batch, output, expected):
    assert batch().stderr.endswith("3 answered, 0 done before, 0 failed\n")
    assert tokens(output) == expected
    heads = [(each["version"], each["line"], each.get("id")) for each in records(output)]
    assert heads == [(1, 1, "slow"), (1, 2, None), (1, 3, 3)]


SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a bom": TEXT.encode("utf-16-be"),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no last line end": TEXT.rstrip().encode(),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \t\n")).encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES) + b"\x1a",
}


@pytest.mark.parametrize("form", SAVED)
def test_files_are_read_as_people_save_them(batch, source, output, expected, form):
    source.write_bytes(SAVED[form])
    batch()
    assert tokens(output) == expected


def test_the_input_may_be_a_pipe(run, output, expected):
    run("batch", "-", "-o", output, *FLAGS, input=TEXT)
    assert tokens(output) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not one JSON object"),
        (b'["a"]', "must be one JSON object"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b'{"query": "a"}', '"prompt" or "messages"'),
        (b'{"prompt": "a", "temprature": 0}', "temprature"),
        (b'{"prompt": "a", "id": NaN}', "id must be"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": [999999]}', "INVALID_ARGUMENT"),
        pytest.param(b"[" * 100_000, "nested", id="deep"),
        pytest.param(
            b'{"prompt": "a", "custom_params": ' + b'{"a":' * 40 + b"1" + b"}" * 41,
            "custom_params is nested too deeply",
            id="deep custom_params",
        ),
    ],
)
def test_a_bad_line_is_reported_by_number_and_the_rest_go_on(batch, source, output, line, cause):
    source.write_bytes(b'{"prompt": "a"}\n\n' + line + b'\n{"prompt": "b"}\n')
    (report,) = [each for each in batch(status=1).stderr.splitlines() if each.startswith("line")]
    assert report.startswith("line 3: ")
    assert cause in report
    outcomes = [(each["line"], "result" in each) for each in records(output)]
    assert outcomes == [(1, True), (3, False), (4, True)]


def test_a_rerun_does_only_mended_and_new_lines(batch, source, output, expected):
    source.write_text(f"oops\n{LINES[1]}\n", "utf-8")
    batch(status=1)
    finished = records(output)[1]
    source.write_text(TEXT, "utf-16")
    assert "2 answered, 1 done before" in batch("--option", "timeout_s=99").stderr
    assert tokens(output) == expected
    assert records(output)[1] == finished


@pytest.mark.parametrize("left", [3, 60, -1])
def test_a_cut_last_record_is_done_again(batch, output, expected, left):
    batch()
    first, second, third = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(third + first + second[:left])
    assert "1 answered, 2 done before" in batch().stderr
    assert tokens(output) == expected
    assert output.read_bytes().splitlines(keepends=True)[::2] == [first, third]


@contextlib.contextmanager
def halfway(source, output, *flags):
    """Yields a run that has answered its first line, and is busy with a very long second."""
    endless = {"prompt": "b", "max_new_tokens": None, "ignore_eos": True, "n": 8}
    source.write_text(f"{LINES[1]}\n{json.dumps(endless)}\n")
    command = [sys.executable, "-m", "sglang_scheduler.cli", "batch", source, "-o", output]
    arguments = [*command, *FLAGS, "--concurrency", "1", *flags]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: output.exists() and output.read_bytes().endswith(b"\n"))
            yield process
        finally:
            process.kill()


def test_a_server_that_goes_away_ends_the_run_and_blames_no_line(source, output):
    with (
        spawn("--model-path", "tiny", "--device", "cpu") as server,
        halfway(source, output, "--target", server.address) as process,
    ):
        server.kill()
        assert "no server answers" in process.communicate()[1]
    assert ["result" in record for record in records(output)] == [True]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes(batch, source, output, how):
    with halfway(source, output) as process:
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1]
    (finished,) = records(output)
    source.write_text(f"{LINES[1]}\n{LINES[2]}\n")
    assert "1 answered, 1 done before" in batch().stderr
    assert records(output)[0] == finished


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (TEXT.replace("Hi", "Ho"), []),
        ("\n".join(reversed(LINES)), []),
        (LINES[0], []),
        (TEXT, ["--top-k", 5]),
    ],
    ids=["edited", "reordered", "shortened", "other options"],
)
def test_changed_work_is_never_taken_for_finished(batch, source, output, text, flags):
    batch()
    before = output.read_bytes()
    source.write_text(text, "utf-8")
    assert "has changed" in batch(*flags, status=1).stderr
    assert output.read_bytes() == before
    assert " 0 done before" in batch(*flags, "--overwrite").stderr


def test_another_models_work_is_not_taken_for_finished(batch, tiny):
    batch()
    with serve(tiny.deployment.tokenizer_folder) as other:
        assert "has changed" in batch("--target", other.address, status=1).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [("my notes", "no batch record"), (TEXT, "no batch record"), ('{"version": 2}\n', "version 2")],
)
def test_a_foreign_output_is_left_alone(batch, output, content, cause):
    output.write_text(content, "utf-8")
    assert cause in batch(status=1).stderr
    assert output.read_text("utf-8") == content


def test_the_input_cannot_be_overwritten(run, source):
    assert "is the input" in run("batch", source, "-o", source, "--overwrite", status=2).stderr
    assert source.read_text("utf-8") == TEXT


def test_two_runs_cannot_share_an_output(batch, output):
    with output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in batch(status=1).stderr


def test_a_bad_shared_option_fails_once(batch, output):
    assert batch("--top-p", 2, status=1).stderr.count("top_p") == 1
    assert not output.exists()


def test_work_is_drawn_no_faster_than_it_is_done():
    held, sizes = set(), []

    def supply():
        for item in range(50):
            held.add(item)
            sizes.append(len(held))
            yield item

    async def handle(item):
        await asyncio.sleep(0)
        held.remove(item)

    asyncio.run(for_each(supply(), handle, 4))
    assert (len(sizes), max(sizes)) == (50, 4)


def test_a_full_queue_or_a_huge_number_fails_only_its_line(batch, source, output):
    def full_for_two(context):
        if server.requests()[-1].tokenized.input_ids == [2]:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the queue is full")

    items = [{"prompt": [1], "top_p": 10**400}, {"prompt": [2]}, {"prompt": [3]}]
    source.write_text("\n".join(map(json.dumps, items)))
    server = FakeScheduler()
    server.scripts["GetModelInfo"] = [pb.GetModelInfoResponse()]
    server.play(full_for_two, *sample([7]))
    try:
        batch("--target", server.address, "--concurrency", 1, status=1)
    finally:
        server.stop()
    assert ["error" in record for record in records(output)] == [True, True, False]


def test_another_tokenizer_is_other_work(batch, tiny):
    batch()
    assert "--overwrite" in batch("--tokenizer", tiny.deployment.tokenizer_folder, status=1).stderr


@pytest.fixture
def versioned():
    """A worker whose GetModelInfo gives `version`, and whose results name the next of `made_by`."""

    def name_versions(context):
        context.set_trailing_metadata([("weight-versions", server.made_by.pop(0))])

    def report(version):
        reply = pb.GetModelInfoResponse(model_path="org/model", weight_version=version)
        server.scripts["GetModelInfo"] = [reply]

    server = FakeScheduler()
    server.report, server.flags = report, ["--target", server.address, "--concurrency", 1]
    server.play(name_versions, *sample([7]))
    yield server
    server.stop()


def test_a_result_is_keyed_by_the_weights_that_made_it(batch, source, output, versioned):
    source.write_text('{"prompt": [1]}\n' * 4)
    versioned.report("old")
    versioned.made_by = ["old", "old,old", "old,new", "new"]
    assert "2 of the results are not from version 'old'" in batch(*versioned.flags).stderr
    old, renewed, mixed, new = (each["key"] for each in records(output))
    assert old == renewed and len({old, mixed, new}) == 3
    assert "weight version has changed" in batch(*versioned.flags, status=1).stderr

    output.write_bytes(output.read_bytes().splitlines(keepends=True)[-1])
    versioned.report("new")
    versioned.made_by = ["new"] * 3
    assert batch(*versioned.flags).stderr.endswith("3 answered, 1 done before, 0 failed\n")


def test_a_protocol_that_reports_no_version_still_resumes(batch, source, versioned):
    source.write_text('{"prompt": [1]}\n')
    versioned.report("")
    versioned.made_by = ["default"]
    batch(*versioned.flags)
    assert "1 done before" in batch(*versioned.flags).stderr


def test_the_output_of_the_first_release_resumes(batch, source, output, versioned):
    """The stored file is what that release wrote for the first two of these lines."""
    stored = Path(__file__).with_name("batch_version_1.jsonl").read_bytes()
    output.write_bytes(stored)
    source.write_text(
        '{"id": "é", "prompt": [1], "stop_token_ids": [9]}\n{"prompt": [2]}\n' * 2, "utf-8"
    )
    versioned.report("7")
    versioned.made_by = ["7"] * 2
    assert "2 answered, 2 done before" in batch(*versioned.flags).stderr
    assert output.read_bytes().startswith(stored)
    keys = [each["key"] for each in records(output)]
    assert keys[2:] == keys[:2]


def test_nulls_and_floats_keep_the_keys_of_the_first_release(batch, source, output, versioned):
    """The stored output is what that release wrote for the stored input."""
    here = Path(__file__).parent
    source.write_bytes((here / "batch_version_1_input.jsonl").read_bytes())
    output.write_bytes(stored := (here / "batch_version_1_output.jsonl").read_bytes())
    versioned.report("7")
    assert "0 answered, 4 done before" in batch(*versioned.flags).stderr
    assert output.read_bytes() == stored
