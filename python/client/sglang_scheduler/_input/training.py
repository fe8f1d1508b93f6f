"""Checks of a trainer's arguments, which hold for every target."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from sglang_scheduler import _checks
from sglang_scheduler._checks import check_text, flag, integer
from sglang_scheduler._input.tensors import Named
from sglang_scheduler.training import PauseMode

GROUP_TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    """Where and as which rank a server is to join a torch.distributed group."""

    master_address: str
    master_port: int
    rank: int
    world_size: int
    name: str
    timeout_s: float
    backend: str | None


def group(given: Group) -> Group:
    world_size = integer(2)("world_size", given.world_size)
    return Group(
        master_address=check_text("master_address", given.master_address),
        master_port=integer(1, 65535)("master_port", given.master_port),
        rank=integer(1, world_size - 1)("rank", given.rank),
        world_size=world_size,
        name=group_name(given.name),
        timeout_s=_checks.number(0.001, 3600, "0.001 to 3600")("group_timeout_s", given.timeout_s),
        backend=None if given.backend is None else check_text("backend", given.backend),
    )


def group_name(name: str | None) -> str:
    return "" if name in ("", None) else check_text("group_name", name)


def version(given: str | None) -> str:
    return "" if given is None else check_text("version", given)


def folder(path: str | os.PathLike[str]) -> str:
    return check_text("path", os.fspath(path))


def check_broadcast(tensors: Sequence[Named]) -> None:
    if not tensors or len({each.name for each in tensors}) < len(tensors):
        raise ValueError("tensors must name one or more weights, each once")


def check_mode(mode: PauseMode) -> None:
    if mode not in (modes := get_args(PauseMode)):
        raise ValueError(f"mode must be one of {', '.join(modes)}, got {_checks.shown(mode)}")


def check_parts(weights: bool, kv_cache: bool) -> None:
    if not flag("weights", weights) | flag("kv_cache", kv_cache):
        raise ValueError("at least one of weights and kv_cache must be True")
