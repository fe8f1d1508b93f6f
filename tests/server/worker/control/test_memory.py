import grpc
import pytest
from grpc import StatusCode

from sglang_ref_server.model.updates import hot_swap
from tests.support import foreign
from tests.support.servers import eventually
from tests.support.training import PROMPT, fresh_answer, pb, trained, worker
from tests.support.upstream import completes, refusal

WEIGHTS, KV = pb.MemoryRequest(weights=True), pb.MemoryRequest(kv_cache=True)
BOTH = pb.MemoryRequest(weights=True, kv_cache=True)


@pytest.mark.parametrize("part", [WEIGHTS, KV, BOTH], ids=["weights", "kv", "both"])
@pytest.mark.parametrize("kind", ["native", "torch", "transformers", "sim"])
def test_open_requests_wait_and_new_ones_are_refused(tmp_path, kind, part):
    models = {"transformers": lambda: foreign.write_causal("gpt2", tmp_path), "sim": lambda: "sim"}
    model = models.get(kind, lambda: "tiny")()
    with worker(model, ops="torch" if kind == "torch" else "auto") as own:
        expected = own.answer(max_new_tokens=100)
        (call,) = own.midway([PROMPT], max_new_tokens=100)
        for _ in range(2):
            own.admin.ReleaseMemory(part)
        own.resume()
        state = own.state()
        assert (state.weights_released, state.kv_cache_released) == (part.weights, part.kv_cache)
        assert (state.cached_pages == 0) == part.kv_cache
        assert "released its memory" in refusal(own.start(), StatusCode.UNAVAILABLE)
        assert own.state().steps == state.steps
        own.admin.ResumeMemory(BOTH)
        assert completes(call)[0].output_ids == expected.output_ids


def test_the_order_that_trainers_use(tiny, tmp_path):
    state = trained(tiny.deployment.tokenizer_folder, tmp_path)
    with worker() as own:
        own.answer()
        own.admin.ReleaseMemory(BOTH)
        with pytest.raises(grpc.RpcError, match="call ResumeMemory first"):
            own.update(state)
        own.admin.ResumeMemory(WEIGHTS)
        own.update(state)
        own.admin.ResumeMemory(KV)
        assert own.answer() == fresh_answer(tmp_path)


def test_without_room_on_disk_it_goes_on_serving(monkeypatch):
    monkeypatch.setattr(hot_swap.tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b", 0))  # noqa: SIM115
    with worker() as own:
        assert own.admin.ReleaseMemory.future(WEIGHTS).code() is StatusCode.RESOURCE_EXHAUSTED
        assert own.answer() == fresh_answer("tiny")


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory")])
def test_a_read_that_runs_out_of_memory_is_refused_and_the_server_goes_on(monkeypatch, error):
    name = pb.GetWeightRequest(name="model.norm.weight")
    with worker() as own:
        monkeypatch.setattr(hot_swap, "as_raw", failing(error))
        checksum = own.admin.GetWeightsChecksum.future(pb.GetWeightsChecksumRequest())
        assert checksum.code() is StatusCode.RESOURCE_EXHAUSTED
        assert "no room" in refusal(own.admin.GetWeight(name), StatusCode.RESOURCE_EXHAUSTED)
        assert own.answer() == fresh_answer("tiny")


def test_a_swap_that_fails_midway_never_serves_mixed_weights(tiny, tmp_path, monkeypatch):
    state = trained(tiny.deployment.tokenizer_folder, tmp_path)
    with worker() as own:
        monkeypatch.setattr(hot_swap.HotSwapper, "swap", failing(RuntimeError("halfway")))
        with pytest.raises(grpc.RpcError, match="the engine crashed"):
            own.update(state)
        eventually(lambda: own.server.worker.engine.crashed)


@pytest.mark.parametrize("part", [WEIGHTS, KV], ids=["weights", "kv"])
def test_a_release_that_fails_midway_never_serves_without_the_memory(monkeypatch, part):
    with worker() as own:
        monkeypatch.setattr(hot_swap, "_return_memory", failing(RuntimeError("after the drop")))
        with pytest.raises(grpc.RpcError, match="the engine crashed"):
            own.admin.ReleaseMemory(part)
        eventually(lambda: own.server.worker.engine.crashed)
