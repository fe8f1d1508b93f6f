import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.thorough


@pytest.mark.slow
def test_a_short_soak_is_clean():
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds", "8"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("samples compared with solo runs") == 2
    assert done.stdout.count("requests over HTTP") == 2
