"""The torch.distributed groups that the worker has joined."""

import asyncio
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...backend import GroupOptions, InputError, RawTensor, Receiver, Weights
from ...checkpoint.safetensors_stream import blank, size_of
from ...config import ServerConfig
from .. import checks, executors, limits
from ..errors import CallError, ErrorKind, backend_errors, invalid, quote
from ..hosts import LOOPBACK
from .uploads import fitting

Shapes = Mapping[str, tuple[int, ...]]

_DEFAULT_TIMEOUT_S, _MOST_TIMEOUT_S = 60.0, 3600
_WIDEST_FLOAT_BYTES = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupParams:
    group_name: str
    master_address: str
    master_port: int
    rank: int
    world_size: int
    timeout_s: float = 0.0  # With 0, the default applies.


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]


class Groups:
    """Joins groups and receives their broadcasts. It belongs to the event loop.

    A group serves one call at a time, and is closed if a broadcast fails.
    """

    def __init__(self, config: ServerConfig, staging: asyncio.Lock) -> None:
        self._config, self._staging = config, staging
        # A group is None while it is being joined or is in use.
        self._groups: dict[str, Receiver | None] = {}

    async def join(self, weights: Weights, params: GroupParams) -> None:
        options, name = self._options(params), params.group_name
        if name in self._groups:
            problem = f"group_name: {quote(name)} is joined already"
            raise CallError(ErrorKind.ALREADY_EXISTS, problem)
        checks.count("group_name", len(self._groups) + 1, limits.GROUPS, "groups")
        self._groups[name] = None
        try:
            with backend_errors("master_address"):
                self._groups[name] = await executors.run_apart(partial(weights.join, options))
        except BaseException:
            del self._groups[name]
            raise

    async def leave(self, name: str) -> None:
        group = self._find(name)
        del self._groups[name]
        await executors.run_apart(group.close)

    async def receive(
        self, name: str, specs: Sequence[TensorSpec], shapes: Shapes
    ) -> dict[str, RawTensor]:
        """Wrong names and shapes are received and then refused, or the trainer would hang."""
        group, self._groups[name] = self._find(name), None
        try:
            async with self._staging:
                with backend_errors("tensors"):
                    tensors = _buffers_for(specs, shapes)
                    await executors.run_apart(partial(group.receive, tensors))
        except BaseException:  # The group's ranks no longer agree on what comes next.
            del self._groups[name]
            threading.Thread(target=group.close, daemon=True).start()
            raise
        self._groups[name] = group
        with backend_errors("tensors"):
            for key, raw in tensors.items():
                fitting(shapes)(key, raw.shape, len(raw.data))
        return tensors

    def _options(self, params: GroupParams) -> GroupOptions:
        checks.count("group_name", len(params.group_name), limits.NAME_CHARS, "characters")
        host = checks.name("master_address", params.master_address)
        if not (self._config.allow_remote_weights or host in LOOPBACK):
            raise invalid("master_address", "one beyond loopback needs --allow-remote-weights")
        world_size = checks.integer("world_size", params.world_size, 2, 65536)
        timeout_s = checks.number("timeout_s", params.timeout_s, 0, _MOST_TIMEOUT_S)
        return GroupOptions(
            name=params.group_name,
            host=host.strip("[]"),
            port=checks.integer("master_port", params.master_port, 1, 65535),
            rank=checks.integer("rank", params.rank, 1, world_size - 1),
            world_size=world_size,
            timeout_s=timeout_s or _DEFAULT_TIMEOUT_S,
        )

    def _find(self, name: str) -> Receiver:
        if name not in self._groups:
            raise CallError(ErrorKind.NOT_FOUND, f"group_name: no group {quote(name)} is joined")
        if (group := self._groups[name]) is None:
            raise CallError(ErrorKind.WRONG_STATE, f"group_name: {quote(name)} is busy")
        return group


def _buffers_for(wanted: Sequence[TensorSpec], shapes: Shapes) -> dict[str, RawTensor]:
    if len(wanted) > limits.TENSORS:
        raise InputError(f"has too many entries: the limit is {limits.TENSORS}")
    specs = {each.name: (each.dtype, tuple(each.shape)) for each in wanted}
    if not specs or len(specs) < len(wanted):
        raise InputError("must name one or more weights, each once")
    size = sum(size_of(name, *spec) for name, spec in specs.items())
    if size > _WIDEST_FLOAT_BYTES * sum(map(math.prod, shapes.values())):
        raise InputError("they are larger than the model")
    return {name: blank(*spec) for name, spec in specs.items()}
