"""Matches patterns against a text that is still growing."""

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeAlias

from sglang_scheduler.text._replies.pattern import Op, Pattern

# The table's patterns take a few steps for a character. These bounds stop a hostile one.
_FREE_STEPS, _STEPS_PER_CHAR = 5000, 200
# `.*?` stops at each multiple of this, where it can learn that an earlier attempt failed.
_STRIDE = 256
_TEXT, _CLASS, _SPLIT, _JUMP, _SKIP, _SAVE, _LOOK, _LOOKED, _START, _END, _MATCH = Op

_Saved: TypeAlias = "tuple[str, bool, int, _Saved] | None"  # The latest end of a group is first.
_Place: TypeAlias = tuple[int, int]  # This is an instruction and a position in the text.
# A frame is a split's place, and where to go on if its branch fails, or None if nowhere is left.
# A look-ahead's frame has no place, and holds the look-ahead's own instruction.
_Frame: TypeAlias = tuple[_Place | None, int | None, int, _Saved]


class TooSlowError(ValueError):
    """A pattern needs far more steps than the text has characters."""


class Match(NamedTuple):
    end: int
    saved: _Saved = None


UNDECIDED: Final = Match(-1)
"""More text must come before it is known whether the pattern matches."""


@dataclass(slots=True)
class _Run:
    """One pattern's latest attempt, and what all its attempts have learnt."""

    start: tuple[int, int] | None = None
    result: Match | None = None
    thread: tuple[int, int, _Saved] = (0, 0, None)
    stack: list[_Frame] = field(default_factory=list)
    tried: set[_Place] = field(default_factory=set)
    """No match goes through these places, unless they are still on the stack."""
    proven: set[_Place] = field(default_factory=set)
    """From these places a look-ahead succeeds."""

    def forget_path(self) -> None:
        """End the attempt. The places on its stack have not failed."""
        if self.stack:
            self.tried.difference_update(frame[0] for frame in self.stack)
            self.stack.clear()


class Scanner:
    """Holds one text, and matches patterns in it by backtracking. One thread uses it at a time.

    An attempt that needs more text pauses, and resumes when it is asked for again. So the result
    never depends on how the text arrived. No branch is tried twice at one position, even by
    attempts that start apart, so the steps are linear in the text's length.
    """

    def __init__(self, text: str = "", *, is_whole: bool = False) -> None:
        self.text = text
        self.is_whole = is_whole
        self.anchor = 0
        r"""`\G` matches here."""
        self.steps = 0
        self._runs: dict[Pattern, _Run] = {}

    def extend(self, more: str) -> None:
        # CPython grows a string in place, instead of copying it, only if a local alone holds it.
        text, self.text = self.text, ""
        text += more
        self.text = text

    def match(self, pattern: Pattern, at: int) -> Match | None:
        """Match at this position. After `UNDECIDED`, ask the same again when the text has grown."""
        run = self._runs.get(pattern) or self._runs.setdefault(pattern, _Run())
        if run.start != (at, self.anchor):
            run.forget_path()
            run.start, run.result, run.thread = (at, self.anchor), UNDECIDED, (0, at, None)
        if run.result is UNDECIDED:
            run.result = self._resume(pattern, run)
        return run.result

    def groups(self, match: Match) -> dict[str, str]:
        """Return the text of each named group that took part."""
        ends: dict[tuple[str, bool], int] = {}
        saved = match.saved
        while saved is not None:
            name, is_end, at, saved = saved
            ends.setdefault((name, is_end), at)
        return {
            name: self.text[at : ends.get((name, True), match.end)]
            for (name, is_end), at in ends.items()
            if not is_end
        }

    def so_far(self, pattern: Pattern) -> Match:
        """Return what an undecided attempt has matched."""
        return Match(*self._runs[pattern].thread[1:])

    def _resume(self, pattern: Pattern, run: _Run) -> Match | None:
        text, size, is_whole, program = self.text, len(self.text), self.is_whole, pattern.program
        stack, tried, proven = run.stack, run.tried, run.proven
        pc, at, saved = run.thread
        allowed = _FREE_STEPS + _STEPS_PER_CHAR * size
        first: Any
        for self.steps in range(self.steps + 1, allowed):  # noqa: B020
            op, first, second = program[pc]
            if op is _SPLIT or op is _SKIP:
                place = pc, at
                if place in proven:
                    op = _LOOKED
            if op is _TEXT:
                if text.startswith(first, at):
                    pc, at = pc + 1, at + len(first)
                    continue
                if not is_whole and at + len(first) > size and first.startswith(text[at:]):
                    break
            elif op is _CLASS:
                if second(text, at):
                    pc, at = pc + 1, at + 1
                    continue
                if at == size and not is_whole:
                    break
            elif op is _SPLIT:
                if place not in tried:
                    tried.add(place)
                    stack.append((place, pc + second, at, saved))
                    pc += first
                    continue
            elif op is _SKIP:
                if place not in tried:
                    if at == size and not is_whole:
                        break
                    tried.add(place)
                    stop = min(at - at % _STRIDE + _STRIDE, size)
                    found = pattern.after_skip[pc].search(text, at + 1, stop)
                    later = found.start() if found else stop
                    stack.append((place, pc if at < size else None, later, saved))
                    pc += 1
                    continue
            elif op is _JUMP:
                pc += first
                continue
            elif op is _SAVE:
                pc, saved = pc + 1, (first, second, at, saved)
                continue
            elif op is _LOOK:
                stack.append((None, pc, at, saved))
                pc += 1
                continue
            elif op is _LOOKED:
                while (frame := stack.pop())[0] is not None:
                    proven.add(frame[0])
                _, look, at, saved = frame
                assert look is not None
                if not program[look][2]:
                    pc = look + program[look][1]
                    continue
            elif op is _MATCH:
                run.forget_path()
                return Match(at, saved)
            elif op is _END and at == size and not is_whole:
                break
            elif at == (size if op is _END else self.anchor):
                pc += 1
                continue
            if (thread := _backtrack(pattern, stack)) is None:
                return None
            pc, at, saved = thread
        else:
            raise TooSlowError(f"the pattern {pattern.source!r:.80} is too slow to match")
        run.thread = pc, at, saved
        return UNDECIDED


def _backtrack(pattern: Pattern, stack: list[_Frame]) -> tuple[int, int, _Saved] | None:
    """Return the latest branch that is left to try."""
    while stack:
        place, pc, at, saved = stack.pop()
        if pc is None:
            continue
        if place is not None:
            stack.append((place, None, 0, None))
            return pc, at, saved
        _, past, is_negative = pattern.program[pc]
        if is_negative:
            return pc + past, at, saved
    return None
