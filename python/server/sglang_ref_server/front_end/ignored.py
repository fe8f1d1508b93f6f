"""The log of the request fields that a stand-in ignores."""

import logging

_log = logging.getLogger(__name__)


class IgnoredFields:
    """Warns of each field once. It belongs to the event loop."""

    def __init__(self) -> None:
        self._warned_of: set[str] = set()

    def note(self, path: str) -> None:
        if path not in self._warned_of:
            self._warned_of.add(path)
            _log.warning("ignoring %s, as the real engine does", path)
