from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A recipe's folder, by name. It is shared, so a test that changes it makes a copy."""
    from tests.support.checkpoints import write_checkpoint

    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """The folder of a causal model that runs through transformers."""
    from tests.support import foreign

    return cache(lambda kind: foreign.write_causal(kind, tmp_path_factory.mktemp(kind)))
