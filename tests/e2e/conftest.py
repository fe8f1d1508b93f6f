"""What the end-to-end tests share."""

import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def go_clients(tmp_path_factory):
    """A program that runs the Go clients against a given server."""
    program = tmp_path_factory.mktemp("go") / "driver"
    module = Path(__file__).parents[2] / "bindings" / "golang"
    subprocess.run(["go", "build", "-o", program, "./internal/driver"], cwd=module, check=True)
    return program
