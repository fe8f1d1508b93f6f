from functools import cache

import pytest

from tests.support import foreign
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """The folder of a causal model that runs through transformers."""
    return cache(lambda kind: foreign.write_causal(kind, tmp_path_factory.mktemp(kind)))
