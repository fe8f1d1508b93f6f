"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text through until a stop string appears, and never shows part of one.

    It follows one text, and one thread uses it at a time.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        if isinstance(stops, str):
            raise TypeError(f"stops must be a sequence of strings, got the string {stops!r}")
        if "" in stops:
            raise ValueError("stops must not hold an empty string")
        self._stops = tuple(stops)
        self._held = ""
        self._matched: str | None = None

    @property
    def matched(self) -> str | None:
        """The stop string found. Of several found by one `feed`, the first in the list."""
        return self._matched

    @property
    def holding(self) -> bool:
        """Whether the text so far ends in what could begin a stop string."""
        return bool(self._held)

    def feed(self, text: str) -> str:
        """Return the text that is now safe to show: none from the earliest match onwards."""
        if self._matched is not None:
            return ""
        text = self._held + text
        if found := [stop for stop in self._stops if stop in text]:
            self._matched, self._held = found[0], ""
            return text[: min(map(text.index, found))]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the held tail, when no more text will come."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Return where the longest tail of `text` that begins `stop` starts, or `len(text)`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
