"""The index of a corpus, against a plain search."""

import random
from array import array

from sglang_ref_server.engine.corpus import SEPARATOR, Corpus, keys_of


def follow(corpus, ending):
    matched, after = corpus.follow(ending, keys_of(ending))
    return matched, list(after)


def test_nearly_every_place_of_a_long_corpus_is_found():
    rng = random.Random(0)
    tokens = rng.choices(range(200_000), k=150_000)
    corpus, found = Corpus(array("I", tokens), 8), 0
    for end in rng.sample(range(32, len(tokens)), 1000):
        matched, after = follow(corpus, tokens[end - 32 : end])
        assert matched < 3 or (matched, after) == (32, tokens[end : end + 8])
        found += matched == 32
    assert found > 950
    assert follow(corpus, rng.choices(range(200_000), k=32))[0] < 3


def test_the_longer_match_wins_and_a_draft_stays_in_its_document():
    first, second = [*range(10, 22), 1, 2, 3, 50, 51], [1, 2, 3, 60, 61, 62, 63]
    filler = range(1000, 2000)
    corpus = Corpus(array("I", [*first, SEPARATOR, *second, SEPARATOR, *filler]), 8)
    assert follow(corpus, first[:-2]) == (15, [50, 51])
    assert follow(corpus, [9, 2, 3, 60]) == (3, [61, 62, 63])
    assert follow(corpus, [2, 3]) == (0, [])
