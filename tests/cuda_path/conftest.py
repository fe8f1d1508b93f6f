import importlib.util
from functools import cache

import pytest

from tests.cuda_path import interpreter

# Triton exists only for Linux, and torch's CPU builds do not bring it.
if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def interpreted():
    """Calls a function of an importable module under Triton's interpreter."""
    with interpreter.start() as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))
