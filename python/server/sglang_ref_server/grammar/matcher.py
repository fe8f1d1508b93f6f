"""llguidance's matcher: its vocabulary, its limits, and a sample's position in it."""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .lark import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

SPELLINGS = 8  # A process keeps this many forms of the vocabulary, since each is large.
# A request fails if one mask takes longer than this. Masks are made on the engine's thread, and
# those of an ambiguous grammar take ever longer.
_MASK_CPU_S = 0.25
# These only cut short a mask that is over that time already. Its parser items take more than
# llguidance expects, where there is a lexeme for each character.
_STEP_LIMITS = {
    "step_max_items": 5_000_000,
    "max_items_in_row": 16_384,
    "step_lexer_fuel": 4_000_000,
}
_LEXER_STATES = 250_000  # Each takes a kilobyte or two, until its sample ends.
_UNLIMITED = {"initial_lexer_fuel": 2**60, "max_grammar_size": 2**60}
# After a slow mask, its sample sits out nine times as long unless nothing else can run. A slow
# grammar thus gets at most a tenth of the engine's time while other requests wait.
_SLOW_MASK_S, _THROTTLE_FACTOR = 0.01, 9
_STACK_SETTING = threading.Lock()
_TOO_SLOW = "over 0.25 s for a token; make it less ambiguous"
# These are llguidance's words for its limits, and ours.
_LIMITS_REACHED = {
    "Too many items|items; max is|too many expressions": f"takes {_TOO_SLOW}",
    "too many states": f"needs over {_LEXER_STATES} states of its lexer for one sample",
    "schema too large": "has over 50000 subschemas, counting those that it makes by combining",
    "intersection stack level": "combines subschemas over 128 levels deep",
    "recursion limit exceeded": "nests objects and arrays over 127 levels deep",
    "number of nested parentheses": "nests a pattern over 250 levels deep",
    "determine if regex is empty|relevance check fuel": "combines patterns that are too intricate",
    "lark grammar too deeply nested": "nests groups or formats too deeply",
}


class OutOfFuel(GrammarError):
    """The grammar needs more than llguidance spends by default, so it was not small after all."""


class Form(NamedTuple):
    """A vocabulary as llguidance has it.

    llguidance never reads an end token as text. So one that a tag spells out has an alias, which
    comes after the model's `size` tokens.
    """

    tokenizer: "LLTokenizer"
    size: int
    aliases: dict[int, int]


class Vocabulary:
    """A model's tokens, and llguidance's forms of them. Threads may share it.

    Special tokens match no text, unless a tag spells them out. So there is a form for each set of
    spelled tokens.
    """

    def __init__(self, tokens: list[bytes], specials: Sequence[int], ends: Sequence[int]) -> None:
        self.tokens, self.ends = tokens, list(ends)
        self.specials = [token for token in specials if token < len(tokens) and token not in ends]
        self.form = functools.lru_cache(SPELLINGS)(self._build_form)

    def spelled_in(self, literals: Sequence[str]) -> frozenset[int]:
        text = "\0".join(literals).encode()
        ends = (token for token in self.ends if token < len(self.tokens) and self.tokens[token])
        return frozenset(token for token in (*self.specials, *ends) if self.tokens[token] in text)

    def find(self, token: object) -> int:
        """Return the id of a token that a grammar names by its id or by its text."""
        found = self._ids.get(token.encode()) if isinstance(token, str) else token
        if type(found) is not int or not 0 <= found < len(self.tokens):
            raise GrammarError(f"the model has no token {token!r:.80}")
        return found

    def alias(self, token: int) -> int:
        return len(self.tokens) + self.ends.index(token) if token in self.ends else token

    @functools.cached_property
    def unwritten(self) -> frozenset[int]:
        """These are not among "any token": the ends, and the ids that only pad the vocabulary."""
        padding = (token for token, text in enumerate(self.tokens) if not text)
        return frozenset([*self.ends, *padding])

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self.tokens) if text}

    def _build_form(self, spelled: frozenset[int]) -> Form:
        from llguidance import LLTokenizer, TokenizerWrapper

        aliases = {token: self.alias(token) for token in self.ends if token in spelled}
        extra = [self.tokens[each] if each in aliases else b"" for each in self.ends if aliases]
        hidden = {*self.specials} - spelled | {*self.ends}
        wrapper = TokenizerWrapper(_Tokenizer(self.tokens + extra, self.ends[0], hidden))
        return Form(LLTokenizer(wrapper, eos_token=self.ends), len(self.tokens), aliases)


