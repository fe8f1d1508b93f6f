"""Runs step plans on sim. A position's "KV" is the hash of the tokens up to it.

It is read back through the page table, so a stale or wrongly shared page changes the output.
With --sim-recurrent the latest hash is read from the state slot instead, and changes in place.
"""

import functools
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ..config import ServerConfig
from ..engine.conditioning import Conditioning
from ..engine.events import Token
from ..engine.runner import Capacity, DecodeBatch, Outcome, Span, StepPlan
from .language import Language, next_state
from .sampler import Choices
from .shortlist import Shortlist
from .timing import StepTimer

STATE_BYTES = 8
_LOGITS_PER_PASS = 1 << 19


class SimRunner:
    """The `Runner` of sim, on the engine's thread. A page takes memory only once it is used."""

    def __init__(
        self,
        language: Language | Shortlist,
        capacity: Capacity,
        config: ServerConfig,
        salt: Callable[[Conditioning], int] | None = None,
    ) -> None:
        """`salt` stands for the weights and the adapter. It is hashed with each token."""
        self.capacity, self._language, self._config, self._salt = capacity, language, config, salt
        blank = bytes(STATE_BYTES * capacity.page_size)
        self._pages: defaultdict[int, array[int]] = defaultdict(lambda: array("Q", blank))
        self._slots: dict[int, int] = {}
        self._timer = StepTimer(config)

    def run(self, plan: StepPlan) -> list[Outcome]:
        self._timer.begin()
        pages, size = self._pages, self.capacity.page_size
        for source, target in plan.page_copies:
            pages[target] = pages[source][:]
        for source, target in plan.state_copies:
            self._slots[target] = self._slots[source]
        for page_ids, positions, data in plan.kv_imports:
            for position, (state,) in zip(positions, struct.iter_unpack("<Q", data), strict=True):
                pages[page_ids[position // size]][position % size] = state
        read = self._decode(plan.batch)
        states = [self._compute(span, read) for span in plan.others]
        picks = [pick for span in plan.others for pick in span.picks]
        singles, rows = self._sample(read, Choices.of(picks, plan.batch)), len(plan.batch.tables)
        outcomes, end = singles[:rows], rows
        for span, span_states in zip(plan.others, states, strict=True):
            start, end = end, end + len(span.picks)
            vectors = None if span.vectors_from is None else self._vectors(span, span_states)
            kv = self._export(span) if span.exports_kv else b""
            outcomes.append(Outcome([each.tokens[0] for each in singles[start:end]], vectors, kv))
        plan.meanwhile()
        self._timer.wait_out(plan)
        return outcomes

    def read_pages(self, page_ids: Sequence[int]) -> bytes:
        states = [state for page_id in page_ids for state in self._pages[page_id]]
        return struct.pack(f"<{len(states)}Q", *states)

    def _decode(self, batch: DecodeBatch) -> list[int]:
        """Return the state after each row's token."""
        pages, slots, size, states = self._pages, self._slots, self.capacity.page_size, []
        inputs = batch.token_ids
        if salt := self._salt:
            rows = zip(inputs, batch.requests, strict=True)
            inputs = [token_id + salt(request.conditioning) for token_id, request in rows]
        for token_id, at, table in zip(inputs, batch.positions, batch.tables, strict=True):
            page, offset, slot = pages[table.page_ids[at // size]], at % size, table.state_slot
            if slot is None:
                before = page if offset else pages[table.page_ids[at // size - 1]]
                page[offset] = state = next_state(before[offset - 1], token_id)
            else:
                page[offset] = slots[slot] = state = next_state(slots[slot], token_id)
            states.append(state)
        return states

    def _compute(self, span: Span, read: list[int]) -> list[int]:
        """Return the state after each token, and add those that the span's picks read to `read`."""
        pages, page_ids, size = self._pages, span.page_ids, self.capacity.page_size
        position = start = span.start
        if not start:
            state = 0
        elif span.state_slot is None:
            state = pages[page_ids[(start - 1) // size]][(start - 1) % size]
        else:
            state = self._slots[span.state_slot]
        states, inputs = [], _with_inserts(span) if span.conditioning.inserts else span.token_ids
        if salt := self._salt and self._salt(span.conditioning):
            inputs = [token_id + salt for token_id in inputs]
        for token_id in inputs:
            pages[page_ids[position // size]][position % size] = state = next_state(state, token_id)
            states.append(state)
            position += 1
        if span.state_slot is not None:
            self._slots[span.state_slot] = state
        for pick in span.picks:
            read.append(states[pick.position - start])
        return states

    def _sample(self, read: list[int], choices: Choices) -> list[Outcome]:
        """Return an outcome with one token for each state."""
        if not read:
            return []
        rows, outcomes = max(_LOGITS_PER_PASS // self._language.row_width, 1), list[Outcome]()
        for at in range(0, len(read), rows):
            chosen = self._language.choose(read[at : at + rows], choices.part(at, at + rows))
            outcomes += map(_bare_outcome, chosen.token_ids)
            for row, token in chosen.details.items():
                outcomes[at + row] = Outcome((token,))
        return outcomes

    def _vectors(self, span: Span, states: list[int]) -> "array[float]":
        assert span.vectors_from is not None
        rows = self._language.hidden(states[span.vectors_from - span.start :])
        if self._config.is_embedding:
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return array("f", rows.tobytes())

    def _export(self, span: Span) -> bytes:
        return self.read_pages(span.page_ids)[: (span.end - 1) * STATE_BYTES]


@functools.lru_cache(1 << 12)  # Finding an outcome is quicker than making it.
def _bare_outcome(token_id: int) -> Outcome:
    return Outcome((Token(token_id),))


def _with_inserts(span: Span) -> list[int]:
    inputs = list(span.token_ids)
    for insert in span.conditioning.inserts_within(span.start, span.end):
        width = len(insert.values) // (insert.end - insert.start)
        for position in range(max(insert.start, span.start), min(insert.end, span.end)):
            first = (position - insert.start) * width
            inputs[position - span.start] = zlib.crc32(insert.values[first : first + width])
    return inputs
