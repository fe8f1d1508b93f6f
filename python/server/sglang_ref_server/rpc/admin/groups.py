"""The torch.distributed groups that the server has joined."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import partial

from grpc import StatusCode

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...backend import GroupOptions, InputError, RawTensor, Receiver
from ...checkpoint.safetensors_stream import blank, size_of
from ...worker import checks, executors, limits
from ...worker.errors import CallError, invalid, quote
from ...worker.hosts import LOOPBACK
from ...worker.worker import Site
from .turns import Turns, statuses
from .uploads import fitting

_DEFAULT_TIMEOUT_S, _MOST_TIMEOUT_S = 60.0, 3600
_WIDEST_FLOAT_BYTES = 8


class Groups:
    def __init__(self, site: Site, turns: Turns) -> None:
        self._config, self._turns = site.deployment.config, turns
        self._groups: dict[str, Receiver | None] = {}  # None while it is joined, or in use.

    async def join(self, message: pb.InitWeightsGroupRequest) -> pb.InitWeightsGroupResponse:
        weights, name, host = self._turns.weights, message.group_name, message.master_address
        checks.count("group_name", len(name), limits.NAME_CHARS, "characters")
        checks.request_id("master_address", host)
        if not (self._config.allow_remote_weights or host in LOOPBACK):
            raise invalid("master_address", "one beyond loopback needs --allow-remote-weights")
        world_size = checks.integer("world_size", message.world_size, 2, 65536)
        timeout_s = checks.number("timeout_s", message.timeout_s, 0, _MOST_TIMEOUT_S)
        options = GroupOptions(
            name=name,
            host=host.strip("[]"),
            port=checks.integer("master_port", message.master_port, 1, 65535),
            rank=checks.integer("rank", message.rank, 1, world_size - 1),
            world_size=world_size,
            timeout_s=timeout_s or _DEFAULT_TIMEOUT_S,
        )
        if name in self._groups:
            raise CallError(
                StatusCode.ALREADY_EXISTS, f"group_name: {quote(name)} is joined already"
            )
        checks.count("group_name", len(self._groups) + 1, limits.GROUPS, "groups")
        self._groups[name] = None
        try:
            with statuses("master_address"):
                self._groups[name] = await executors.run_apart(partial(weights.join, options))
        except BaseException:
            del self._groups[name]
            raise
        return pb.InitWeightsGroupResponse()

    async def leave(self, message: pb.DestroyWeightsGroupRequest) -> pb.DestroyWeightsGroupResponse:
        group = self._find(message.group_name)
        del self._groups[message.group_name]
        await executors.run_apart(group.close)
        return pb.DestroyWeightsGroupResponse()

    async def receive(self, message: pb.UpdateWeightsFromGroupRequest) -> dict[str, RawTensor]:
        """Wrong names and shapes are received and then refused, or the trainer would hang."""
        name, shapes = message.group_name, self._turns.weights.shapes
        group, self._groups[name] = self._find(name), None
        try:
            async with self._turns.staging:
                with statuses("tensors"):
                    tensors = _room_for(message.tensors, shapes)
                    await executors.run_apart(partial(group.receive, tensors))
        except BaseException:  # Its ranks no longer agree on what comes next.
            del self._groups[name]
            threading.Thread(target=group.close, daemon=True).start()
            raise
        self._groups[name] = group
        with statuses("tensors"):
            for key, raw in tensors.items():
                fitting(shapes)(key, raw.shape, len(raw.data))
        return tensors

    def _find(self, name: str) -> Receiver:
        if name not in self._groups:
            raise CallError(StatusCode.NOT_FOUND, f"group_name: no group {quote(name)} is joined")
        if (group := self._groups[name]) is None:
            raise CallError(StatusCode.FAILED_PRECONDITION, f"group_name: {quote(name)} is busy")
        return group


def _room_for(
    wanted: Sequence[pb.TensorSpec], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, RawTensor]:
    checks.count("tensors", len(wanted), limits.TENSORS)
    specs = {each.name: (each.dtype, tuple(each.shape)) for each in wanted}
    if not specs or len(specs) < len(wanted):
        raise InputError("must name one or more weights, each once")
    size = sum(size_of(name, *spec) for name, spec in specs.items())
    if size > _WIDEST_FLOAT_BYTES * sum(map(math.prod, shapes.values())):
        raise InputError("they are larger than the model")
    return {name: blank(*spec) for name, spec in specs.items()}
