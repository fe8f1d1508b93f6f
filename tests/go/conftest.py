"""The Go client against the reference server, and against the Python client."""

import json
import subprocess

import pytest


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
