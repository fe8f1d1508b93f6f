"""The admin calls that move tensors, and so take more than one step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._input.tensors import Named, Safetensors, named, pieces
from sglang_scheduler._wire import training
from sglang_scheduler._wire.rpc import Exchange
from sglang_scheduler.training import Tensors, Weight


def update(tensors: Tensors | Safetensors, version: str | None) -> Routine[str]:
    rpc = training.update(version)
    data = yield partial(pieces, tensors)
    served: str = yield Exchange(rpc, more=training.weights_upload(data))
    return served


def init_group(
    master: tuple[str, int],
    join: Callable[[], object] | None,
    ranks: tuple[int, int],
    group_name: str,
    group_timeout_s: float,
) -> Routine[None]:
    rpc = training.init_group(master, ranks, group_name, group_timeout_s)
    if join is not None:
        # Nothing can interrupt `join`, so first see that there is a server to meet.
        yield training.state()
    yield Exchange(rpc, meanwhile=[] if join is None else [join])


def update_from_group(
    tensors: Tensors,
    broadcast: Callable[[Any], object] | None,
    group_name: str,
    version: str | None,
) -> Routine[str]:
    listed: list[Named] = yield partial(list, named(tensors))
    rpc = training.update_from_group(listed, group_name, version)
    jobs = [] if broadcast is None else [partial(_send, broadcast, each) for each in listed]
    served: str = yield Exchange(rpc, meanwhile=jobs)
    return served


def get_weight(name: str) -> Routine[Weight]:
    replies = yield training.get_weight(name)
    # Joining is a step of its own, because a large weight would stall an event loop.
    weight: Weight = yield partial(training.join_weight, replies)
    return weight


def load_adapter(
    name: str, tensors: Tensors | Safetensors, config: object, pinned: bool
) -> Routine[None]:
    rpc = training.load_adapter(name, config, pinned)
    data = yield partial(pieces, tensors, one_file=True)
    yield Exchange(rpc, more=training.adapter_upload(data))


def _send(broadcast: Callable[[Any], object], tensor: Named) -> None:
    broadcast(tensor.dense())  # A collective sends memory as it lies, whatever the strides.
