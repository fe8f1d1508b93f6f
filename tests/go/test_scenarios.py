"""Go's table of rule scenarios holds on the real server, as it does on the Go fake."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.paths import GO


def test_the_fake_and_the_real_server_agree():
    command = Path(sys.executable).with_name("sglang-ref-server")
    process = subprocess.run(
        ["go", "test", "-tags=realserver", "-count=1", "-timeout=3m", "-v", "./schedulertest"],
        cwd=GO,
        env={**os.environ, "SGLANG_REF_SERVER": str(command)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert "--- PASS: TestScenarios/real/" in process.stdout
