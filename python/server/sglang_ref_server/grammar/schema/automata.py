"""Turns languages into one automaton, and parts of that into patterns that llguidance reads."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from .languages import Language, after, may_end, sets_in
from .patterns import END, PatternError, Ranges, united
from .work import spend

_MOST_STATES, _MOST_CHARS, _MOST_DEPTH = 4000, 100_000, 80
_SURROGATES = (0xD800, 0xE000)  # No output holds these.
_TOO_LARGE = "the patterns and lengths together are too intricate"

Verdict = frozenset[int]  # These are the numbers of the languages that hold a string.
_Text = tuple[str, int]  # This is a pattern, and how deep its groups nest.


class Automaton:
    """Reads a string in several languages at once. It does not change once it is built."""

    def __init__(self, languages: Sequence[Language]) -> None:
        self._classes = _classes(list(sets_in(languages)))
        self._moves: list[list[int]] = []
        self.verdicts: list[Verdict] = []
        states = [tuple(enumerate(languages))]
        numbers: dict[object, int] = {}  # The start is not here, since only there `^` holds.
        for state in states:  # The list grows on the way.
            is_first, moves = not self._moves, []
            self.verdicts.append(frozenset(at for at, each in state if may_end(each, is_first)))
            for ranges in self._classes:
                spend()
                rests = ((at, after(each, ranges[0][0], is_first)) for at, each in state)
                following = tuple(pair for pair in rests if pair[1] is not False)
                moves.append(numbers.setdefault(following, len(states)))
                if moves[-1] == len(states):
                    states.append(following)
            self._moves.append(moves)
            if len(states) > _MOST_STATES:
                raise PatternError(_TOO_LARGE)

    def pattern(self, wanted: Callable[[Verdict], bool]) -> str | None:
        """Write the strings with the wanted verdicts as a pattern, if there are any."""
        finals = list(map(wanted, self.verdicts))
        if not any(finals):
            return None
        blocks = self._equivalents(finals)
        first, last = -1, -2
        edges: dict[int, dict[int, _Text]] = {first: {blocks[0]: ("", 0)}}
        for block, state in {block: state for state, block in enumerate(blocks)}.items():
            sets: dict[int, list[tuple[int, int]]] = {}
            for ranges, target in zip(self._classes, self._moves[state], strict=True):
                sets.setdefault(blocks[target], []).extend(ranges)
            if finals[state] or sets.keys() != {block}:
                edges[block] = {target: (_set(united(each)), 0) for target, each in sets.items()}
                edges[block] |= {last: ("", 0)} if finals[state] else {}
        return f"^(?:{_eliminate(edges, first, last)})$"

    def _equivalents(self, finals: list[bool]) -> list[int]:
        """Number the states so that those which no string tells apart share a number."""
        blocks = list(map(int, finals))
        while True:
            spend(len(blocks) * (1 + len(self._classes) / 20))
            numbers: dict[object, int] = {}
            finer = [
                numbers.setdefault((block, *map(blocks.__getitem__, moves)), len(numbers))
                for block, moves in zip(blocks, self._moves, strict=True)
            ]
            if len(numbers) == len(set(blocks)):
                return finer
            blocks = finer


def _classes(sets: list[Ranges]) -> list[Ranges]:
    """Group the characters that belong to just the same sets."""
    changes: dict[int, int] = dict.fromkeys((0, *_SURROGATES, END), 0)
    for at, ranges in enumerate(sets):
        spend(len(ranges))
        for edge in (edge for pair in ranges for edge in pair):
            changes[edge] = changes.get(edge, 0) ^ (1 << at)
    edges, members = sorted(changes), 0
    groups: dict[int, list[tuple[int, int]]] = {}
    for low, high in itertools.pairwise(edges):
        members ^= changes[low]
        if not _SURROGATES[0] <= low < _SURROGATES[1]:
            groups.setdefault(members, []).append((low, high))
    return list(map(united, groups.values()))


def _set(ranges: Iterable[tuple[int, int]]) -> str:
    def spelled(code: int) -> str:
        if code < 128 and not chr(code).isalnum():
            return f"\\x{code:02x}"
        return chr(code)

    spans = (spelled(low) + f"-{spelled(high - 1)}" * (high > low + 1) for low, high in ranges)
    return f"[{''.join(spans)}]"


def _eliminate(edges: dict[int, dict[int, _Text]], first: int, last: int) -> str:
    """Take the states out one by one, those with the fewest paths through them first."""
    sources: dict[int, set[int]] = {state: set() for state in (*edges, last)}
    for state in edges:
        edges[state] = {to: text for to, text in edges[state].items() if to in sources}
        for to in edges[state]:
            sources[to].add(state)

    def paths(state: int) -> tuple[int, int]:
        return len(sources[state] - {state}) * len(edges[state].keys() - {state}), -state

    while len(edges) > 1:
        spend(len(edges))
        state = min(edges.keys() - {first}, key=paths)
        exits = edges.pop(state)
        loop, loop_depth = exits.pop(state, ("", -1))
        for to in exits:
            sources[to].discard(state)
        for source in sources.pop(state) - {state}:
            before, before_depth = edges[source].pop(state)
            for to, (behind, behind_depth) in exits.items():
                text = before + (loop and f"(?:{loop})*") + behind
                depth = max(before_depth, loop_depth + 1, behind_depth)
                if (other := edges[source].get(to)) is not None:
                    text, depth = f"(?:{other[0]}|{text})", max(depth, other[1]) + 1
                spend(1 + len(text) / 1000)
                if len(text) > _MOST_CHARS or depth > _MOST_DEPTH:
                    raise PatternError(_TOO_LARGE)
                edges[source][to] = text, depth
                sources[to].add(source)
    return edges[first][last][0]
