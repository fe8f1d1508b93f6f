"""The tokens of a dialogue, as a tree in which each turn holds only what it added."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...engine.conditioning import Insert

History = tuple[tuple[int, ...], tuple[Insert, ...]]

_TURN_BYTES = 512  # A turn takes about this much memory beside its tokens, vectors and id.


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    """A prompt and its output. The first `start` tokens are the parent's, and are not copied."""

    request_id: str
    parent: "Turn | None"
    start: int
    tokens: "array[int]"
    prompt_end: int
    inserts: tuple[Insert, ...]  # These belong to `tokens`, at their places in the whole history.

    def __repr__(self) -> str:
        return f"Turn({self.request_id!r})"  # The default would recurse through the ancestors.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def size_bytes(self) -> int:
        values = len(self.tokens) + sum(len(insert.values) for insert in self.inserts)
        return _TURN_BYTES + 4 * (values + len(self.request_id))

    def history(self) -> History:
        """Return all tokens up to this turn's end, and the inserts that begin among them."""
        tokens, inserts = array("I"), list[Insert]()
        for turn, end in reversed(list(self._stretches())):
            tokens += turn.tokens[: end - turn.start]
            inserts += (insert for insert in turn.inserts if insert.start < end)
        return tuple(tokens), tuple(inserts)

    def _stretches(self) -> Iterator[tuple["Turn", int]]:
        """Yield the turns that have a part in the history, last first, and where each part ends."""
        turn: Turn | None = self
        end = self.end
        while turn is not None and end:
            if turn.start < end:
                yield turn, end
                end = turn.start
            turn = turn.parent


class TurnTree:
    """One session's finished turns. It belongs to the event loop.

    A turn whose id was used again loses its name, but stays for its descendants' sake. So the count
    and the size cover all that is kept in memory.
    """

    def __init__(self) -> None:
        self.latest: Turn | None = None
        self.size_bytes = 0
        self._named: dict[str, Turn] = {}
        self._children: dict[Turn | None, list[Turn]] = {None: []}

    def __len__(self) -> int:
        return len(self._children) - 1

    def __contains__(self, turn: Turn | None) -> bool:
        """None stands for the root, which is always there."""
        return turn in self._children

    def find(self, request_id: str) -> Turn | None:
        return self._named.get(request_id)

    def add(self, prompt: Turn, name: str, output: "array[int]", *, is_shared: bool) -> None:
        """Keep one sample. A prompt that several share is kept once, as a turn without a name."""
        if not is_shared:
            turn = replace(prompt, tokens=prompt.tokens + output)
        else:
            if prompt not in self:
                self._link(prompt)
            turn = Turn(name, prompt, prompt.end, output, prompt.end, ())
        self._link(turn)
        self._named[name] = self.latest = turn

    def descendants(self, parent: Turn | None) -> list[Turn]:
        found = list(self._children[parent])
        for turn in found:  # The list grows meanwhile.
            found += self._children[turn]
        return found

    def drop_descendants(self, parent: Turn | None) -> None:
        for turn in self.descendants(parent):
            del self._children[turn]
            self.size_bytes -= turn.size_bytes
            if self._named.get(turn.request_id) is turn:
                del self._named[turn.request_id]
        self._children[parent] = []
        if self.latest not in self:
            self.latest = parent

    def _link(self, turn: Turn) -> None:
        self._children[turn.parent].append(turn)
        self._children[turn] = []
        self.size_bytes += turn.size_bytes
