"""Finds the rivals of long lexemes: other readings that may want the same byte at the same time.

It visits each set of places that the network can be at after some text.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from ..lark import GrammarError
from .fuel import Fuel
from .network import END, START, Network, Step
from .nodes import Lexeme, Node, Tokens
from .ranges import Ranges

# A place comes with whether its lexeme has only just begun, since a lexeme may follow itself.
_Places = frozenset[tuple[int, bool]]


@dataclass
class Rivals:
    """The lexemes that have rivals, and for each loop the first bytes that rivals want."""

    lexemes: set[Lexeme] = field(default_factory=set)
    loops: defaultdict[Node, int] = field(default_factory=lambda: defaultdict(int))


def find(root: Node, end_ids: Collection[int], fuel: Fuel) -> Rivals:
    network, rivals = Network(root, fuel), Rivals()
    steps = [step for each in network.steps.values() for step in each]
    bits = _as_bits({step.reads for step in steps}, fuel)
    for step in steps:
        if _may_end(step, end_ids) and (END, False) not in _reach(network, [step.target], fuel):
            raise GrammarError("a token that ends the output must come last")
        if step.lexeme and step.lexeme[0].may_prevail:  # It still must not swallow what follows.
            contests = _contests(network, _reach(network, [step.target], fuel), fuel)
            if any(each.lexeme == step.lexeme for each, _ in contests):
                rivals.lexemes.add(step.lexeme[0])
    waiting = [_reach(network, [START], fuel)]
    seen = set(waiting)
    for places in waiting:  # The list grows on the way.
        for step, contested in _contests(network, places, fuel):
            if step.lexeme and not step.lexeme[0].may_prevail:
                rivals.lexemes.add(step.lexeme[0])
            elif step.loop:
                rivals.loops[step.loop] |= contested
        targets: defaultdict[int, list[int]] = defaultdict(list)
        for step in (step for at, _ in places for step in network.steps[at]):
            targets[bits[step.reads]].append(step.target)
        for each in _partition(targets, fuel):
            if (after := _reach(network, each, fuel)) not in seen:
                seen.add(after)
                waiting.append(after)
    return rivals


def _may_end(step: Step, end_ids: Collection[int]) -> bool:
    reads = step.reads
    return isinstance(reads, Tokens) and not reads.is_negated and reads.ids <= set(end_ids)


def _reader(step: Step, is_new: bool) -> Hashable:
    """Steps of one reader are not each other's rivals. All single characters are one reader."""
    if step.lexeme:
        return step.lexeme[0].family or step.lexeme, is_new
    return step.loop and (step.loop, step.target)


def _contests(network: Network, places: _Places, fuel: Fuel) -> list[tuple[Step, int]]:
    """Return each step from these places that has rivals, and the first bytes that they share."""
    here = [(step, _reader(step, is_new)) for at, is_new in places for step in network.steps[at]]
    fuel.spend(6 + 2 * len(here))
    readers: defaultdict[Hashable, int] = defaultdict(int)
    for step, reader in here:
        if not isinstance(step.reads, Tokens):
            readers[reader] |= network.first_bytes(step.reads)
    # llguidance reads a token as a token whenever it may, so that text could never begin.
    if readers and any(
        isinstance(step.reads, Tokens) and step.reads.is_negated for step, _ in here
    ):
        raise GrammarError("text must not begin where any_tokens or the like may go on")
    wanted = contested = 0
    for each in readers.values():
        contested |= wanted & each
        wanted |= each
    return [(step, shared) for step, reader in here if (shared := contested & readers[reader])]


def _reach(network: Network, starts: Iterable[int], fuel: Fuel) -> _Places:
    """Return the places with something to do that can be reached without reading."""
    waiting = [(at, False) for at in starts]
    seen, found = set(waiting), set()
    while waiting:
        at, is_new = waiting.pop()
        is_new = is_new or at in network.entries
        if (steps := network.steps[at]) or at == END:
            found.add((at, is_new and any(step.lexeme for step in steps)))
        for after in network.skips[at]:
            if (after, is_new) not in seen:
                seen.add((after, is_new))
                waiting.append((after, is_new))
    fuel.spend(2 + len(seen))
    return frozenset(found)


def _partition(targets: dict[int, list[int]], fuel: Fuel) -> list[list[int]]:
    """Return the sets of targets that one character or token can lead to."""
    parts: list[tuple[int, list[int]]] = []
    taken = 0
    for bits, places in targets.items():
        if bits & taken:
            fuel.spend(sum(1 + (len(old) + len(places)) // 16 for _, old in parts))
            shared = [(each & bits, old + places) for each, old in parts if each & bits]
            parts = shared + [(each & ~bits, old) for each, old in parts if each & ~bits]
        if bits & ~taken:
            parts.append((bits & ~taken, places))
        taken |= bits
    return [places for _, places in parts]


def _as_bits(labels: set[Ranges | Tokens], fuel: Fuel) -> dict[Ranges | Tokens, int]:
    """Give a bit to each stretch of characters, and to each token, that the labels tell apart."""
    sets = [each for each in labels if not isinstance(each, Tokens)]
    tokens = [each for each in labels if isinstance(each, Tokens)]
    cuts = sorted({edge for each in sets for low, high in each for edge in (low, high + 1)})
    numbers = {token: at for at, token in enumerate({id for each in tokens for id in each.ids})}
    size = sum(map(len, sets)) + sum(len(each.ids) + 1 for each in tokens)
    fuel.spend(size * (1 + (len(cuts) + len(numbers)) // 2000))
    bits: dict[Ranges | Tokens, int] = {}
    for members in sets:
        ends = ((bisect.bisect(cuts, low), bisect.bisect(cuts, high)) for low, high in members)
        bits[members] = sum((2 << high) - (1 << low) for low, high in ends)
    for each in tokens:
        named = sum(1 << numbers[token] for token in each.ids)
        every = (2 << len(numbers)) - 1  # The last bit stands for the tokens that none names.
        bits[each] = (every - named if each.is_negated else named) << len(cuts) + 1
    return bits
