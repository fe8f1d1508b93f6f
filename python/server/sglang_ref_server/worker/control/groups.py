"""The torch.distributed groups that the worker has joined."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...backend import GroupOptions, InputError, RawTensor, Receiver, Weights
from ...checkpoint.safetensors_stream import blank, size_of
from ...config import ServerConfig
from ...memory import require_room
from .. import checks, executors, limits
from ..errors import CallError, ErrorKind, backend_errors, invalid, quote
from ..hosts import LOOPBACK
from .staging import Turn
from .uploads import fitting

_DEFAULT_TIMEOUT_S, _MOST_TIMEOUT_S = 60.0, 3600
_WIDEST_FLOAT_BYTES = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupParams:
    group_name: str
    master_address: str
    master_port: int
    rank: int
    world_size: int
    backend: str  # If it is empty, the device decides.
    timeout_s: float = 0.0  # With 0, the default applies.


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]


class Groups:
    """Joins groups and receives their broadcasts. It belongs to the event loop.

    A group serves one call at a time, and is closed if a broadcast fails or its caller leaves.
    """

    def __init__(self, config: ServerConfig, device: str) -> None:
        self._config = config
        self._backends = ("nccl", "gloo") if device.startswith("cuda") else ("gloo",)
        # A group is None while it is being joined or is in use.
        self._groups: dict[str, Receiver | None] = {}

    def choose_backend(self, wanted: str) -> str:
        """NCCL refuses two ranks on one GPU, so a trainer that shares ours needs gloo."""
        return checks.one_of("backend", wanted or self._backends[0], self._backends)

    async def join(self, weights: Weights, params: GroupParams) -> None:
        options, name = self._options(params), params.group_name
        if name in self._groups:
            problem = f"group_name: {quote(name)} is joined already"
            raise CallError(ErrorKind.ALREADY_EXISTS, problem)
        checks.count("group_name", len(self._groups) + 1, limits.GROUPS, "groups")
        self._groups[name] = None
        try:
            with backend_errors("master_address"):
                join = partial(weights.join, options)
                self._groups[name] = await executors.run_apart(join, lambda late: late.close())
        except BaseException:
            del self._groups[name]
            raise

    def leave(self, name: str) -> None:
        group = self._find(name)
        del self._groups[name]
        executors.start_apart(group.close)

    def leave_all(self) -> None:
        """A group that is busy is closed by its own call."""
        for name in [name for name, group in self._groups.items() if group is not None]:
            self.leave(name)

    async def receive(
        self, name: str, specs: Sequence[TensorSpec], weights: Weights, is_flat: bool, turn: Turn
    ) -> dict[str, RawTensor]:
        """Wrong names and shapes are received and then refused, or the trainer would hang.

        The turn is taken only once the first tensor is there, so a late trainer delays nobody.
        """
        group, self._groups[name] = self._find(name), None
        tensors: dict[str, RawTensor] = {}
        turn.callback(tensors.clear)
        try:
            with backend_errors("tensors"):
                wanted, size = _checked_specs(specs, weights)
                await executors.run_apart(partial(group.expect, wanted.values(), is_flat))
                await turn.take()
                require_room(size)
                tensors.update((key, blank(*spec)) for key, spec in wanted.items())
                receive = partial(group.receive, tensors.values(), turn.count)
                await turn.paced("tensors", executors.run_apart(receive))
        except BaseException:  # The group's ranks no longer agree on what comes next.
            del self._groups[name]
            executors.start_apart(group.close)
            raise
        self._groups[name] = group
        check = fitting(weights)
        with backend_errors("tensors"):
            for key, raw in tensors.items():
                check(key, raw.shape, len(raw.data))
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
            backend=self.choose_backend(params.backend),
        )

    def _find(self, name: str) -> Receiver:
        if name not in self._groups:
            raise CallError(ErrorKind.NOT_FOUND, f"group_name: no group {quote(name)} is joined")
        if (group := self._groups[name]) is None:
            raise CallError(ErrorKind.WRONG_STATE, f"group_name: {quote(name)} is busy")
        return group


def _checked_specs(
    wanted: Sequence[TensorSpec], weights: Weights
) -> tuple[dict[str, tuple[str, tuple[int, ...]]], int]:
    """Return each tensor's type and shape, and the bytes of them all."""
    if len(wanted) > limits.TENSORS:
        raise InputError(f"has too many entries: the limit is {limits.TENSORS}")
    specs = {each.name: (each.dtype, tuple(each.shape)) for each in wanted}
    if not specs or len(specs) < len(wanted):
        raise InputError("must name one or more weights, each once")
    size = sum(size_of(name, *spec) for name, spec in specs.items())
    values = sum(map(math.prod, weights.shapes.values()))
    if weights.keeps_tensors and size > _WIDEST_FLOAT_BYTES * values:
        raise InputError("they are larger than the model")
    return specs, size
