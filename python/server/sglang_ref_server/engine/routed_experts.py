"""The experts that one sample's tokens were routed to."""

from dataclasses import dataclass, field, replace


@dataclass(slots=True)
class ExpertRows:
    """Gathers a row for each position from `start` on, on the engine's thread.

    A row is taken once, in the first step that reaches its position. So it outlives the sample's
    pages, and belongs to the pass that drew the next token even if the weights change later.
    """

    start: int
    end: int  # There are rows from `start` up to here.
    shared: bytes = b""  # A request's samples have one copy of the prompt's rows.
    own: bytearray = field(default_factory=bytearray)
    row_bytes: int = 0

    def wanted_before(self, end: int) -> int | None:
        """Return the first position before `end` that has no row yet."""
        return self.end if self.end < end else None

    def add(self, rows: bytes, end: int, computed: int) -> None:
        """Take the wanted rows up to `end`. Those from `computed` on are a rejected draft's."""
        self.row_bytes = len(rows) // (end - self.end)
        self.own += rows[: (computed - self.end) * self.row_bytes]
        self.end = computed

    def fork(self) -> "ExpertRows":
        if self.own:
            self.shared, self.own = self.shared + self.own, bytearray()
        return replace(self, own=bytearray())

    def up_to(self, end: int) -> tuple[memoryview, ...]:
        """Return the rows before `end` as runs, or none if some were never computed."""
        left = (end - self.start) * self.row_bytes if self.start < end <= self.end else 0
        first = memoryview(self.shared)[:left]
        return first, memoryview(self.own)[: left - len(first)]
