"""`calibrate` against real servers. What it fits is tested on times that are known exactly."""

import errno
import json
import os
from pathlib import Path

import click
import pytest

from sglang_ref_server.config import PROTOCOLS
from sglang_ref_server.testing import Server
from sglang_scheduler import Rule, SchedulerClient
from sglang_scheduler.cli.calibrate import command
from sglang_scheduler.cli.calibrate.output import write
from tests.support.servers import eventually, serve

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
    with serve("sim", sim_decode_ms=2, max_total_tokens=4096, **SMALL, **flags) as real:
        tells_nothing = protocol in SILENT
        said = calibrate(real.http_url or real.address, *("--context-length", 96) * tells_nothing)
    profile = json.loads(output.read_text())
    assert profile["chunked_prefill_size"] == (-1 if protocol in SILENT_ON_CHUNK else 48)
    assert ("tells no prefill chunk" in said) == (protocol in SILENT_ON_CHUNK)
    assert profile.get("max_running_requests") == (None if tells_nothing else 4)
    assert profile.get("max_total_tokens") == (None if protocol in SILENT_ON_CHUNK else 4096)
    assert ("tells no size of its KV pool" in said) == (protocol in SILENT_ON_CHUNK)


@pytest.mark.thorough
def test_a_failure_leaves_the_old_profile(calibrate, output):
    output.write_text("old")
    with Server() as real:
        real.admin.script(Rule(nth=3, tokens=[5]))
        assert "the worker gave 1 tokens instead of" in calibrate(real.address, status=1)
    assert output.read_text() == "old"


@pytest.mark.thorough
@pytest.mark.parametrize("protocol", ["sglang", "vllm"])
def test_a_busy_worker_leaves_the_old_profile(calibrate, output, protocol):
    output.write_text("old")
    with (
        serve("sim", sim_decode_ms=50, protocol=protocol) as real,
        SchedulerClient(real.address) as client,
        client.stream([1], max_new_tokens=30_000, ignore_eos=True) as other,
    ):
        next(iter(other))
        eventually(lambda: client.loads()[0].num_running_reqs)
        said = calibrate(real.address, status=1)
    assert "has other requests" in said and "is left as it is" in said
    assert output.read_text() == "old"


@pytest.mark.thorough
def test_a_poor_fit_is_written_only_to_a_new_file(calibrate, output, monkeypatch):
    monkeypatch.setattr(command, "relative_error", lambda *_: 0.5)
    with serve("sim", sim_decode_ms=2, **SMALL) as real:
        assert "That is a poor fit" in calibrate(real.address)
        first = output.read_text()
        eventually(lambda: not real.worker.engine.load.running)
        assert "a poor fit, so" in calibrate(real.address, status=1)
    assert output.read_text() == first


def test_a_full_disk_leaves_the_old_profile(output, monkeypatch):
    def run_out(path, *_, **__):
        path.write_bytes(b"{")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    output.write_text("old")
    monkeypatch.setattr(Path, "write_text", run_out)
    with pytest.raises(click.ClickException, match=r"cannot write .*profile.json: No space"):
        write(output, "new")
    assert output.read_text() == "old" and list(output.parent.iterdir()) == [output]


def test_a_link_and_its_files_mode_are_kept(output):
    output.touch(0o600)
    (link := output.with_name("link")).symlink_to(output)
    write(link, "new")
    assert (output.read_text(), output.stat().st_mode & 0o777) == ("new", 0o600)


def test_an_embedding_model_is_refused(calibrate):
    with serve("sim", is_embedding=True) as real:
        assert "needs a model that generates" in calibrate(real.address, status=1)


def test_an_output_that_cannot_be_written_is_refused_first(calibrate, tiny, tmp_path):
    (tmp_path / "link").symlink_to(missing := tmp_path / "missing" / "profile.json")
    for path, problem in [
        (missing, "is not a folder that can be written to"),
        (tmp_path / "link", "is not a folder that can be written to"),
        ("", "is a folder"),
        ("a" * 300, "too long"),
    ]:
        assert problem in calibrate(tiny.address, "--output", path, status=2)
