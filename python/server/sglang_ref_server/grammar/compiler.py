"""Compiles a constraint's text into the start state of an llguidance matcher."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer

from ..engine.request import Constraint
from . import ebnf, lark
from .lark import GrammarError
from .tags import Tags

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Kind = Literal["regex", "json_schema", "ebnf_grammar", "structural_tag"]

# Forcing would allow only the tokenizer's own spelling of fixed text, and so alter the logprobs.
_HEADER = '%llguidance {"no_forcing": true}'
_ANY_JSON = "$$ANY$$"
_CACHED_GRAMMARS = 64
# A lexeme for each character takes far more parser items than llguidance expects.
_ITEMS_PER_TOKEN = 5_000_000
# A request fails if one mask takes longer than this. Masks are made on the engine's thread, and
# those of an ambiguous grammar take ever longer.
_MASK_CPU_S = 0.25
# After a slow mask, its sample sits out nine times as long unless nothing else can run. A slow
# grammar thus gets at most a tenth of the engine's time while other requests wait.
_SLOW_MASK_S, _THROTTLE_FACTOR = 0.01, 9
_STACK_BYTES = 512 << 20  # Only the part of the stack that is used takes memory.
_STACK_SETTING = threading.Lock()


class Compiler:
    """Compiles constraints for one vocabulary, and caches the latest. Threads may share it.

    Requests share a cached start state, so a sample must copy it before it advances.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._vocabulary = functools.lru_cache(4)(self._build_vocabulary)

    def _compile(self, kind: Kind, text: str) -> Constraint:
        try:
            from llguidance import LLMatcher, LLParserLimits
        except ImportError:
            raise GrammarError('the server lacks llguidance: pip install ".[server]"') from None
        if not self._end_ids:
            raise GrammarError("the model has no end-of-sequence token to finish with")
        try:
            start, rules, literals = _translate(kind, text)
            source = "\n".join([_HEADER, f"start: {start}", *rules])
            source.encode()
            vocabulary = self._vocabulary(self._specials_in(literals))
        except RecursionError:
            raise GrammarError("is nested too deeply") from None
        except (UnicodeError, TokenizerError) as error:
            raise GrammarError(str(error)) from None
        limits = LLParserLimits(step_max_items=_ITEMS_PER_TOKEN, verbose_errors=False)
        matcher = _on_a_deep_stack(
            lambda: LLMatcher(vocabulary, source, log_level=0, limits=limits)
        )
        start_state = _GrammarState(matcher, frozenset(self._end_ids), matcher.compute_bitmask())
        if matcher.is_error():
            raise GrammarError(f"does not compile: {_reason(matcher)}")
        return start_state

    def _specials_in(self, literals: Sequence[str]) -> frozenset[int]:
        """Special tokens match no text, unless a tag spells them out."""
        text, spell = "\0".join(literals).encode(), self._tokenizer.token_bytes
        specials = self._tokenizer.special_token_ids.difference(self._end_ids)
        return frozenset(token for token in specials if spell(token) in text)

    def _build_vocabulary(self, spelled: frozenset[int]) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        specials = self._tokenizer.special_token_ids.union(self._end_ids) - spelled
        tokens = [self._tokenizer.token_bytes(token) for token in range(self._vocab_size)]
        source = _Vocabulary(tokens, self._end_ids[0], specials)
        return LLTokenizer(TokenizerWrapper(source), eos_token=list(self._end_ids))


class _Vocabulary:
    """What llguidance reads of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_id: int, specials: frozenset[int]) -> None:
        self.tokens, self.eos_token_id = tokens, end_id
        self.special_token_ids = sorted(token for token in specials if token < len(tokens))

    def __call__(self, _: Any) -> list[int]:
        return []  # llguidance encodes text only to force tokens, which is turned off.


class _GrammarState:
    """The `Constraint` of an llguidance matcher. Only the engine's thread advances it.

    Each advance computes the next token's mask at once, and times that.
    """

    def __init__(self, matcher: "LLMatcher", end_ids: frozenset[int], allowed: bytes) -> None:
        self._matcher, self._end_ids = matcher, end_ids
        self.allowed, self.must_end, self.ended = allowed, matcher.is_stopped(), False
        self._throttled_until = 0.0

    @property
    def is_throttled(self) -> bool:
        return time.monotonic() < self._throttled_until

    def copy(self) -> Constraint:
        return _GrammarState(self._matcher.deep_copy(), self._end_ids, self.allowed)

    def advance(self, token_id: int) -> str | None:
        matcher, self.ended = self._matcher, token_id in self._end_ids
        if not self.ended:
            started = time.thread_time()
            matcher.consume_token(token_id)
            self.allowed, self.must_end = matcher.compute_bitmask(), matcher.is_stopped()
            if (spent_s := time.thread_time() - started) > _SLOW_MASK_S:
                self._throttled_until = time.monotonic() + _THROTTLE_FACTOR * spent_s
            if spent_s > _MASK_CPU_S:
                return (
                    f"the constraint took over {_MASK_CPU_S} s for a token; make it less ambiguous"
                )
        return f"the constraint failed: {_reason(matcher)}" if matcher.is_error() else None


def _on_a_deep_stack(work: Callable[[], "LLMatcher"]) -> "LLMatcher":
    """Run the work on a thread with a large stack. Overflowing the usual one ends the process."""
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SETTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _translate(kind: Kind, text: str) -> tuple[str, list[str], list[str]]:
    """Return the start expression, the rules, and the fixed strings that may be special tokens."""
    if kind == "regex":
        return lark.regex(text), [], []
    if kind == "json_schema":
        return lark.json_schema(True if text == _ANY_JSON else lark.parse_json(text)), [], []
    if kind == "ebnf_grammar":
        return *ebnf.translate(text, "ebnf", stands_alone=True), []
    tags = Tags(text)
    return tags.start, tags.rules, tags.literals


def _reason(matcher: "LLMatcher") -> str:
    """Return the matcher's error without its quotes of our Lark, which the caller never saw."""
    lines = [line.strip() for line in matcher.get_error().partition("<backtrace")[0].splitlines()]
    kept = [line for line in lines if not line.partition("|")[0].strip().isdigit()]
    return " ".join(line for line in kept if line.strip("^| ") and line != "<non-verbose>")
