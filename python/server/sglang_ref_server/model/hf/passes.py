"""Divides a step's spans into the passes that a transformers model computes rightly."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...engine.runner import Span

# Spans that run together gather at most this many padded tokens, unless one alone has more.
_GROUP_TOKENS = 8192


@dataclass(frozen=True, slots=True, kw_only=True)
class Batching:
    """What one pass of a model may hold."""

    most_spans: int
    pads_below: int  # Only spans that end before this place share a pass with longer ones.
    token_by_token: bool = False  # If set, a pass adds one token to a cache that is not empty.
    # If set, the passes are those of transformers' `generate`: all of a prompt, then single tokens.
    as_generate: bool = False


def passes(spans: Sequence[Span], batching: Batching) -> Iterator[dict[int, Span]]:
    """Yield each pass, as pieces of spans by the span's index. A span's pieces come in order."""
    pieces = [_pieces(span, batching) for span in spans]
    for turn in range(max(map(len, pieces))):
        due = {index: each[turn] for index, each in enumerate(pieces) if turn < len(each)}
        yield from _groups(due, batching)


def _pieces(span: Span, batching: Batching) -> list[Span]:
    together = len(span.token_ids)  # So many tokens lead in one piece, and the rest follow singly.
    if batching.token_by_token and span.start:
        together = 1
    elif batching.as_generate and span.prompt_length is not None:
        together = max(span.prompt_length - span.start, 1)
    if together >= len(span.token_ids):
        return [span]
    return [dataclasses.replace(span, token_ids=span.token_ids[:together])] + [
        dataclasses.replace(span, token_ids=[token_id], start=start)
        for start, token_id in enumerate(span.token_ids[together:], span.start + together)
    ]


def _groups(spans: dict[int, Span], batching: Batching) -> Iterator[dict[int, Span]]:
    alike: dict[tuple[int, int | None], list[list[int]]] = defaultdict(list)
    for index, span in sorted(spans.items(), key=lambda item: item[1].end):
        pads = span.start > 0 and span.end < batching.pads_below
        groups = alike[len(span.token_ids), None if pads else span.start]
        if not groups or len(groups[-1]) >= min(batching.most_spans, _GROUP_TOKENS // span.end):
            groups.append([])
        groups[-1].append(index)
    for groups in alike.values():
        for group in groups:
            # The given order keeps the rows of each adapter together.
            yield {index: spans[index] for index in sorted(group)}
