"""`calibrate` against real servers. What it fits is tested on times that are known exactly."""

import json

import pytest

from sglang_ref_server.config import PROTOCOLS
from sglang_ref_server.testing import Server
from sglang_scheduler import Rule, SchedulerClient
from tests.support.servers import serve

SMALL = {"context_length": 96, "max_running_requests": 4, "chunked_prefill_size": 48}
SILENT = ("sglang-0.5.3rc0", "sglang-0.5.3rc2")
SILENT_ON_CHUNK = ("vllm", *SILENT)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "profile.json"


@pytest.fixture
def calibrate(run, output):
    def calibrate(target, *flags, status=0):
        flags = ("--target", target, "--output", output, "--seconds", 0.1, *flags)
        return run("calibrate", *flags, status=status).output

    return calibrate


@pytest.mark.thorough
def test_a_fitted_profile_plays_and_the_worker_keeps_its_cache(calibrate, output):
    with (
        serve("sim", sim_decode_ms=2, **SMALL) as real,
        SchedulerClient(real.address) as client,
    ):
        client.generate([1] * 40, max_new_tokens=1)
        said = calibrate(real.address)
        assert client.generate([1] * 40, max_new_tokens=1).usage.cached_tokens == 32
    assert "0 s of about 0.1" in said and "a step that decodes 1" in said
    assert "half are within" in said and "half are within" in json.loads(output.read_text())["note"]
    with Server(sim_profile=output) as sim, SchedulerClient(sim.address) as client:
        told = client.server_info().server_args
        assert (told["chunked_prefill_size"], told["max_running_requests"]) == (48, 4)
        assert client.generate([1], max_new_tokens=3, ignore_eos=True).usage.completion_tokens == 3


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [*PROTOCOLS, "sglang-http"])
def test_each_protocol_is_measured_and_tells_what_it_can(calibrate, output, protocol):
    flags = {"http_port": 0} if protocol == "sglang-http" else {"protocol": protocol}
    with serve("sim", sim_decode_ms=2, **SMALL, **flags) as real:
        tells_nothing = protocol in SILENT
        said = calibrate(real.http_url or real.address, *("--context-length", 96) * tells_nothing)
    profile = json.loads(output.read_text())
    assert profile["chunked_prefill_size"] == (-1 if protocol in SILENT_ON_CHUNK else 48)
    assert ("tells no prefill chunk" in said) == (protocol in SILENT_ON_CHUNK)
    assert profile.get("max_running_requests") == (None if tells_nothing else 4)


@pytest.mark.thorough
def test_a_failure_leaves_the_old_profile(calibrate, output):
    output.write_text("old")
    with Server() as real:
        real.admin.script(Rule(nth=3, tokens=[5]))
        assert "the worker gave 1 tokens instead of" in calibrate(real.address, status=1)
    assert output.read_text() == "old"


def test_an_embedding_model_is_refused(calibrate):
    with serve("sim", is_embedding=True) as real:
        assert "needs a model that generates" in calibrate(real.address, status=1)


def test_an_output_that_cannot_be_written_is_refused_first(calibrate, tiny, tmp_path):
    said = calibrate(tiny.address, "--output", tmp_path / "missing" / "profile.json", status=2)
    assert "is not a folder that can be written to" in said
