"""`sglang-ref-server` as a process."""

import signal
import socket
import subprocess
import sys

import grpc
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sglang_ref_server.cli import main
from tests.support.servers import COMMAND, eventually, spawn
from tests.support.upstream import completes, connect, pb, refusal, request

pytestmark = pytest.mark.thorough


def failure(*flags):
    result = CliRunner().invoke(main, ["--port", "0", "--model-path", *map(str, flags)])
    assert (result.exit_code, result.stdout) == (1, ""), result.exception
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.shows("HealthCheck")
def test_a_signal_drains_and_a_second_aborts(number):
    flags = ("--model-path", "tiny", "--served-model-name", 'my "model"', "--device", "cpu")
    with spawn(*flags, stderr=subprocess.PIPE) as server, connect(server.address) as stub:
        assert (server.facts["model"], server.facts["device"]) == ('my "model"', "cpu")
        short = stub.Generate(request(ignore_eos=True, stream=True, max_new_tokens=300))
        endless = stub.Generate(request(ignore_eos=True, stream=True))
        next(short), next(endless)
        server.send_signal(number)

        eventually(lambda: not stub.HealthCheck(pb.HealthCheckRequest()).healthy)
        with grpc.insecure_channel(server.address) as channel:
            standard = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert standard.status == standard.NOT_SERVING
        refusal(stub.Generate(request()), grpc.StatusCode.UNAVAILABLE)
        assert completes(short)[0].completion_tokens == 300

        server.send_signal(number)
        assert completes(endless)[0].finish_reason == "abort"
        output, log = server.communicate()
    assert (server.returncode, output) == (0, "")
    assert "draining" in log and "Traceback" not in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["./absent"], "--model-path './absent' is not a folder"),
        (["not a name"], "--model-path 'not a name' is not a folder"),
        (["tiny", "--tokenizer-path", "./absent"], "--tokenizer-path './absent' is not a folder"),
        (["tiny", "--context-length", 20000], "the model has 16384 positions"),
        (["tiny", "--max-total-tokens", 15], "less than one page of 16"),
        (["tiny", "--max-total-tokens", 2**31 - 1], "free memory holds"),
        (["tiny", "--device", "tpu"], "--device must be"),
        (["tiny", "--device", "cuda:99"], "CUDA devices"),
    ],
)
def test_a_bad_choice_is_one_line(flags, cause):
    assert cause in failure(*flags)


def test_a_busy_port_is_one_line(tiny):
    port = tiny.address.rpartition(":")[2]
    flags = ["--model-path", "tiny", "--port", port]
    done = subprocess.run([*COMMAND, *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"Error: cannot listen on {tiny.address}: Address already in use\n"


def test_a_name_that_the_hub_does_not_give_is_one_line(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        done = subprocess.run(
            [*COMMAND, "--port", "0", "--model-path", "no/such"], capture_output=True, text=True
        )
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "'no/such' is not a folder, and fetching it" in line


def without(*modules):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return [sys.executable, "-c", f"{hide}; import sglang_ref_server.__main__"]


def test_a_missing_extra_prints_the_command_that_installs_it():
    done = subprocess.run(
        [*without("torch"), "--model-path", "tiny"], capture_output=True, text=True
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "needs torch" in line and "pip install 'aiohttp" in line and " 'torch>=" in line


def test_it_serves_without_transformers_health_and_reflection():
    command = without("transformers", "grpc_health", "grpc_reflection")
    with spawn("--model-path", "tiny", command=command) as server, connect(server.address) as stub:
        assert completes(stub.Generate(request(max_new_tokens=2)))


@pytest.mark.parametrize("closed", ["<&-", "2>&-"])
def test_it_ends_cleanly_when_started_without_a_standard_stream(closed):
    command = ["sh", "-c", f'exec "$@" {closed}', "sh", *COMMAND]
    with spawn("--model-path", "sim", command=command) as server:
        server.terminate()
        assert server.wait() == 0
