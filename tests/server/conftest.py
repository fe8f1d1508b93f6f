from functools import cache

import pytest


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """The folder of a causal model that runs through transformers."""
    from tests.support import foreign

    return cache(lambda kind: foreign.write_causal(kind, tmp_path_factory.mktemp(kind)))
