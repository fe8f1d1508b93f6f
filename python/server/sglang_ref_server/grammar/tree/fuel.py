"""Bounds the work of a translation, which a short text can multiply."""

from ..matcher import OutOfFuel

# A unit takes about two microseconds. Nothing can stop a translation in the server's own process.
_IN_SERVER, _IN_CHILD = 40_000, 6_000_000


class Fuel:
    """What one translation may still spend. One thread uses it.

    If it is a `trial`, a child process starts again with more once it has run out.
    """

    def __init__(self, *, is_trial: bool, most: int = _IN_CHILD) -> None:
        self.is_trial, self._left = is_trial, _IN_SERVER if is_trial else most

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise OutOfFuel("is too large or too ambiguous to translate")
