"""Rotary position embeddings, and the scalings that do not depend on the sequence's length."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .settings import OtherArchitecture, Settings


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Tensor  # [head_dim / 2], radians per position.
    amplitude: float = 1.0
    stretched_positions: int = 0  # The scaling promises this much context, or states none.

    def table(self, positions: int) -> Tensor:
        """Return [positions, head_dim], where each row is the cosines and then the sines."""
        # This is float32 as in transformers: exact angles would differ from the ones trained on.
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.amplitude)


def parse_rope(config: Settings, head_dim: int, max_positions: int) -> Rope:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for kind in ("full_attention", "sliding_attention"):
        if rope.get(kind) is not None:
            raise rope.error(kind, "differs between layers", OtherArchitecture)
    return _from_section(config, rope, head_dim, max_positions)


def _from_section(config: Settings, rope: Settings, head_dim: int, max_positions: int) -> Rope:
    for section in (config, rope):
        if section.number("partial_rotary_factor", 1.0) != 1:
            raise section.error("partial_rotary_factor", "is not 1", OtherArchitecture)
    section = config if rope.get("rope_theta") is None else rope
    if (theta := section.number("rope_theta", 10000.0)) <= 1:
        raise section.error("rope_theta", "must exceed 1")
    base = 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    trained = config.count(
        "original_max_position_embeddings",
        rope.count("original_max_position_embeddings", max_positions),
    )
    key = "rope_type" if rope.get("rope_type") else "type"
    match rope.get(key, "default"):
        case "default" | "dynamic":  # Dynamic scaling only starts past max_positions.
            return Rope(base)
        case "linear":
            return Rope(base / rope.number("factor"))
        case "llama3":
            return _llama3(rope, base, trained)
        case "yarn":
            return _yarn(rope, base, theta, trained, rope.number("factor", max_positions / trained))
        case "longrope":
            raise rope.error(key, "depends on the length", OtherArchitecture)
        case "proportional":
            raise rope.error(key, "may rotate only a part of a head", OtherArchitecture)
    raise rope.error(key, "must be default, linear, dynamic, llama3, yarn or longrope")


def parse_gemma_rope(
    config: Settings, head_dim: int, max_positions: int, *, is_local: bool = False
) -> Rope:
    """Gemma 3 has settings for each kind of layer, and older files have them at the top."""
    if config.number("partial_rotary_factor", 1.0) != 1:
        raise config.error("partial_rotary_factor", "is not 1", OtherArchitecture)
    kind = "sliding_attention" if is_local else "full_attention"
    key, theta = ("rope_local_base_freq", 1e4) if is_local else ("rope_theta", 1e6)
    stated = config.section("rope_parameters").section(kind).values or {"rope_type": "default"}
    scaling = {} if is_local else config.section("rope_scaling").values
    values = {"rope_theta": config.number(key, theta), **stated, **scaling}
    return _from_section(
        Settings({}), Settings(values, f"rope_parameters.{kind}."), head_dim, max_positions
    )


def _llama3(rope: Settings, base: Tensor, trained: int) -> Rope:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", "must exceed low_freq_factor")
    turns = trained / (2 * math.pi / base)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return Rope((1 - kept) * base / rope.number("factor") + kept * base)


def _yarn(rope: Settings, base: Tensor, theta: float, trained: int, factor: float) -> Rope:
    pairs = len(base)

    def pair_with(turns: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * turns)) / math.log(theta)

    first, last = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    scaled = ((torch.arange(pairs) - first) / ((last - first) or 1e-3)).clamp(0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return Rope(
        scaled * base / factor + (1 - scaled) * base,
        rope.number("attention_factor", amplitude),
        int(trained * factor),
    )
