"""How a check says that it failed or does not apply. A check that returns has passed."""

from typing import NoReturn

_LONGEST_TEXT = 400  # A server's values may be of any length, so messages cut them here.


class Failed(Exception):
    """The server broke a promise of its protocol."""

    def __init__(self, what: str, expected: str, actual: str) -> None:
        super().__init__(f"{what}\n  expected: {clip(expected)}\n  actual:   {clip(actual)}")


class Skipped(Exception):
    """The server lacks an ability, or the user has not allowed the check."""


def clip(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


def fail(what: str, expected: str, actual: object) -> NoReturn:
    raise Failed(what, expected, repr(actual))


def expect(holds: object, what: str, expected: str, actual: object) -> None:
    if not holds:
        fail(what, expected, actual)


def equal(what: str, actual: object, expected: object) -> None:
    expect(actual == expected, what, repr(expected), actual)


def close(what: str, actual: float | None, expected: float | None, tolerance: float) -> None:
    """Expect two values to be within the tolerance. NaN and an absent value always fail."""
    if actual is None or expected is None:
        fail(what, "two values to compare", (expected, actual))
    holds = actual == expected or abs(actual - expected) <= tolerance
    expect(holds, what, f"{expected:.6g} within {tolerance:g}", actual)
