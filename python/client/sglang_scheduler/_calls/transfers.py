"""The admin calls that move tensors, and so take more than one step."""

from functools import partial

from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._input.tensors import Safetensors, pieces
from sglang_scheduler._wire import training
from sglang_scheduler._wire.rpc import Exchange
from sglang_scheduler.training import Tensors, Weight


def update(tensors: Tensors | Safetensors, version: str | None) -> Routine[str]:
    rpc = training.update(version)
    data = yield partial(pieces, tensors)
    served: str = yield Exchange(rpc, more=training.weights_upload(data))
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
