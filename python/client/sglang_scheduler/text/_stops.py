"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text through until a stop string appears, and never shows part of one.

    It follows one text, and one thread uses it at a time. The time that it takes is linear in the
    text, because a place that is ruled out as the start or the end of a stop is not tried again.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        if isinstance(stops, str):
            raise TypeError(f"stops must be a sequence of strings, got the string {stops!r}")
        if not all(isinstance(stop, str) for stop in stops):
            raise TypeError("stops must hold only strings")
        if "" in stops:
            raise ValueError("stops must not hold an empty string")
        self._stops = tuple(stops)
        self._longest = max(map(len, stops), default=0)
        self._initials = "".join([stop[0] for stop in stops])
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
        searched, text = len(self._held), self._held + text
        safe = len(text)
        for stop in self._stops:
            start = searched - len(stop) + 1
            if (start := text.find(stop, start if start > 0 else 0)) >= 0:
                self._matched, safe = self._matched or stop, min(safe, start)
        if self._matched is not None:
            self._held = ""
        else:
            safe = self._start_of_partial(text)
            self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the held tail, when no more text will come."""
        held, self._held = self._held, ""
        return held

    def _start_of_partial(self, text: str) -> int:
        """Return where the longest tail of `text` that begins a stop starts, or `len(text)`."""
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
