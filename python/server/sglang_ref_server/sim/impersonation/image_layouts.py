"""The tokens that a real model's processor writes for an image, worked out from its size."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sglang_scheduler.text import Tokenizer

from ...backend import Ids
from ...checkpoint.files import read_json
from ...config import StartupError
from ...image_tokens import GemmaNewlines, Llama4Marks, concatenate, llama4_grid
from .settings import Settings

_log = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_USUAL_TOKENS = 256
_MOST_TOKENS = 1 << 16  # This bounds the settings from which an image's tokens are made.
_MOST_SQUARES = 1 << 10


@dataclass(frozen=True, slots=True)
class Layout:
    """The fields mean what those of an `ImageEncoder` do."""

    token_id: int
    marker_id: int
    tokens: Callable[[int, int], Ids]  # It takes an image's width and height.
    join: Callable[[Sequence[Ids]], Ids] = concatenate


@dataclass(frozen=True, slots=True)
class _Model:
    settings: Settings
    processor: Settings
    tokenizer: Tokenizer
    token_id: int

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def mark(self, text: str) -> int:
        if len(ids := self.encode(text)) != 1:
            raise StartupError(f"the tokenizer has no token {text}")
        return ids[0]


def read_layout(folder: Path, settings: Settings, tokenizer: Tokenizer) -> Layout:
    processor = Settings({}, PROCESSOR_FILES[0])
    for name in PROCESSOR_FILES:
        found = Settings(read_json(folder / name, required=False), name)
        processor = processor.updated(found).updated(found.section("image_processor"))
    model = _Model(settings, processor, tokenizer, settings.need("image_token_id"))
    kind = settings.model_type
    family = next((read for start, read in _FAMILIES.items() if kind.startswith(start)), _fixed)
    return family(model)


def _qwen(model: _Model) -> Layout:
    """An image keeps its shape, and is scaled to an area between two bounds."""
    tower, processor = model.settings.section("vision_config"), model.processor
    patch = processor.get("patch_size") or tower.get("patch_size") or 14
    side, size = patch * (processor.get("merge_size") or 2), processor.section("size")
    least = processor.get("min_pixels") or size.get("shortest_edge", "min_pixels") or 56 * 56
    most = processor.get("max_pixels") or size.get("longest_edge", "max_pixels") or 1280 * 28 * 28

    def tokens(*lengths: int) -> Ids:
        counts, area = [round(length / side) for length in lengths], math.prod(lengths)
        if math.prod(counts) * side**2 > most:
            counts = [max(math.floor(each / math.sqrt(area / most) / side), 1) for each in lengths]
        elif math.prod(counts) * side**2 < least:
            counts = [math.ceil(each * math.sqrt(least / area) / side) for each in lengths]
        return (model.token_id,) * max(math.prod(counts), 1)

    return Layout(model.token_id, model.token_id, tokens)


def _gemma3(model: _Model) -> Layout:
    start, end = model.settings.need("boi_token_id"), model.settings.need("eoi_token_id")
    count = model.settings.get("mm_tokens_per_image", most=_MOST_TOKENS) or _USUAL_TOKENS
    gap = model.encode("\n\n")
    ids = (*gap, start, *[model.token_id] * count, end, *gap)
    return Layout(model.token_id, start, lambda *_: ids, GemmaNewlines(model.encode).join)


def _gemma4(model: _Model) -> Layout:
    """An image keeps its shape, and is scaled to as many squares as the budget allows."""
    start, end = model.settings.need("boi_token_id"), model.settings.need("eoi_token_id")
    most = model.processor.get("max_soft_tokens", most=_MOST_TOKENS) or 280

    def tokens(width: int, height: int) -> Ids:
        count = math.isqrt(most * width // height) * math.isqrt(most * height // width)
        return (start, *[model.token_id] * (count or most), end)

    return Layout(model.token_id, model.token_id, tokens)


def _llama4(model: _Model) -> Layout:
    tower = model.settings.section("vision_config")
    side, ratio = tower.need("image_size"), tower.factor("pixel_shuffle_ratio", 0.5)
    count = min(round((side // tower.need("patch_size") * ratio) ** 2), _MOST_TOKENS)
    most = model.processor.get("max_patches", most=_MOST_SQUARES) or 16
    fills_canvas = bool(model.processor.values.get("resize_to_max_canvas"))
    marks = Llama4Marks(model.mark, (model.token_id,) * max(count, 1))

    def tokens(width: int, height: int) -> Ids:
        return marks.tokens(*llama4_grid(width, height, side, most, fills_canvas))

    return Layout(model.token_id, marks.marker_id, tokens)


def _idefics3(model: _Model) -> Layout:
    """An image is scaled to one length and cut into squares, and a thumbnail follows."""
    processor, fence = model.processor, "<fake_token_around_image>"
    side = processor.section("max_image_size").get("longest_edge") or 364
    longest = processor.section("size").get("longest_edge", most=32 * side) or 4 * side
    count = processor.get("image_seq_len", most=_MOST_TOKENS) or 169
    square, splits = "<image>" * count, processor.values.get("do_image_splitting", True)

    def tokens(width: int, height: int) -> Ids:
        short = int(longest / (width / height) if width >= height else longest * (width / height))
        short, along = max(short + short % 2, 1), math.ceil(longest / side)
        across = max(math.ceil(int(along * side / (longest / short)) / side), 1)
        rows, columns = (across, along) if width >= height else (along, across)
        lines = [
            "".join(f"{fence}<row_{row}_col_{column}>{square}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        parts = "\n".join([*lines, "\n"]) if splits and rows * columns > 1 else ""
        return tuple(model.encode(f"{parts}{fence}<global-img>{square}{fence}"))

    return Layout(model.token_id, model.token_id, tokens)


def _fixed(model: _Model) -> Layout:
    """This is exact for LLaVA, and a guess for any other family."""
    settings, tower = model.settings, model.settings.section("vision_config")
    count = settings.get("image_seq_length", "mm_tokens_per_image", most=_MOST_TOKENS)
    if settings.model_type == "llava" and tower.model_type != "pixtral":
        count = count or (tower.need("image_size") // tower.need("patch_size")) ** 2
    else:
        count = count or _USUAL_TOKENS
        problem = "sim does not know how %s lays out images, so each takes %d tokens"
        _log.warning(problem, repr(settings.model_type), count)
    ids = (model.token_id,) * min(max(count, 1), _MOST_TOKENS)
    return Layout(model.token_id, model.token_id, lambda *_: ids)


# A model_type belongs to the family whose key it starts with.
_FAMILIES: dict[str, Callable[[_Model], Layout]] = {
    "qwen": _qwen,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama4": _llama4,
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
}
