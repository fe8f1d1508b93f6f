"""The latest compiled grammars, and those that are being compiled."""

import asyncio
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from ..engine.request import Constraint
from .child import Child
from .source import Kind

_MOST_GRAMMARS, _MOST_BYTES = 64, 1 << 30

_Key = tuple[Kind, str]


@dataclass(frozen=True, eq=False)
class Compiled:
    """Requests share `start`, so a sample must copy it before it advances."""

    start: Constraint
    size: int  # This is about how many bytes it keeps in memory.
    copy_size: int = 0
    host: Child | None = None


class Cache:
    """Compiles a grammar once for all who ask, and stops when the last of them has left.

    It belongs to the event loop. A hit returns without waiting for anything.
    """

    def __init__(self, compile: Callable[[Kind, str], Coroutine[Any, Any, Compiled]]) -> None:
        self._compile = compile
        self._kept: OrderedDict[_Key, Compiled] = OrderedDict()
        self._running: dict[_Key, asyncio.Task[Compiled]] = {}
        self._callers: Counter[_Key] = Counter()

    async def get(self, kind: Kind, text: str) -> Compiled:
        key = (kind, text)
        if (kept := self._kept.get(key)) and (kept.host is None or kept.host.is_alive):
            self._kept.move_to_end(key)
            return kept
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._add(key))
        self._callers[key] += 1
        try:
            return await asyncio.shield(self._running[key])
        finally:
            self._callers[key] -= 1
            if not self._callers[key]:
                del self._callers[key]
                self._running.pop(key).cancel()

    async def _add(self, key: _Key) -> Compiled:
        self._kept.pop(key, None)
        compiled = await self._compile(*key)
        if compiled.size < _MOST_BYTES:
            self._kept[key] = compiled
        while len(self._kept) > _MOST_GRAMMARS or self._size() > _MOST_BYTES:
            self._kept.popitem(last=False)
        return compiled

    def _size(self) -> int:
        return sum(sys.getsizeof(text) + each.size for (_, text), each in self._kept.items())
