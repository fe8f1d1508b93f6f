"""`vllm.Control`, and the services around it."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from sglang_scheduler.script import Rule
from tests.support.servers import eventually
from tests.support.vllm_native import failure, ids_of, pb, served

ENDLESS = {"max_new_tokens": 0, "ignore_eos": True}
LONG_PROMPT = [97] * 40


def ending(stream):
    return list(stream)[-1].outputs.finish_info


def begun(worker, **fields):
    """A stream that the engine is still working on, slowly."""
    worker.admin.set_state(step_delay_s=0.02)
    stream = worker.stream(**ENDLESS | fields)
    assert ids_of([next(stream), next(stream)])
    return stream


def test_the_server_and_the_model_describe_themselves(sim):
    server, model = sim.control.GetServerInfo(), sim.control.GetModelInfo()
    assert (server.api_version, server.proto_version) == ("vllm", "0.7.0")
    assert server.max_model_len == 32768
    assert (server.kv_block_size, server.kv_block_size * server.total_kv_blocks) == (16, 262144)
    assert server.rl_capabilities == pb.RlCapabilities(sleep_mode_enabled=True)
    takes = {"supports_text_input": True, "supports_token_ids_input": True}
    folder = str(sim.server.deployment.tokenizer_folder)
    assert model == pb.ModelInfo(model_id=folder, served_model_name="sim", **takes)
    assert not sim.control.GetKvEventSources().sources


def test_health_answers_for_each_service_and_reflection_unless_exact(sim, exact):
    for name in ("", "vllm.Inference", "vllm.Control", "vllm.Render"):
        asked = health_pb2.HealthCheckRequest(service=name)
        status = health_pb2_grpc.HealthStub(exact.channel).Check(asked).status
        assert status == health_pb2.HealthCheckResponse.SERVING

    def services(worker):
        asked = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        (reply,) = reflection_pb2_grpc.ServerReflectionStub(worker.channel).ServerReflectionInfo(
            asked
        )
        return [each.name for each in reply.list_services_response.service if "vllm" in each.name]

    assert services(sim) == ["vllm.Control", "vllm.Inference"]
    assert failure(services, exact).startswith("UNIMPLEMENTED")


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("Control/UpdateWeights", "admin service"),
        ("Control/Shutdown", "SIGTERM"),
        ("Render/RenderChat", "chat template"),
        ("Inference/Other", "schema"),
    ],
)
def test_a_missing_method_says_what_to_do(sim, path, advice):
    refusal = failure(sim.channel.unary_unary(f"/vllm.{path}"), b"")
    assert refusal.startswith(f"UNIMPLEMENTED this server does not serve '{path.split('/')[1]}'")
    assert advice in refusal


def test_one_abort_ends_every_call_with_the_id(sim, exact):
    for worker in (sim, exact):
        worker.admin.script(Rule(stall_after_tokens=2))
        streams = [worker.stream(request_id=name) for name in ("job", "job", "job-2", "")]
        for stream in streams:
            assert len(ids_of(next(stream) for _ in range(3))) == 2
        worker.control.Abort(request_ids=["job", "unknown", ""])
        for (last,) in streams[:2]:
            info = last.outputs.finish_info
            assert (last.outputs.num_tokens, info.num_output_tokens) == (0, 2)
            assert info.finish_reason == info.ABORTED
            assert [(each.start, each.end) for each in info.weight_versions.spans] == [(0, 2)]
        worker.admin.release_stalls()
        assert [ending(each).num_output_tokens for each in streams[2:]] == [6, 6]


def test_changes_need_the_admin_flag_and_questions_do_not():
    with served() as worker:
        control = worker.control
        for name in (
            "PauseGeneration",
            "ResumeGeneration",
            "Sleep",
            "WakeUp",
            "UpdateWeightVersion",
        ):
            assert (
                failure(getattr(control, name))
                == f"FAILED_PRECONDITION {name} needs --enable-admin"
            )
        assert not (control.IsPaused().paused or control.IsSleeping().sleeping)
        assert control.GetWeightVersion().weight_version == "default"


@pytest.mark.parametrize(("clear_cache", "cached"), [(None, 0), (True, 0), (False, 32)])
def test_a_pause_aborts_and_clears_the_cache_by_default(sim, clear_cache, cached):
    stream = begun(sim, prompt=LONG_PROMPT)
    sim.control.PauseGeneration(clear_cache=clear_cache)
    assert ending(stream).finish_reason == pb.FinishInfo.ABORTED
    assert sim.control.IsPaused().paused and sim.control.IsSleeping().sleeping
    sim.control.ResumeGeneration()
    assert sim.generate(LONG_PROMPT).outputs.finish_info.num_cached_tokens == cached


def test_spans_say_which_version_drew_each_token():
    with served(enable_admin=True, sim_decode_ms=5) as worker:
        control, engine = worker.control, worker.server.worker.engine
        stream = worker.stream(request_id="job", **ENDLESS)
        assert ids_of([next(stream), next(stream)])
        control.PauseGeneration(mode="PAUSE_MODE_KEEP")
        before = engine.load.generated_tokens
        control.UpdateWeightVersion(weight_version="v2")
        control.ResumeGeneration()
        eventually(lambda: engine.load.generated_tokens > before)
        control.Abort(request_ids=["job"])
        info = ending(stream)
        assert control.GetWeightVersion().weight_version == "v2"
    spans = [(each.version, each.start, each.end) for each in info.weight_versions.spans]
    assert spans == [("default", 0, before), ("v2", before, info.num_output_tokens)]


def test_a_pause_that_waits_lets_the_running_finish_and_starts_no_others(sim):
    running, worker = begun(sim, request_id="running"), sim.server.worker
    with ThreadPoolExecutor() as pool:
        pausing = pool.submit(sim.control.PauseGeneration, mode="PAUSE_MODE_WAIT")
        eventually(lambda: not worker.engine.core._scheduler._planner.admits)
        waiting = sim.stream()
        eventually(lambda: worker.load().waiting)
        steps = worker.engine.load.steps
        eventually(lambda: worker.engine.load.steps > steps + 1)
        assert not pausing.done() and worker.load().waiting == 1
        running.cancel()
        pausing.result()
    assert sim.control.IsPaused().paused and worker.load().waiting == 1
    sim.control.ResumeGeneration()
    assert ending(waiting).num_output_tokens == 6


def test_a_pause_that_is_given_up_leaves_the_engine_open(sim):
    running = begun(sim)
    pause = sim.channel.unary_unary("/vllm.Control/PauseGeneration")
    with pytest.raises(grpc.RpcError):
        pause(pb.PauseGenerationRequest(mode="PAUSE_MODE_WAIT").SerializeToString(), timeout=0.1)
    assert sim.generate().outputs.num_tokens == 6 and not sim.control.IsPaused().paused
    running.cancel()


def test_a_sleeping_engine_wakes_once_all_its_memory_is_back(sim):
    control = sim.control
    control.Sleep(level=0)
    assert control.IsSleeping().sleeping and not sim.admin.state().weights_released
    control.WakeUp(tags=["scheduling"])
    assert not control.IsSleeping().sleeping
    control.Sleep()
    control.WakeUp(tags=["weights"])
    state = sim.admin.state()
    assert (state.is_paused, state.weights_released, state.kv_cache_released) == (True, False, True)
    control.WakeUp()
    assert not control.IsSleeping().sleeping and sim.generate().outputs.num_tokens == 6


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("PauseGeneration", {"mode": 9}),
        ("Sleep", {"level": 3}),
        ("WakeUp", {"tags": ["other"]}),
        ("UpdateWeightVersion", {"weight_version": ""}),
    ],
)
def test_bad_input_is_refused_by_name_and_changes_nothing(sim, method, fields):
    (field,) = fields
    assert failure(getattr(sim.control, method), **fields).startswith(f"INVALID_ARGUMENT {field}: ")
    assert not sim.control.IsSleeping().sleeping


def test_adapters_are_loaded_used_and_unloaded_by_name(sim, checkpoint, tmp_path):
    from tests.support.foreign import write_adapter

    assert failure(sim.control.ListLoras).startswith("FAILED_PRECONDITION ListLoras: ")
    base = checkpoint("llama")
    path = str(write_adapter(base, tmp_path / "adapter"))
    with served(base, exact_quirks=True, context_length=64) as worker:
        assert failure(worker.generate, lora_name="a").startswith("FAILED_PRECONDITION lora_name: ")
    with served(base, exact_quirks=True, context_length=64, allowed_path=(path,)) as worker:
        control, load = worker.control, worker.control.LoadLora
        assert control.GetModelInfo().supports_lora
        first, second = (load(lora_name=name, source_path=path).adapter for name in "ab")
        assert second == pb.LoraAdapter(lora_id=2, lora_name="b", source_path=path)
        plain, adapted = (
            worker.generate(lora_name=name, output_logprobs=True) for name in ("", "a")
        )
        assert plain.outputs.logprobs != adapted.outputs.logprobs
        assert failure(load, lora_name="a", source_path=path).startswith("ALREADY_EXISTS lora_name")
        outside = failure(load, lora_name="c", source_path=str(tmp_path))
        assert outside.startswith("INVALID_ARGUMENT source_path: ")
        assert control.UnloadLora(lora_name="a").adapter == first
        assert control.ListLoras().adapters == [second]
        for call in (control.UnloadLora, worker.generate):
            assert failure(call, lora_name="a").startswith("NOT_FOUND lora_name: ")
