"""Decides where a constraint is compiled, so that each compile is short or can be killed.

A thread cannot be stopped, and a matcher cannot move between processes. So there are three ways:

- A small grammar, which `cost.py` proves quick, is compiled on a thread.
- Any other is compiled in a child process. If it turns out light, it is compiled again on a thread,
  so that its masks need no other process.
- A heavy one stays in its child, which then computes its masks.
"""

import asyncio
import contextlib
import functools
import importlib.util
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer

from ..engine.request import Constraint
from . import cost, matcher, schema
from .cache import Cache, Compiled
from .child import Child, TooSlow, greeting
from .child_main import COPIES_BYTES
from .lark import GrammarError
from .source import Kind, is_translated, translate

T = TypeVar("T")

_log = logging.getLogger(__name__)

_SECONDS = 20.0
# A compile first gets a short trial, so that a quick one never queues behind those that take long.
_TRIAL_S = 0.3
_CHILDREN_IN_A_LANE = 4
_HOSTED_BYTES = 4 << 30
_SMALL_BYTES = 4 << 20  # A small grammar is not measured, and counts as this much.
_SMALL_FUEL = 10_000  # Preparing a schema holds the interpreter's lock, which the event loop needs.
_MOST_LOGGED = 20
_STACK_BYTES = 64 << 20  # A light grammar's memory, its stack included, is half of this.


class NoRoom(Exception):
    """The grammar may compile once other requests have ended."""


class _Lane:
    """Compiles that take turns with each other, and an idle child for the next of them."""

    def __init__(self) -> None:
        self.turn = asyncio.Semaphore(_CHILDREN_IN_A_LANE)
        self.spare: Child | None = None


class Compiler:
    """Compiles constraints for one vocabulary. It belongs to the event loop.

    It starts no thread and no process before a grammar needs one.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        self._cache = Cache(self._compile)
        self._small_threads = ThreadPoolExecutor(2, "small grammar")
        self._light_thread = ThreadPoolExecutor(1, "light grammar")
        self._short_texts, self._long_texts, self._long_compiles = _Lane(), _Lane(), _Lane()
        self._hosted: weakref.WeakKeyDictionary[Child, int] = weakref.WeakKeyDictionary()
        # The threads share these two. The set lists the vocabulary's forms in this process.
        self._spellings: set[frozenset[int]] = {frozenset()}
        self._spellings_lock = threading.Lock()

    async def compile(self, kind: Kind, text: str, samples: int = 1) -> Constraint:
        """Return the position before the first token. Cancelling the call stops the work."""
        compiled = await self._cache.get(kind, text)
        if samples * compiled.copy_size > COPIES_BYTES:
            size = f"{compiled.copy_size >> 20} MiB for each of {samples} samples"
            raise GrammarError(f"takes {size}, but the limit is {COPIES_BYTES >> 20} MiB in all")
        return compiled.start

    async def _compile(self, kind: Kind, text: str) -> Compiled:
        if importlib.util.find_spec("llguidance") is None:
            raise GrammarError("the server lacks llguidance. Where it runs: pip install llguidance")
        if not self._end_ids:
            raise GrammarError("the model has no end-of-sequence token to finish with")
        trials = self._long_texts
        if len(text) <= cost.SMALL_CHARS:
            trials = self._short_texts
            start = await _run(self._small_threads, lambda: self._build_if_small(kind, text))
            if start is not None:
                return Compiled(start, _SMALL_BYTES)
        with contextlib.suppress(TooSlow):
            async with trials.turn:
                return await self._compile_in_child(trials, kind, text, _TRIAL_S)
        try:
            async with self._long_compiles.turn:
                return await self._compile_in_child(self._long_compiles, kind, text, _SECONDS)
        except TooSlow:
            raise GrammarError(f"takes over {_SECONDS:g} s to compile") from None

    def _build_if_small(self, kind: Kind, text: str) -> Constraint | None:
        if not is_translated(kind):
            return None
        try:
            with schema.accounted(_SMALL_FUEL) as work:
                source, literals = translate(kind, text, self._vocabulary, is_trial=True)
        except (schema.TooMuchWork, matcher.OutOfFuel):
            return None
        if cost.is_small(source) and self._admits(spelled := self._vocabulary.spelled_in(literals)):
            with contextlib.suppress(matcher.OutOfFuel):
                start = matcher.build(self._vocabulary.form(spelled), source, is_metered=True)
                _log_unenforced(work.unenforced)
                return start
        return None

    async def _compile_in_child(
        self, lane: _Lane, kind: Kind, text: str, timeout_s: float
    ) -> Compiled:
        child = await self._take_child(lane)
        report = await child.compile(kind, text, timeout_s)
        if "error" in report:
            if report["is_clean"]:
                lane.spare = child
            else:
                child.kill()
            raise GrammarError(report["error"])
        _log_unenforced(report["unenforced"])
        if (light := report["light"]) and self._admits(spelled := frozenset(light["spelled"])):
            lane.spare = child
            start = await _run(
                self._light_thread,
                lambda: matcher.build(self._vocabulary.form(spelled), light["source"]),
            )
            return Compiled(start, light["bytes"])
        in_use = sum(size for host, size in self._hosted.items() if host.is_alive)
        if in_use + report["bytes"] > _HOSTED_BYTES:
            child.kill()
            raise NoRoom(f"the large constraints in use take {_HOSTED_BYTES >> 20} MiB")
        self._hosted[child] = report["bytes"]
        return Compiled(child.host(report), report["bytes"], report["copy_bytes"], child)

    async def _take_child(self, lane: _Lane) -> Child:
        child, lane.spare = lane.spare, None
        if child is None or not child.is_alive:
            message = await _run(self._small_threads, lambda: self._greeting)
            try:
                child = Child()
            except OSError as error:
                raise NoRoom(f"no process can be started: {error.strerror}") from None
            await child.greet(message)
        return child

    def _admits(self, spelled: frozenset[int]) -> bool:
        """Building a form holds the interpreter's lock, so callers cannot make us build many."""
        with self._spellings_lock:
            if len(self._spellings) < matcher.SPELLINGS:
                self._spellings.add(spelled)
            return spelled in self._spellings

    @functools.cached_property
    def _vocabulary(self) -> matcher.Vocabulary:
        try:
            tokens = list(map(self._tokenizer.token_bytes, range(self._vocab_size)))
        except TokenizerError as error:
            raise GrammarError(str(error)) from None
        return matcher.Vocabulary(tokens, sorted(self._tokenizer.special_token_ids), self._end_ids)

    @functools.cached_property
    def _greeting(self) -> bytes:
        return greeting(self._vocabulary)


def _log_unenforced(keywords: list[str]) -> None:
    if keywords:
        named = list(dict.fromkeys(keywords))
        more = f" and {len(named) - _MOST_LOGGED} more" if len(named) > _MOST_LOGGED else ""
        _log.warning("A schema is served without enforcing %r%s", named[:_MOST_LOGGED], more)


async def _run(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Cancelling the call withdraws work that has not begun."""
    try:
        with matcher.stack_of(_STACK_BYTES):
            result = threads.submit(work)
    except RuntimeError:
        raise NoRoom("no thread can be started") from None
    return await asyncio.wrap_future(result)
