"""examples/cluster.py, which `make cluster` runs."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from examples import cluster
from tests.support.gateway import chat, direct_chat, openai_client


@contextlib.contextmanager
def example(model):
    command = [sys.executable, cluster.__file__, model]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def until_ready(process):
    """The base URL, and the ids of the workers and the gateway."""
    printed = ""
    for line in process.stdout:
        printed += line
        if ready := re.search(r"ready (http://127\.0\.0\.1:\d+/v1) model=tiny", line):
            return ready[1], list(map(int, re.findall(r"^\w+ (\d+):", printed, re.MULTILINE)))
    pytest.fail(printed + process.stderr.read())


def ending(process):
    """The status and standard error of an example that left no process behind."""
    status = process.wait(60)
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    return status, process.stderr.read()


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), pytest.param(os.killpg, signal.SIGINT, marks=pytest.mark.slow)],
    ids=["SIGTERM", "Ctrl-C"],
)
def test_it_answers_at_the_printed_url_until_it_is_stopped(direct, send, number):
    with example("tiny") as process:
        base_url, parts = until_ready(process)
        assert len(parts) == 3
        with openai_client(base_url) as client:
            (choice,) = chat(SimpleNamespace(openai=client), "Hello").choices
        assert choice.message.content == direct_chat(direct, "Hello").completions[0].text
        send(process.pid, number)
        status, errors = ending(process)
    assert status == 0
    assert "Traceback" not in errors


@pytest.mark.slow
@pytest.mark.parametrize("part", [0, 2], ids=["worker", "gateway"])
def test_it_stops_when_a_part_dies(part):
    with example("tiny") as process:
        os.kill(until_ready(process)[1][part], signal.SIGKILL)
        status, errors = ending(process)
    assert status == 1
    assert "ended with status -9" in errors


@pytest.mark.slow
def test_it_says_so_when_the_model_does_not_load(tmp_path):
    with example(tmp_path) as process:
        status, errors = ending(process)
    assert status == 1
    assert "A worker did not start." in errors
