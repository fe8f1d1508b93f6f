"""The automaton that watches free text for its triggers and for the strings that it excludes."""

from collections.abc import Iterator

from .. import lark
from . import ranges
from .fuel import Fuel
from .nodes import Text
from .ranges import Ranges

# llguidance keeps a few parser items for each state in one row, whose size is limited.
_MOST_STATES = 3000


def moves(text: Text, fuel: Fuel) -> Iterator[tuple[int, Ranges, int | str]]:
    """Yield each state, some characters, and the state or the whole trigger that they lead to.

    A state is the longest ending of the text that could still grow into one of the strings. The
    state 0 is the empty one, and the first move is its loop.
    """
    trie: list[dict[str, int]] = [{}]
    found: dict[int, str | None] = {}  # An excluded string is None.
    for word in (*text.excludes, *text.branches):
        fuel.spend(len(word))
        node = 0
        for character in word:
            node = trie[node].setdefault(character, len(trie))
            if node == len(trie):
                trie.append({})
        found[node] = word if word in text.branches else None
    lark.check_parts(len(trie) - 1, "characters in one text's triggers and excludes", _MOST_STATES)
    # This is Aho and Corasick's construction: a state inherits from its longest proper ending.
    steps: dict[int, dict[str, int]] = {}
    waiting = [(0, 0)]
    for state, ending in waiting:  # The list grows on the way.
        inherited = steps.get(ending, {})
        steps[state] = inherited | trie[state]
        fuel.spend(10 + 3 * len(steps[state]))
        for character, child in trie[state].items():
            if (shorter := inherited.get(character, 0)) in found:
                found.setdefault(child, found[shorter])
            if child not in found:
                waiting.append((child, shorter))
        yield state, ranges.negated(ranges.of(steps[state])), 0
        for character, target in steps[state].items():
            if (result := found.get(target, target)) is not None:
                yield state, ((ord(character), ord(character)),), result
