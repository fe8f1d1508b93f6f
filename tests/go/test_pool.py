"""Go's text and chat give the same answers through a pool of real servers of mixed protocols."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import GO

TEST = "TestAPoolOfMixedProtocols"


@pytest.mark.thorough
def test_a_pool_of_mixed_protocols():
    command = Path(sys.executable).with_name("sglang-ref-server")
    process = subprocess.run(
        ["go", "test", "-tags=realserver", "-count=1", "-timeout=3m", "-v", f"-run={TEST}", "."],
        cwd=GO / "chat",
        env={**os.environ, "SGLANG_REF_SERVER": str(command)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert f"--- PASS: {TEST} " in process.stdout
