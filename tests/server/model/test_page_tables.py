import random

import pytest
import torch

from sglang_ref_server.engine.runner import Span
from sglang_ref_server.model import page_tables
from sglang_ref_server.model.page_tables import PageTables

CPU = torch.device("cpu")


def span(page_ids, edition):
    return Span([0], 0, page_ids, [], pages_edition=edition)


@pytest.mark.parametrize("shape", [(6, 8), None])
def test_rows_follow_spans_that_grow_change_join_and_leave(shape):
    rng, tables = random.Random(0), PageTables(CPU, shape)
    spans = [span([1], object()) for _ in range(8)]
    for _ in range(300):
        place = rng.randrange(len(spans))
        if len(spans[place].page_ids) < 8 and rng.random() < 0.7:
            spans[place].page_ids.append(rng.randrange(99))
        else:
            spans[place] = span(rng.sample(range(99), 3), rng.choice([object(), object(), None]))
        batch = rng.sample(spans, rng.randint(1, 6)) if rng.random() < 0.3 else spans[:5]
        for row, each in zip(tables.update(batch).tolist(), batch, strict=True):
            assert row[: len(each.page_ids)] == each.page_ids


def test_only_new_pages_are_sent(monkeypatch):
    tables = PageTables(CPU)
    spans = [span(list(range(900)), object()) for _ in range(2)]
    tables.update(spans)
    sent, upload = [], page_tables.upload
    monkeypatch.setattr(page_tables, "upload", lambda *all: sent.append(all[0]) or upload(*all))
    tables.update(spans)
    spans[1].page_ids.append(7)
    assert tables.update(spans[1:])[0].tolist()[:901] == spans[1].page_ids
    assert sent == [[[900], [7]]]


def test_a_crowd_and_a_later_long_context_do_not_multiply_the_memory():
    tables, pages = PageTables(CPU), list(range(1 << 15))
    crowd = [span([row], object()) for row in range(256)]
    for batch in (crowd, [span(pages, object())], crowd):
        found = tables.update(batch)[:, : len(batch[0].page_ids)]
        assert found.tolist() == [each.page_ids for each in batch]
        assert tables.table.nbytes < 1 << 20
