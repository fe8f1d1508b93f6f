import logging

import grpc
import pytest

from tests.support import upstream
from tests.support.oracle import Oracle, largest_error
from tests.support.servers import eventually
from tests.support.training import PROMPT, pb, trained, versions, worker
from tests.support.upstream import common, completes

PROMPTS = [[token, *PROMPT] for token in range(3)]


def outputs(calls):
    return [[each.output_logprobs for each in completes(call)] for call in calls]


@pytest.mark.parametrize("model", ["tiny", "sim"])
@pytest.mark.parametrize("mode", ["retract", "in_place"])
@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "seed": 5, "n": 2}])
def test_a_pause_changes_no_token(model, mode, fields):
    with worker(model) as own:
        calls = own.midway(PROMPTS, mode, **fields)
        state = own.state()
        assert state.is_paused and bool(state.used_pages) == (mode == "in_place")
        assert own.stub.GetServerInfo(upstream.pb.GetServerInfoRequest()).is_paused
        assert own.stub.FlushCache(common.FlushCacheRequest()).success == (mode == "retract")
        late = own.start()
        eventually(lambda: own.state().waiting == state.waiting + 1)
        assert own.state().steps == state.steps
        own.resume()
        paused = outputs(calls)
        assert paused == outputs(own.start(each, max_new_tokens=300, **fields) for each in PROMPTS)
        assert completes(late)


def test_retracted_requests_go_on_as_if_the_new_weights_had_read_them(tiny, tmp_path):
    state = trained(tiny.deployment.tokenizer_folder, tmp_path)
    with worker() as own:
        (call,) = own.midway([PROMPT], "retract")
        steps = own.state().steps
        own.update(state)
        own.resume()
        (found,) = completes(call)
    expected = Oracle(tmp_path).scores([*PROMPT, *found.output_ids])[len(PROMPT) - 1 + steps :]
    assert largest_error(list(found.output_logprobs.token_logprobs[steps:]), expected) < 1e-4
    assert versions(call) == "default,1"


def test_aborting_with_and_without_a_pause():
    with worker("sim") as own:
        calls = own.midway(PROMPTS, "abort")
        assert {completes(call)[0].finish_reason for call in calls} == {"abort"}
        queued = own.start()
        eventually(lambda: own.state().waiting)
        own.admin.AbortAll(pb.AbortAllRequest())
        assert completes(queued)[0].finish_reason == "abort"
        with pytest.raises(grpc.RpcError, match="mode: '' is not one of"):
            own.admin.Pause(pb.PauseRequest())


def test_settings_take_effect_and_reset_undoes_everything():
    with worker("sim") as own:
        first = own.state()
        limits = {"max_running_requests": 1, "max_queued_requests": 2, "chunked_prefill_size": 30}
        changed = pb.Settings(log_level="debug", step_delay_s=0, **limits)
        assert own.admin.SetState(changed).settings == changed
        assert logging.getLogger("sglang_ref_server.rpc").isEnabledFor(logging.DEBUG)
        own.answer(max_new_tokens=1)
        assert (own.state().steps, own.state().cached_pages) == (2, 2)
        with pytest.raises(grpc.RpcError, match="step_delay_s"):
            own.admin.SetState(pb.Settings(max_running_requests=9, step_delay_s=-1))

        assert own.admin.SetState(pb.Settings(step_delay_s=3600)).settings.max_running_requests == 1
        calls = [own.start() for _ in range(4)]
        (refused,) = eventually(lambda: [call for call in calls if call.done()])
        assert refused.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (own.state().steps, own.state().waiting) == (2, 3)

        own.admin.Pause(pb.PauseRequest(mode="in_place"))
        own.admin.ReleaseMemory(pb.MemoryRequest(weights=True))
        own.admin.Reset(pb.ResetRequest())
        first.steps = 2
        assert own.state() == first
