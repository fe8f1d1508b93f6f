"""A step waits for the device once.

torch's meta device stands in for the GPU. It holds no values, so `item`, `tolist`, `if tensor` and
boolean masks raise there; `Waits` finds the copies that would block.
"""

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sglang_ref_server.model import device as devices
from sglang_ref_server.model import runner
from sglang_ref_server.model.llama import self_test
from tests.server.model.cuda_emulated.stand_ins import cuda_path
from tests.support import plans
from tests.support.checkpoints import VOCAB_SIZE

META = torch.device("meta")


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen, self._pinned = [], []

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        if name == "pin_memory":
            self._pinned.append(arguments[0].clone())
            return self._pinned[-1]
        if name == "cpu" and arguments[0].is_meta:
            self.seen.append("download")
            return torch.zeros_like(arguments[0], device="cpu")
        result = function(*arguments, **options)
        tensors = [each for each in tree_leaves((arguments, result)) if torch.is_tensor(each)]
        if any(each.is_meta for each in tensors) and self._blocks(
            name, arguments, options, tensors
        ):
            self.seen.append(name)
        return result

    def _blocks(self, name, arguments, options, tensors):
        if name in ("__getitem__", "__setitem__"):
            index = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            if any(isinstance(part, list | range) for part in index):
                return True
        if on_host := [each for each in tensors if each.is_cpu]:
            pinned = any(on_host[0] is each for each in self._pinned)
            return not (pinned and options.get("non_blocking"))
        return name in ("tensor", "as_tensor", "new_tensor")


@pytest.fixture(scope="module")
def meta_runner(checkpoint):
    with pytest.MonkeyPatch.context() as patch, cuda_path(capture=lambda work: work):
        patch.setattr(triton.JITFunction, "run", lambda *_, **__: None)
        patch.setattr(devices, "choose_device", lambda _: META)
        patch.setattr(self_test, "checked", lambda ops, make_fast, *_, **__: make_fast())
        patch.setitem(runner._LOGITS_PER_PASS, "meta", plans.PICKS_PER_PASS * VOCAB_SIZE)
        patch.setitem(runner._CHEAP_STEP_TOKENS, "meta", 1)
        patch.setitem(devices._POOL_SHARE, "meta", devices._POOL_SHARE["cuda"])
        with Waits():
            loaded = plans.load_model(checkpoint("qwen3-biases-window"), dtype="bfloat16")
        yield loaded.runner


@pytest.mark.parametrize("name", plans.PLANS)
def test_a_step_waits_once(meta_runner, name):
    plan = plans.PLANS[name]
    with Waits() as waits:
        result = meta_runner.run(plan)
    assert waits.seen == ["download"]
    assert [len(each.tokens) for each in result] == [len(span.picks) for span in plan.spans]


@pytest.mark.parametrize(
    "blocking",
    [
        lambda x: x[[0, 1]],
        lambda x: x[torch.tensor([0])],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.ones(1).to(x.device, non_blocking=True),
        lambda x: torch.ones(1).pin_memory().to(x.device),
    ],
)
def test_the_stand_in_notices_a_blocking_copy(blocking):
    with Waits() as waits:
        blocking(torch.empty(3, device=META))
    assert len(waits.seen) == 1
