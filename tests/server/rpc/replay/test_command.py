"""`--replay` on the command line and in the fixtures."""

import shutil

import grpc
import pytest
from click.testing import CliRunner

from sglang_ref_server import cli
from sglang_ref_server.config import StartupError
from sglang_ref_server.testing import Server
from sglang_scheduler import ServerError, Tls
from sglang_scheduler._recording import file
from tests.support import user_project
from tests.support.recorded_engines import ENGINES
from tests.support.replaying import replay

from .calls import GENERATE, call, chunk, request

RECORDING = ENGINES["sglang-1.0.1"].path


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("", "Missing option '--model-path', or '--replay'"),
        ("--model-path sim --replay-speed 1", "'--replay-speed': needs --replay"),
        ("--replay a --replay-speed nan", "'--replay-speed'"),
        ("--replay a --model-path sim", "cannot take --model-path"),
        ("--replay a --page-size 16 --http-port 0", "cannot take --page-size, --http-port"),
        ("--replay a --dry-run --script b", "cannot take --dry-run, --script"),
    ],
)
def test_a_flag_that_makes_no_sense_is_refused_by_name(flags, problem):
    result = CliRunner().invoke(cli.main, flags.split())
    assert result.exit_code == 2 and problem in result.output


def test_a_file_that_cannot_be_played_stops_the_start(tmp_path):
    file.write(empty := tmp_path / "empty.jsonl", [])
    for path, flags, problem in [
        (tmp_path / "absent", {}, "absent': No such file"),
        (RECORDING.with_name("cases.json"), {}, "is not a recording"),
        (empty, {}, "has no calls"),
        (RECORDING, {"replay_speed": 1}, "--replay-speed needs times"),
    ]:
        with pytest.raises(StartupError, match=problem), replay(path, **flags):
            pass


@pytest.mark.thorough
def test_tls_keys_and_workers_apply(pem):
    paths, _ = pem
    flags = {
        "tls_cert": paths["cert"],
        "tls_key": paths["key"],
        "api_key": "k",
        "admin_api_key": "a",
    }
    options = {"temperature": 0, "max_new_tokens": 1, "decode": False}
    with Server(
        replay=RECORDING, workers=2, client_tls=Tls(ca_file=paths["ca"]), **flags
    ) as server:
        assert server.facts["protocol"] == "sglang-api-v1"
        for worker in server.workers:
            result = worker.client().generate([504, 3575, 282, 4649, 314], **options)
            assert list(result.completions[0].token_ids) == [7042]
            assert len(worker.journal.read()) == 1
        with pytest.raises(ServerError, match="the server's API key"):
            server.client(api_key="other").model_info()
        with pytest.raises(ServerError, match="the server's admin API key"):
            server.client().abort("x")


@pytest.mark.thorough
def test_a_second_signal_ends_the_calls_that_are_draining(tmp_path):
    timing = {"started_at": 1, "reply_times_s": [0], "duration_s": 3600}
    file.write(path := tmp_path / "slow.jsonl", [call(request(), chunk(7), **timing)])
    with Server(replay=path, replay_speed=1) as server, grpc.insecure_channel(server.address) as to:
        next(stream := to.unary_stream(GENERATE)(request().SerializeToString()))
        server.stop(grace_s=0.5)
        assert stream.details() == "the server is shutting down"
        assert "draining 1 requests" in server.log and "ERROR" not in server.log


@pytest.mark.thorough
def test_the_guides_test_passes(tmp_path):
    (test,) = user_project.blocks("python", "guides/record-replay.md")
    project = user_project.write(tmp_path, test)
    shutil.copy(RECORDING, project / "traffic.jsonl")
    assert "1 passed" in user_project.run_pytest(project)
