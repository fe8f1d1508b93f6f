"""The Go client against the reference server, and against the Python client."""

import functools
import json
import subprocess

import pytest

from tests.support.paths import GO


@pytest.fixture(scope="session")
def go_program(tmp_path_factory):
    """Builds the program in a folder of the Go module, once."""

    @functools.cache
    def build(package):
        program = tmp_path_factory.mktemp("go") / "program"
        command = ["go", "build", "-buildvcs=false", "-o", program]
        subprocess.run(command, cwd=GO / package, check=True)
        return program

    return build


@pytest.fixture(scope="session")
def go_clients(go_program):
    """A program that runs the Go clients against a given server."""
    return go_program("internal/driver")


@pytest.fixture(scope="session")
def drive(go_program):
    """Gives cases to Go's tokenizer or chat template at a path, and returns the answers."""
    program = go_program("chat/internal/driver")
    return lambda path, cases: json.loads(
        subprocess.check_output([program, path], input=json.dumps(cases).encode())
    )
