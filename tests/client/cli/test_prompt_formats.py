"""`batch`, `diff` and `bench` on the files that people have, judged by what the server receives."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_ref_server.testing import Server
from sglang_scheduler import GenerateResult, SchedulerClient
from tests.support.paths import DOCS

pytestmark = pytest.mark.thorough

ASK = [{"role": "user", "content": "Go on."}]
BODY = {"model": "m", "messages": ASK, "max_completion_tokens": 2}
TURNS = [{"from": "human", "value": "Go on."}, {"from": "gpt", "value": "No."}]
# Each file has its text, whether it is a chat, and the columns that are not sent.
FILES = {
    "openai.jsonl": (
        json.dumps(
            {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": BODY}
        ),
        True,
        {"body.model": "m"},
    ),
    "sharegpt.json": (
        json.dumps([{"id": "a", "conversations": TURNS}], indent=2),
        True,
        {"conversations": TURNS[1:]},
    ),
    "alpaca.json": (
        json.dumps([{"instruction": "Go on.", "input": "", "output": "No."}], indent=2),
        True,
        {"output": "No."},
    ),
    "gsm8k.jsonl": (json.dumps({"question": "Go on.", "answer": "3"}), False, {"answer": "3"}),
    "table.csv": ('"act","prompt"\n"sailor","Go on."\n', False, {"act": "sailor"}),
}


@pytest.fixture(scope="module")
def shared_server():
    with Server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


@pytest.fixture(autouse=True)
def target_is_tiny(server, monkeypatch):
    """These tests need the journal, and no model."""
    monkeypatch.setenv("SGLANG_SCHEDULER_TARGET", server.address)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write


def sent(server):
    return [call.prompt for call in server.journal.read()]


@pytest.mark.parametrize("name", FILES)
def test_each_command_sends_what_the_client_would(run, server, write, tmp_path, name):
    text, is_chat, columns = FILES[name]
    with SchedulerClient(server.address) as client:
        ask, prompt = (client.chat, ASK) if is_chat else (client.generate, "Go on.")
        expected = ask(prompt, max_new_tokens=2, temperature=0)
    file, output, flags = write(name, text), tmp_path / "out", ["--max-new-tokens", 2]
    notes = [
        run("batch", file, "-o", output, "--temperature", 0, *flags).stderr,
        run("diff", server.address, server.address, "--prompts", file, *flags).stderr,
        run("bench", "--prompts", file, "--warmup", 0, *flags).stderr,
    ]
    assert sent(server) == sent(server)[:1] * 5
    assert all(repr(next(iter(columns))) in note for note in notes)
    record = json.loads(output.read_text())
    assert record["columns"] == columns
    assert GenerateResult.from_dict(record["result"]).completions == expected.completions


def test_a_table_resumes_but_not_with_outdated_columns(run, write, tmp_path):
    def batch(text, status=0):
        return run("batch", write("p.csv", text), "-o", tmp_path / "out", status=status).stderr

    assert "row 3: n must be a number" in batch("text,n,label\na,1,x\nb,two,y\n", status=1)
    assert "1 answered, 1 done before" in batch("label;n;text\nx;1.0;a\ny;2;b\n")
    assert "has changed" in batch("text,n,label\na,1,z\nb,2,y\n", status=1)


def test_a_file_with_no_readable_line_gets_one_message(run, write, tmp_path):
    file, output = write("p.jsonl", '{"query": "a"}\n' * 50), tmp_path / "out"
    (message,) = run("batch", file, "-o", output, status=1).stderr.splitlines()
    assert "line 1" in message and "--prompt-field" in message and not output.exists()
    flags = "--prompt-field", "query", "--max-new-tokens", 1
    assert "50 answered" in run("batch", file, "-o", output, *flags).stderr


def test_a_null_that_sets_a_flag_aside_is_pointed_out(run, write, tmp_path):
    file = write("p.jsonl", '{"prompt": "a", "seed": null, "max_new_tokens": 1.0, "n": null}')
    assert "null seed, as in line 1" in run("batch", file, "-o", tmp_path / "o", "--seed", 1).stderr
    file = write("p.jsonl", '{"prompt": "a", "max_new_tokens": null, "regex": "b"}')
    assert "means no limit" in run("batch", file, "-o", tmp_path / "p").stderr


def test_what_pandas_writes_is_read_or_named(run, server, tmp_path):
    import pandas

    frame = pandas.DataFrame(
        [{"prompt": 'a,\n"b"', "n": 2, "score": 0.5}, {"prompt": "c", "ignore_eos": True}]
    )
    frame.to_csv(tmp_path / "p.csv")
    frame.to_csv(tmp_path / "p.tsv", sep="\t", decimal=",", encoding="utf-16")
    frame.to_json(tmp_path / "p.json", orient="records")
    frame.to_json(tmp_path / "p.jsonl", orient="records", lines=True)
    flags = "-o", tmp_path / "out", "--overwrite", "--max-new-tokens", 1, "--concurrency", 1
    for name in ("p.csv", "p.tsv", "p.json", "p.jsonl"):
        server.reset()
        run("batch", tmp_path / name, *flags)
        records = map(json.loads, (tmp_path / "out").read_text().splitlines())
        assert [len(each["result"]["completions"]) for each in records] == [2, 1]
        assert sent(server) == list(frame["prompt"])
    frame.to_parquet(tmp_path / "p.parquet")
    assert "is a Parquet file" in run("batch", tmp_path / "p.parquet", *flags, status=1).stderr


def test_diff_takes_a_rows_limit_and_refuses_to_sample(run, server, write):
    file = write("p.csv", "prompt,max_new_tokens,temperature\na,3,0.7\n")
    command = "diff", server.address, server.address, "--prompts", file, "--json"
    assert "--ignore-column temperature" in run(*command, status=2).stderr
    report = json.loads(run(*command, "--ignore-column", "temperature").stdout)
    assert [(each["name"], len(each["tokens"])) for each in report["prompts"]] == [("row 2", 3)]


def test_bench_sends_a_files_first_rows_and_warms_up_with_none_of_them(run, server):
    def bench(*flags):
        server.reset()
        flags = "--prompts", "-", "--concurrency", 1, "--max-new-tokens", 2, "--json", *flags
        rows = [{"text": "a", "max_new_tokens": 5}, {"conversations": TURNS[1:]}, {"text": "b"}]
        result = run("bench", *flags, input=json.dumps(rows))
        assert sent(server)[0] not in ("a", "b")
        return sent(server)[1:], json.loads(result.stdout)["output_tokens"], result.stderr

    assert bench()[:2] == (["a", "b"], 7)
    assert bench("--requests", 1) == (["a"], 5, "")
    prompts, _, notes = bench("--requests", 3, "--request-rate", 1000)
    assert prompts == ["a", "b", "a"]
    assert "Left out: 1 like item 2" in notes and "repeated" in notes


def test_bench_refuses_mistakes_before_it_sends_anything(run, server, write):
    file = write("p.csv", "prompt,n,top_p\na,,\nb,2,7\n")
    for status, message, *flags in [
        (1, "row 3 of the prompts file: top_p must be", "--prompts", file),
        (1, "n is 2", "--prompts", file, "--ignore-column", "top_p"),
        (2, "cannot be combined", "--prompts", file, "--prompt-tokens", 5),
        (2, "not the name of a text encoding", "--prompts", file, "--encoding", "hex"),
        (2, "need --prompts", "--prompt-field", "x"),
        (2, "not a finite number", "--request-rate", "nan"),
    ]:
        assert message in run("bench", *flags, status=status).stderr
    assert sent(server) == []


def test_the_pages_commands_run(tmp_path):
    page = (DOCS / "reference" / "prompt-files.md").read_text("utf-8")
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    assert '"columns": {"answer": "four"}' in (tmp_path / "answers.jsonl").read_text()