class _Tokenizer:
    """What llguidance reads of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_id: int, specials: set[int]) -> None:
        self.tokens, self.eos_token_id = tokens, end_id
        self.special_token_ids = sorted(token for token in specials if token < len(tokens))

    def __call__(self, _: Any) -> list[int]:
        return []  # llguidance encodes text only to force tokens, which is turned off.


class Position:
    """What each `Constraint` here has. Only an engine's thread advances one.

    Each advance computes the next token's mask at once, and times that.
    """

    def __init__(self, allowed: bytes, must_end: bool) -> None:
        self.allowed, self.must_end, self.ended = allowed, must_end, False
        self._throttled_until = 0.0

    @property
    def is_throttled(self) -> bool:
        return time.monotonic() < self._throttled_until

    def _throttle(self, spent_s: float) -> None:
        if spent_s > _SLOW_MASK_S:
            self._throttled_until = time.monotonic() + _THROTTLE_FACTOR * spent_s


class MatcherPosition(Position):
    """The `Constraint` of a matcher in this process."""

    def __init__(self, matcher: "LLMatcher", form: Form, allowed: bytes, must_end: bool) -> None:
        super().__init__(allowed, must_end)
        self._matcher, self._form = matcher, form
        self._end_ids = frozenset(form.tokenizer.eos_tokens)

    def copy(self) -> "MatcherPosition":
        return MatcherPosition(self._matcher.deep_copy(), self._form, self.allowed, self.must_end)

    def advance(self, token_id: int) -> str | None:
        matcher, self.ended = self._matcher, token_id in self._end_ids
        if not self.ended:
            started = time.thread_time()
            matcher.consume_token(token_id)
            self.allowed, self.must_end = _mask(matcher, self._form)
            self._throttle(spent_s := time.thread_time() - started)
            if spent_s > _MASK_CPU_S:
                return f"the constraint takes {_TOO_SLOW}"
        return f"the constraint {_reason(matcher, 'failed')}" if matcher.is_error() else None


def _mask(matcher: "LLMatcher", form: Form) -> tuple[bytes, bool]:
    """Return the allowed tokens, and whether all of them end the output."""
    allowed = matcher.compute_bitmask()
    if not form.aliases:
        return allowed, matcher.is_stopped()
    bits, ends = int.from_bytes(allowed, "little"), form.tokenizer.eos_tokens
    for token, alias in form.aliases.items():  # The output ends with it, so it must be complete.
        if bits >> alias & 1 and _completes(matcher, alias):
            bits |= 1 << token
    bits &= (1 << form.size) - 1
    must_end = not bits & ~sum(1 << token for token in set(ends))
    return bits.to_bytes((form.size + 31) // 32 * 4, "little"), must_end


def _completes(matcher: "LLMatcher", token: int) -> bool:
    if not matcher.try_consume_tokens([token]):
        return False
    is_complete = matcher.is_accepting()
    matcher.rollback(1)
    return is_complete


def build(form: Form, source: str, *, is_metered: bool = False) -> MatcherPosition:
    """Compile a grammar. Nothing stops this, and it needs a deep stack.

    If it `is_metered`, llguidance's default limits on a grammar's size apply.
    """
    from llguidance import LLMatcher, LLParserLimits

    sizes: dict[str, Any] = _STEP_LIMITS | ({} if is_metered else _UNLIMITED)
    limits = LLParserLimits(max_lexer_states=_LEXER_STATES, verbose_errors=False, **sizes)
    matcher = LLMatcher(form.tokenizer, source, log_level=0, limits=limits)
    start = MatcherPosition(matcher, form, *_mask(matcher, form))
    if matcher.is_error():
        ran_out = is_metered and re.search("fuel|too big", matcher.get_error())
        raise (OutOfFuel if ran_out else GrammarError)(_reason(matcher, "does not compile"))
    return start


@contextlib.contextmanager
def stack_of(size: int) -> Iterator[None]:
    """Give threads that start inside the block a stack of this size.

    llguidance recurses, and overflowing a stack ends the process. Only the part of a stack that is
    used takes memory.
    """
    with _STACK_SETTING:
        usual = threading.stack_size(size)
        try:
            yield
        finally:
            threading.stack_size(usual)


def _reason(matcher: "LLMatcher", verb: str) -> str:
    """Return the matcher's error without its quotes of our Lark, which the caller never saw."""
    lines = [line.strip() for line in matcher.get_error().partition("<backtrace")[0].splitlines()]
    kept = [line for line in lines if not line.partition("|")[0].strip().isdigit()]
    text = " ".join(line for line in kept if line.strip("^| ") and line != "<non-verbose>")
    reached = (ours for theirs, ours in _LIMITS_REACHED.items() if re.search(theirs, text))
    return next(reached, f"{verb}: {text}")
