"""info, generate, chat, embed and bench."""

import contextlib
import json
import math
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_scheduler import SchedulerClient, Usage
from sglang_scheduler.cli.bench import Timing, summarize
from tests.support.paths import DOCS
from tests.support.servers import serve

COMMAND = [sys.executable, "-m", "sglang_scheduler.cli"]
LETTERS = {"temperature": 0, "regex": "[a-z]{12}"}
LETTER_FLAGS = ["--temperature", "0", "--regex", "[a-z]{12}"]


def in_a_terminal(*arguments, typed=b""):
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs) as p:
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert p.returncode == 0, shown
    return shown.decode()


def test_info_describes_the_server(run, client):
    model = client.model_info()
    assert re.search(rf"longest prompt +{model.max_req_input_len} tokens", run("info").stdout)
    described = json.loads(run("info", "--json").stdout)
    assert described["model"]["vocab_size"] == model.vocab_size
    assert described["health"]["healthy"] is True


@pytest.mark.parametrize(
    ("arguments", "piped"),
    [(["Hé"], None), ([], "Hé\n".encode()), (["-"], "Hé\r\n".encode("utf-16"))],
)
def test_generate_continues_an_argument_or_a_pipe(run, client, arguments, piped):
    expected = client.generate("Hé", **LETTERS)
    shown = run("generate", *arguments, *LETTER_FLAGS, input=piped).stdout
    assert shown == expected.completions[0].text + "\n"
    whole = json.loads(run("generate", *arguments, *LETTER_FLAGS, "--json", input=piped).stdout)
    assert whole["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


def test_several_samples_are_printed_apart(run, client):
    result = client.generate("Hi", n=2, seed=3, regex="[a-z]{12}")
    expected = "".join(f"--- sample {c.index} ---\n{c.text}\n" for c in result.completions)
    assert run("generate", "Hi", "-n", 2, "--seed", 3, "--regex", "[a-z]{12}").stdout == expected


def test_any_keyword_of_the_client_is_reachable(run):
    flags = ["--option", 'logit_bias={"65": 100}', "--option", "max-new-tokens=3"]
    assert run("generate", "Hi", *flags).stdout == "AAA\n"
    assert "temprature" in run("generate", "Hi", "--option", "temprature=0", status=2).stderr


def test_a_schema_is_text_or_a_file(run, tmp_path):
    schema = '{"enum": ["yes"]}'
    (tmp_path / "schema.json").write_text(schema, "utf-8-sig")
    for given in (schema, tmp_path / "schema.json"):
        assert json.loads(run("generate", "Hi", "--json-schema", given).stdout) == "yes"


def test_logprobs_in_a_pipe_are_a_table(run, client):
    entries = client.generate("Hi", temperature=0, max_new_tokens=4, logprobs=True)
    shown = run("generate", "Hi", "--temperature", 0, "--max-new-tokens", 4, "--logprobs").stdout
    rows = [line.split("\t") for line in shown.splitlines()]
    assert [(int(i), float(value), json.loads(text)) for i, value, text in rows] == [
        (each.token_id, pytest.approx(each.logprob, abs=1e-3), each.text)
        for each in entries.completions[0].logprobs
    ]


def test_logprobs_in_a_terminal_are_colours():
    flags = ["--logprobs", "--max-new-tokens", "1", "--option", 'logit_bias={"27": 100}']
    assert in_a_terminal("generate", "Hi", *flags).startswith("\x1b[32m\\x1b\x1b[0m")


@pytest.mark.parametrize("command", [["generate", "Hi"], ["generate", "Hi", "-n", 2], ["chat"]])
def test_a_model_cannot_drive_the_terminal(run, command):
    shown = run(*command, "--regex", "\x1b\\]0;a\x07\r\x9b\té", input="Hi\n").stdout
    assert "\\x1b]0;a\\x07\\x0d\\x9b\té\n" in shown


def test_a_chat_remembers_until_it_is_cleared(run, client):
    def answer(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]
        return client.chat(messages, **LETTERS).completions[0].text

    first, fresh = answer("Be brief.", "One"), answer("Be brief.", "Two")
    second = answer("Be brief.", "One", first, "Two")
    assert second != fresh
    typed = "One\n\nTwo\n/clear\nTwo\n/exit\nThree\n"
    shown = run("chat", "--system", "Be brief.", *LETTER_FLAGS, input=typed).stdout
    assert shown.split() == [first, second, fresh]


def test_a_failed_turn_does_not_end_a_chat_in_a_terminal():
    shown = in_a_terminal("chat", "--top-p", "2", typed=b"One\nTwo\n/exit\n")
    assert shown.count("That turn is forgotten") == 2


def test_embed_prints_a_vector_for_each_text(run):
    with serve(is_embedding=True) as server, SchedulerClient(server.address) as client:
        expected = client.embed(["one", "two"], dimensions=4)
        flags = ["--target", server.address, "--dimensions", 4]
        plain = run("embed", "one", "two", *flags).stdout.splitlines()
        named = run("embed", "--json", *flags, input="one\r\ntwo\r\n").stdout.splitlines()
    vectors = [pytest.approx(vector, abs=1e-4) for vector in expected]
    assert list(map(json.loads, plain)) == vectors
    assert list(map(json.loads, named)) == [
        {"text": text, "embedding": vector}
        for text, vector in zip(["one", "two"], vectors, strict=True)
    ]
    assert "line 2 is empty" in run("embed", input="one\n\ntwo\n", status=2).stderr


def test_bench_sends_the_load_that_it_is_asked_for(run):
    flags = ["--requests", 5, "--concurrency", 2, "--prompt-tokens", 7, "--max-new-tokens", 3]
    figures = json.loads(run("bench", *flags, "--json").stdout)
    counts = [figures[name] for name in ("requests", "prompt_tokens", "output_tokens", "failed")]
    assert counts == [5, 35, 15, 0]
    table = run("bench", "--requests", 1, "--max-new-tokens", 1).stdout
    assert "time to first token" in table
    assert "inter-token" not in table


@pytest.mark.thorough
def test_bench_shows_its_progress_in_a_terminal():
    assert "3/3" in in_a_terminal("bench", "--requests", "3", "--max-new-tokens", "1")


def test_bench_reports_failures(run):
    error = run("bench", "--requests", 2, "--prompt-tokens", 20_000, status=1).stderr
    assert "2 of 2 requests failed" in error


def test_bench_shares_a_wait_among_the_tokens_of_a_message():
    usage = Usage(prompt_tokens=1, cached_tokens=0, completion_tokens=4)
    timings = [Timing([(0.1, 1), (0.4, 3)], usage), Timing([(0.3, 3), (0.8, 1)], usage)]
    figures = summarize(timings, elapsed_s=2)
    assert figures["output_tokens_per_s"] == 4
    assert figures["time_to_first_token_ms"] == pytest.approx(
        {"mean": 200, "p50": 200, "p90": 280, "p99": 298}
    )
    assert math.isclose(figures["inter_token_ms"]["p50"], 100)
    assert math.isclose(figures["inter_token_ms"]["mean"], 200)


def test_the_command_loads_nothing_heavy():
    code = "import sys, sglang_scheduler.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "numpy", "transformers", "lm_eval"}.isdisjoint(loaded)


@pytest.mark.thorough
def test_the_manuals_commands_run(tiny, tmp_path):
    page = (DOCS / "guides" / "cli.md").read_text()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    with serve(is_embedding=True) as embedder:
        script = script.replace("127.0.0.1:30000", tiny.address)
        script = script.replace("127.0.0.1:30001", embedder.address)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
        )
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 2
