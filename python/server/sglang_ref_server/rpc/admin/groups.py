"""The torch.distributed groups that the server has joined."""

import math
from functools import partial

from grpc import StatusCode

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...features import GroupOptions, InputError, RawTensor, Receiver
from ...safetensors_stream import blank, size_of
from .. import checks, limits, slow_work
from ..errors import CallError, invalid, quote
from ..handoff.peers import Peers
from ..site import Site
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
        if not (self._config.allow_remote_weights or host in Peers(())):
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
                self._groups[name] = await slow_work.run_apart(partial(weights.join, options))
        except BaseException:
            del self._groups[name]
            raise
        return pb.InitWeightsGroupResponse()

    async def leave(self, message: pb.DestroyWeightsGroupRequest) -> pb.DestroyWeightsGroupResponse:
        group = self._find(message.group_name)
        del self._groups[message.group_name]
        await slow_work.run_apart(group.close)
        return pb.DestroyWeightsGroupResponse()

    async def receive(self, message: pb.UpdateWeightsFromGroupRequest) -> dict[str, RawTensor]:
        """Wrong names and shapes are received and then refused, or the trainer would hang."""
        shapes, name = self._turns.weights.shapes, message.group_name
        group = self._find(name)
        checks.count("tensors", len(message.tensors), limits.TENSORS)
        with statuses("tensors"):
            specs = {each.name: (each.dtype, tuple(each.shape)) for each in message.tensors}
            if not specs or len(specs) < len(message.tensors):
                raise InputError("must name one or more weights, each once")
            size = sum(size_of(key, *spec) for key, spec in specs.items())
            if size > _WIDEST_FLOAT_BYTES * sum(map(math.prod, shapes.values())):
                raise InputError("they are larger than the model")
            tensors = {key: blank(*spec) for key, spec in specs.items()}
            self._groups[name] = None
            try:
                await slow_work.run_apart(partial(group.receive, tensors))
            except BaseException:  # Its ranks no longer agree on what comes next.
                del self._groups[name]
                raise
            self._groups[name] = group
            for key, raw in tensors.items():
                fitting(shapes)(key, raw.shape, len(raw.data))
        return tensors

    def _find(self, name: str) -> Receiver:
        if name not in self._groups:
            raise CallError(StatusCode.NOT_FOUND, f"group_name: no group {quote(name)} is joined")
        if (group := self._groups[name]) is None:
            raise CallError(StatusCode.FAILED_PRECONDITION, f"group_name: {quote(name)} is busy")
        return group
