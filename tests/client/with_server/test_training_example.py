"""The policy-gradient example, run as a user would."""

import subprocess
import sys
from statistics import mean

import pytest

from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples" / "policy_gradient.py"


@pytest.mark.interop
def test_the_reward_rises_and_the_trainer_agrees_with_the_server_at_every_step():
    _, *lines = subprocess.check_output([sys.executable, EXAMPLE], text=True).splitlines()
    versions, rewards, gaps = zip(*(line.split()[:3] for line in lines), strict=True)
    assert versions == ("default", *map(str, range(1, len(lines))))
    assert float(rewards[0]) < 0.25
    assert mean(map(float, rewards[-5:])) > 0.7
    assert [gap for gap in gaps if not float(gap) < 1e-4] == []
