import re

import pytest
import torch

from benchmarks import gpu
from benchmarks.workloads import WORKLOADS


@pytest.mark.slow
def test_the_tiny_mode_runs_every_workload_and_prints_the_targets(capsys):
    gpu.main(["--tiny", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert "not GPU figures" in printed
    assert re.findall(r"^(\w) [\w ]+ \d+ +\d+ +\d+\.\d\d$", printed, re.MULTILINE) == [*WORKLOADS]
    assert re.findall(r"(?m)^(\w) \w+ \w+ +1 +\d+$", printed) == ["E", "F", "G"]
    assert re.search(r"E: [\d,]+ tokens a second \(target 25,000 ", printed)
    assert re.search(r"A: \d+% of memory bandwidth \(target 70%\)", printed)
    assert re.search(r"B: [\d.]+ times transformers \(target 5\)", printed)


@pytest.mark.parametrize(("shape", "gigabytes"), [("1B", 2.475), ("8B", 15.022)])
def test_a_step_reads_the_weights_but_no_untied_embedding(shape, gigabytes):
    model = gpu.random_model(shape, torch.device("meta"))
    assert gpu.bytes_per_token(model, WORKLOADS["A"]) / 1e9 == pytest.approx(gigabytes, abs=1e-3)


def test_a_server_that_fell_back_is_not_timed():
    line, cuda = "ready grpc://127.0.0.1:1 device=cuda ops={} dtype=bfloat16", torch.device("cuda")
    gpu.refuse_fallback(line.format("triton"), cuda, "auto")
    gpu.refuse_fallback(line.format("torch"), cuda, "torch")
    for asked in ("auto", "triton"):
        with pytest.raises(SystemExit, match="fell back"):
            gpu.refuse_fallback(line.format("torch"), cuda, asked)
