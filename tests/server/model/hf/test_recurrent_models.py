"""What hybrid and state-space models add to a server: slots of state beside the pages."""

import contextlib

import peft
import pytest
import torch

from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.model import device as devices
from sglang_ref_server.model.runner import size_pool
from sglang_scheduler import SchedulerClient
from tests.support import foreign, zoo
from tests.support.answers import ask, ask_together
from tests.support.http import post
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


@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2"])
def test_an_adapter_has_states_and_snapshots_of_its_own(kind, tmp_path):
    folder, (prompt,) = zoo.folder(kind), text_prompts(40)
    targets = ["in_proj", "in_proj_qkvz", "in_proj_ba", "q_proj"]
    foreign.write_adapter(folder, tmp_path, target_modules=targets)
    adapted = peft.PeftModel.from_pretrained(Reference(folder).model, tmp_path)
    references = [Reference(None, adapted), Reference(folder)]
    with serve(folder, threads=1, lora_paths=(f"a={tmp_path}",)) as server:
        for cached in (0, 32):
            answers = ask_together(server, [prompt.request(4, lora_id="a"), prompt.request(4)])
            assert answers[0].logprobs != pytest.approx(answers[1].logprobs, abs=0.01)
            for reference, answer in zip(references, answers, strict=True):
                assert answer.cached_tokens == cached
                reference.check(prompt, answer)


def test_a_sessions_next_turn_resumes_within_the_last_output():
    first, second = (prompt.ids for prompt in text_prompts(20, 5))
    with serve(zoo.folder("qwen3_next"), threads=1, http_port=0) as server:
        name = post(server, "/open_session", {"capacity_of_str_len": 0}).ok()
        options = {"temperature": 0, "max_new_tokens": 15, "ignore_eos": True}

        def turn(ids, rid, parent):
            body = {"input_ids": ids, "rid": rid, "session_params": {"id": name, "rid": parent}}
            return post(server, "/generate", body | {"sampling_params": options}).ok()

        history = first + turn(first, "a", None)["output_ids"] + second
        found = turn(second, "b", "a")
    assert found["meta_info"]["cached_tokens"] == 32
    rows = Reference(zoo.folder("qwen3_next")).logprobs(Prompt(history), found["output_ids"])
    assert rows[len(history) - 1 : -1].argmax(1).tolist() == found["output_ids"]


def test_kv_events_list_pages_that_have_no_snapshot_too():
    (prompt,) = text_prompts(50)
    with (
        serve(zoo.folder("mamba2"), threads=1) as server,
        SchedulerClient(server.address) as client,
    ):
        ask(server, prompt.ids, 1)
        with contextlib.closing(client.kv_events(timeout_s=60)) as batches:
            stored = next(batches).events
    assert [id_ for event in stored for id_ in event.token_ids] == prompt.ids[:48]
