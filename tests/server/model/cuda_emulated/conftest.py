import importlib.util

import pytest

from tests.server.model.cuda_emulated import interpreter

# Triton exists only for Linux, and torch's CPU builds do not bring it.
if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def interpreted():
    """Calls a function of an importable module under Triton's interpreter."""
    with interpreter.start() as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()
