"""What hybrid and state-space models add to a server: slots of state beside the pages."""

import pytest
import torch

from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.model import device as devices
from sglang_ref_server.model.runner import size_pool
from tests.support import zoo
from tests.support.answers import ask
from tests.support.servers import serve
from tests.support.training import PROMPT, pb, worker
from tests.support.upstream import completes
from tests.support.zoo_checks import Prompt, Reference, text_prompts

pytestmark = pytest.mark.thorough

FREE = 1 << 30


@pytest.fixture
def sized(monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda _: FREE)

    def size(token_bytes, state_bytes, **flags):
        config = ServerConfig(model_path="tiny", **flags)
        return size_pool(config, torch.device("cpu"), 1 << 20, token_bytes, 0, state_bytes)

    return size


@pytest.mark.parametrize("token_bytes", [0, 4096])
@pytest.mark.parametrize("state_bytes", [100, 20 << 20])
def test_pages_and_slots_share_the_pools_memory(sized, token_bytes, state_bytes):
    capacity = sized(token_bytes, state_bytes, max_running_requests=16)
    used = capacity.tokens * token_bytes + capacity.state_slots * state_bytes
    assert capacity.tokens
    assert 1 <= capacity.state_slots <= 64
    cpu = torch.device("cpu")
    assert used <= devices.pool_budget_bytes(cpu, devices.free_bytes(cpu))


def test_the_flag_sets_the_slots_as_far_as_memory_goes(sized):
    assert sized(0, FREE // 8, max_mamba_cache_size=8).state_slots == 8
    with pytest.raises(StartupError, match="--max-mamba-cache-size is 9, but free memory holds 8"):
        sized(0, FREE // 8, max_mamba_cache_size=9)
    with pytest.raises(StartupError, match="no room for one sample's recurrent state"):
        sized(4096, FREE)


@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2"])
def test_a_second_request_goes_on_from_a_shared_prefix(kind):
    shared, first, second = (prompt.ids for prompt in text_prompts(200, 9, 14))
    with serve(zoo.folder(kind), threads=1) as server:
        ask(server, shared + first, 2)
        answer = ask(server, shared + second, 4)
    assert 128 <= answer.cached_tokens <= 200
    Reference(zoo.folder(kind)).check(Prompt(shared + second), answer)


def test_a_sample_goes_on_after_its_state_was_released():
    with worker(zoo.folder("lfm2"), threads=1) as own:
        expected = own.answer(max_new_tokens=30)
        (call,) = own.midway([PROMPT], max_new_tokens=30)
        own.admin.ReleaseMemory(pb.MemoryRequest(kv_cache=True))
        own.admin.ResumeMemory(pb.MemoryRequest(kv_cache=True))
        own.resume()
        assert completes(call)[0].output_ids == expected.output_ids


def test_new_weights_leave_no_old_state():
    trained = zoo.build("lfm2", seed=1)
    with worker(zoo.folder("lfm2"), threads=1) as own:
        own.answer()
        own.update(trained.state_dict())
        answer = ask(own.server, PROMPT, 6)
    Reference(None, trained).check(Prompt(PROMPT), answer)
