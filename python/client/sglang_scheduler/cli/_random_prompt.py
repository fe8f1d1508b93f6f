"""Prompts for measuring a worker."""

import random

# These are ordinary tokens in nearly every vocabulary, whose true size SGLang does not report.
_TOKEN_IDS = range(128, 256)


def random_prompt(length: int) -> list[int]:
    """It is unseeded, so that a second run finds nothing in the prefix cache."""
    return random.choices(_TOKEN_IDS, k=length)
