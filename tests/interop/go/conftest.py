"""The Go client against the reference server, and against the Python client."""

import subprocess

import pytest

from tests.support.paths import GO


@pytest.fixture(scope="session")
def go_clients(tmp_path_factory):
    """A program that runs the Go clients against a given server."""
    program = tmp_path_factory.mktemp("go") / "driver"
    module = GO
    subprocess.run(["go", "build", "-o", program, "./internal/driver"], cwd=module, check=True)
    return program
