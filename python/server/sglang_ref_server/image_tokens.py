"""How some families lay out an image's tokens. Both back ends use it, so it imports no torch."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .backend import Ids

_MOST_NEWLINES = 31  # Gemma's vocabulary has a token for each run up to this length.
_LLAMA4_MARKS = ("image_start", "tile_x_separator", "tile_y_separator", "image", "image_end")


def concatenate(pieces: Sequence[Ids]) -> Ids:
    return tuple(itertools.chain.from_iterable(pieces))


class GemmaNewlines:
    """In Gemma 3 an image stands between newlines, which make one token with the text's own."""

    def __init__(self, encode: Callable[[str], Sequence[int]]) -> None:
        self._encode = encode
        runs = {length: encode("\n" * length) for length in range(1, _MOST_NEWLINES + 1)}
        self._counts = {ids[0]: length for length, ids in runs.items() if len(ids) == 1}

    def join(self, pieces: Sequence[Ids]) -> Ids:
        ids: list[int] = []
        counts = self._counts
        for piece in pieces:
            before = list(itertools.takewhile(counts.__contains__, reversed(ids)))
            after = list(itertools.takewhile(counts.__contains__, piece))
            if before and after:
                length = sum(counts[each] for each in before + after)
                ids[-len(before) :] = self._encode("\n" * length)
                piece = piece[len(after) :]
            ids += piece
        return tuple(ids)


def llama4_grid(
    width: int, height: int, side: int, most_tiles: int, fills_canvas: bool
) -> tuple[int, int]:
    """Choose the rows and columns: the least enlargement, or else the least reduction."""
    # transformers compares the scales as float32, which decides its ties.
    scales = {
        (rows, columns): np.float32(min(rows * side / height, columns * side / width))
        for rows in range(1, most_tiles + 1)
        for columns in range(1, most_tiles // rows + 1)
    }
    enlarging = [scale for scale in scales.values() if scale >= 1]
    best = min(enlarging) if enlarging and not fills_canvas else max(scales.values())
    return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)


class Llama4Marks:
    """Llama 4's tiles have separators between them, and a thumbnail follows."""

    def __init__(self, find_token: Callable[[str], int], tile: Ids) -> None:
        self._marks, self._tile = [find_token(f"<|{name}|>") for name in _LLAMA4_MARKS], tile
        self.marker_id = self._marks[_LLAMA4_MARKS.index("image")]

    def tokens(self, rows: int, columns: int) -> Ids:
        (start, next_column, next_row, thumbnail, end), tile = self._marks, self._tile
        row = (*(*tile, next_column) * (columns - 1), *tile, next_row)
        parts = row * rows if rows * columns > 1 else ()
        return (start, *parts, thumbnail, *tile, end)
