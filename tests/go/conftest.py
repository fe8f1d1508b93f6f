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


@pytest.fixture(scope="session")
def read_in_go(go_program):
    """Gives chats to Go's StreamReply, and returns each one's samples as messages."""
    program = go_program("chat/internal/readback")

    def read(cases, *, address="", folder=""):
        answers = json.loads(
            subprocess.check_output([program, address, folder], input=json.dumps(cases).encode())
        )
        assert [each["streamed"] for each in answers] == [each["whole"] for each in answers]
        return [each["whole"] for each in answers]

    return read
