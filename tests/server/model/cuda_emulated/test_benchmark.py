import re

import pytest
import torch

from benchmarks import gpu
from benchmarks.workloads import WORKLOADS


@pytest.mark.slow
def test_the_tiny_mode_runs_every_workload_and_prints_both_targets(capsys):
    gpu.main(["--tiny", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert "not GPU figures" in printed
    assert re.findall(r"^(\w) [\w ]+ \d+ +\d+ +\d+\.\d\d$", printed, re.MULTILINE) == [*WORKLOADS]
    assert re.search(r"A: \d+% of memory bandwidth \(target 70%\)", printed)
    assert re.search(r"B: [\d.]+ times transformers \(target 5\)", printed)


@pytest.mark.parametrize(("shape", "gigabytes"), [("1B", 2.475), ("8B", 15.022)])
def test_a_step_reads_the_weights_but_no_untied_embedding(shape, gigabytes):
    model = gpu.random_model(shape, torch.device("meta"))
    assert gpu.bytes_per_token(model, WORKLOADS["A"]) / 1e9 == pytest.approx(gigabytes, abs=1e-3)
