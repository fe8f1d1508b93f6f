"""What a replay finds in its static buffers."""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from sglang_ref_server.engine.runner import Span
from sglang_ref_server.model import page_tables
from sglang_ref_server.model.device import CAPTURE_LOCK
from sglang_ref_server.model.llama.cuda_graphs import CudaCapture, DecodeGraphs
from sglang_ref_server.model.llama.forward import EagerForward
from tests.server.model.cuda_emulated.stand_ins import capture_on_cpu

PAGE_SIZE, POSITIONS, SPARE_PAGE = 3, 20, 5000


class Echo:
    """A model that returns what kernels would read: a row for each token of a decode step."""

    def __init__(self):
        self.batches, self.results, self.heads = [], {}, 0

    def forward(self, batch, *_):
        self.batches.append(batch)
        if len(batch.token_ids) > len(batch.spans):
            return batch.token_ids
        vectors = (batch.token_ids, batch.positions, batch.slots, batch.lengths)
        rows = torch.cat([torch.stack(vectors, dim=1), batch.page_table], dim=1)
        self.results[len(rows)] = rows
        return rows

    def logits(self, hidden, out=None):
        self.heads += 1
        return -hidden[:, :1].float() if out is None else out.copy_(-hidden[:, :1])


def graphs_of(model, max_spans):
    tables = page_tables.PageTables(torch.device("cpu"))
    eager = EagerForward(model, None, torch.empty(POSITIONS, 2), PAGE_SIZE, tables)
    return DecodeGraphs(eager, capture_on_cpu, SPARE_PAGE, max_spans, vocab_size=1)


def decode_spans(chance, count):
    starts = [chance.randrange(chance.choice([2, POSITIONS])) for _ in range(count)]
    return [
        Span([chance.randrange(99)], at, chance.sample(range(SPARE_PAGE), at // PAGE_SIZE + 1), [])
        for at in starts
    ]


def test_a_replay_sees_its_own_step_and_pads_with_the_spare_page():
    chance, model = random.Random(0), Echo()
    forward = graphs_of(model, 20)
    captures = len(model.batches)
    for count, bucket in [(20, 24), (17, 24), (1, 1), (4, 4), (3, 4), (9, 16), (8, 8), (5, 8)] * 3:
        spans = decode_spans(chance, count)
        for span, row in zip(spans, forward(spans).tolist(), strict=True):
            slot = span.page_ids[-1] * PAGE_SIZE + span.start % PAGE_SIZE
            expected = [*span.token_ids, span.start, slot, span.end, *span.page_ids]
            assert row[: len(expected)] == expected
        padding = model.results[bucket][count:, :5].tolist()
        assert padding == [[0, 0, SPARE_PAGE * PAGE_SIZE, 1, SPARE_PAGE]] * (bucket - count)
    assert len(model.batches) == captures


def test_a_padded_batch_that_stays_the_same_leaves_the_page_table_alone(monkeypatch):
    forward, spans = graphs_of(Echo(), 8), decode_spans(random.Random(0), 5)
    spans = [dataclasses.replace(span, pages_edition=object()) for span in spans]
    first = forward(spans).clone()
    for name in ("select_rows", "upload"):
        monkeypatch.delattr(page_tables, name)
    assert torch.equal(forward(spans), first)


def test_a_replay_has_the_logits_of_its_own_rows_and_of_no_others():
    model = Echo()
    forward = graphs_of(model, 4)
    captured, spans = model.heads, decode_spans(random.Random(0), 3)
    expected = [[-span.token_ids[0]] for span in spans]
    hidden = forward(spans)
    logits = forward.logits(hidden)
    assert (logits.tolist(), model.heads) == (expected, captured)
    logits.zero_()
    assert forward.logits(hidden).tolist() == expected
    assert forward.logits(forward(spans)[1:]).tolist() == expected[1:]


def test_two_engines_never_capture_at_once(monkeypatch):
    for name in ("Stream", "CUDAGraph", "current_stream", "graph_pool_handle", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    is_free = []
    with ThreadPoolExecutor(1) as other:
        CudaCapture(None)(
            lambda: is_free.append(other.submit(CAPTURE_LOCK.acquire, False).result())
        )
    assert is_free == [False, False]


def test_capturing_writes_only_to_the_spare_page():
    model = Echo()
    graphs_of(model, 3)
    assert [len(batch.spans) for batch in model.batches] == [4, 2, 1]
    slots = torch.cat([batch.slots for batch in model.batches])
    assert set((slots // PAGE_SIZE).tolist()) == {SPARE_PAGE}


@pytest.mark.parametrize(("count", "last_tokens"), [(257, [7]), (2, [7, 8])])
def test_other_steps_bypass_the_graphs(count, last_tokens):
    model = Echo()
    forward = graphs_of(model, 1000)
    *spans, last = decode_spans(random.Random(0), count)
    spans.append(dataclasses.replace(last, token_ids=last_tokens, start=0))
    forward(spans)
    assert model.batches[-1].spans == spans
