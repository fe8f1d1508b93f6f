"""Searches prompts for the patterns of rules, so that no pattern can hold up the server.

RE2 never backtracks, and Go's regexp has its syntax. Its time is still the text's length times the
program's size at worst, and a search cannot be stopped. So a large one goes to a child process.
"""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from ...child import Child
from .. import executors, limits
from ..errors import backend_errors

_STEPS_ON_THE_LOOP = 1_000_000  # At worst they take some milliseconds.
_ESCAPE = re.compile(r"\\Q.*?(?:\\E|\Z)|\\.", re.DOTALL)


class Pattern:
    """A rule's `prompt_regex`. Any thread may use it."""

    def __init__(self, source: str) -> None:
        """Raises ValueError, with a text that begins with the field."""
        import re2

        if r"\C" in _ESCAPE.findall(source):  # Go has no way to match a lone byte.
            raise ValueError(r"prompt_regex must not have \C")
        options = re2.Options()
        options.log_errors, options.never_capture = False, True
        options.max_mem = limits.PATTERN_MEMORY_BYTES
        try:
            self._compiled: Any = re2.compile(source.encode(), options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise ValueError(f"prompt_regex is refused by RE2: {reason:.200}") from None
        self.source = source
        self.instructions: int = self._compiled.programsize

    def is_in(self, text: bytes) -> bool:
        return self._compiled.search(text) is not None


class Searcher:
    """Belongs to the event loop. A search in the child ends when its caller leaves."""

    def __init__(self, pool: executors.Pool) -> None:
        self._pool, self._child = pool, Child(_found)

    async def found(self, patterns: Collection[Pattern], text: str) -> set[str]:
        """Return the sources of the patterns that some part of the text matches."""
        data = text.encode(errors="replace")
        if len(data) * sum(each.instructions for each in patterns) <= _STEPS_ON_THE_LOOP:
            return {each.source for each in patterns if each.is_in(data)}
        sources = {each.source for each in patterns}
        with backend_errors("prompt_regex"):
            return await executors.run(self._pool, partial(self._child, sources, data))


def _found(sources: set[str], text: bytes) -> set[str]:
    return {source for source in sources if Pattern(source).is_in(text)}
