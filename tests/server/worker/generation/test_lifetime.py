"""Every way in which a request can end early frees its work."""

import time

import grpc
import pytest

from sglang_ref_server.rpc import listener
from tests.support.servers import engine_held, eventually, serve
from tests.support.upstream import common, completes, connect, pb, refusal, request

ENDLESS = {"ignore_eos": True, "stream": True}


@pytest.fixture
def server(request):
    with serve(**getattr(request, "param", {})) as server:
        yield server


@pytest.fixture
def stub(server):
    with connect(server.address) as stub:
        yield stub


def load(stub):
    return stub.GetLoads(pb.GetLoadsRequest()).loads[0]


def assert_freed_early(server, stub):
    eventually(lambda: load(stub).num_total_reqs == 0 and not server.worker.engine.open_requests)
    assert load(stub).num_used_tokens == 0
    assert server.worker.engine.load.generated_tokens < server.deployment.max_length


@pytest.mark.shows("Abort", "AbortRequest.request_id", "GenerateRequest.request_id")
def test_abort_matches_the_exact_id_and_ends_every_sample(server, stub):
    first = stub.Generate(request(request_id="job-1", n=2, **ENDLESS))
    other = stub.Generate(request(request_id="job-10", **ENDLESS))
    responses = [next(first)]
    next(other)
    for unknown in ("job", "", "job-100"):
        assert not stub.Abort(pb.AbortRequest(request_id=unknown)).success
    assert stub.Abort(pb.AbortRequest(request_id="job-1", reason="enough")).success
    responses += first
    assert [(c.index, c.finish_reason) for c in completes(responses)] == [
        (0, "abort"),
        (1, "abort"),
    ]
    for complete in completes(responses):
        chunks = [r.chunk for r in responses if r.chunk.index == complete.index]
        assert [id_ for chunk in chunks for id_ in chunk.token_ids] == complete.output_ids
    assert not stub.Abort(pb.AbortRequest(request_id="job-1")).success
    assert stub.Abort(pb.AbortRequest(request_id="job-10")).success
    assert_freed_early(server, stub)


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_frees_the_work(server, stub, stream):
    call = stub.Generate(request(n=3, ignore_eos=True, stream=stream))
    eventually(lambda: load(stub).num_running_reqs == 3)
    call.cancel()
    assert_freed_early(server, stub)


def test_a_deadline_frees_the_work(server, stub):
    with engine_held(server):
        call = stub.Generate(request(n=3, ignore_eos=True), timeout=0.3)
        refusal(call, grpc.StatusCode.DEADLINE_EXCEEDED)
        eventually(lambda: not server.worker.engine.open_requests)
    assert_freed_early(server, stub)


def test_a_closed_connection_frees_the_work(server, stub):
    with connect(server.address, [("grpc.use_local_subchannel_pool", 1)]) as own:
        call = own.Generate(request(n=3, **ENDLESS))
        next(call)
    assert_freed_early(server, stub)


def test_an_id_is_refused_while_it_runs_and_free_afterwards(stub):
    running = stub.Generate(request(request_id="same", **ENDLESS))
    next(running)
    assert refusal(stub.Generate(request(request_id="same"))).startswith("request_id: 'same'")
    assert next(running).chunk.completion_tokens == 2
    stub.Abort(pb.AbortRequest(request_id="same"))
    assert completes(running)[0].finish_reason == "abort"
    for _ in range(3):
        assert completes(stub.Generate(request(request_id="same", max_new_tokens=1)))


@pytest.mark.parametrize(
    "server", [{"max_running_requests": 1, "max_queued_requests": 1}], indirect=True
)
def test_a_full_queue_is_resource_exhausted_and_a_queued_request_can_be_aborted(stub):
    running = stub.Generate(request(**ENDLESS))
    next(running)
    queued = stub.Generate(
        request(request_id="queued", n=2, return_logprob=True, logprob_start_len=0)
    )
    eventually(lambda: load(stub).num_waiting_reqs == 1)
    assert (load(stub).queues.waiting, load(stub).num_waiting_uncached_tokens) == (1, 11)
    assert "queue is full" in refusal(stub.Generate(request()), grpc.StatusCode.RESOURCE_EXHAUSTED)
    assert stub.Abort(pb.AbortRequest(request_id="queued")).success
    endings = [(c.finish_reason, c.HasField("input_logprobs")) for c in completes(queued)]
    assert endings == [("abort", False)] * 2


class TestFlushCache:
    PROMPT = tuple(range(40))

    def cached_tokens(self, stub):
        return completes(stub.Generate(request(self.PROMPT, max_new_tokens=1)))[0].cached_tokens

    @pytest.mark.shows("FlushCache")
    def test_it_empties_the_cache(self, stub):
        assert [self.cached_tokens(stub), self.cached_tokens(stub)] == [0, 32]
        assert load(stub).cache_hit_rate == 32 / 80
        assert stub.FlushCache(common.FlushCacheRequest()).success
        assert self.cached_tokens(stub) == 0

    @pytest.mark.shows("timeout_s")
    def test_it_fails_harmlessly_while_a_request_runs_or_waits_for_it(self, stub):
        running = stub.Generate(request(self.PROMPT, **ENDLESS))
        next(running)
        for timeout_s in (0, 0.01):
            assert not stub.FlushCache(common.FlushCacheRequest(timeout_s=timeout_s)).success
        assert self.cached_tokens(stub) == 32
        waiting = stub.FlushCache.future(common.FlushCacheRequest(timeout_s=60))
        running.cancel()
        assert waiting.result().success
        assert self.cached_tokens(stub) == 0

    @pytest.mark.parametrize("timeout_s", [-1, float("nan"), float("inf")])
    def test_a_bad_timeout_is_refused(self, stub, timeout_s):
        with pytest.raises(grpc.RpcError, match="timeout_s: must be finite"):
            stub.FlushCache(common.FlushCacheRequest(timeout_s=timeout_s))

    @pytest.mark.parametrize("server", [{"disable_radix_cache": True}], indirect=True)
    def test_nothing_is_cached_when_the_cache_is_off(self, stub):
        assert [self.cached_tokens(stub), self.cached_tokens(stub)] == [0, 0]


def explode(*_):
    raise RuntimeError("a secret")


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(server, stub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.worker.engine.core._runner, "run", explode)
        assert "secret" not in refusal(stub.Generate(request()), grpc.StatusCode.INTERNAL)
    assert completes(stub.Generate(request(max_new_tokens=1)))


def test_a_crashed_engine_ends_every_stream_and_stops_the_server(server, stub, monkeypatch):
    running = stub.Generate(request(**ENDLESS))
    next(running)
    monkeypatch.setattr(server.worker.engine.core._scheduler, "plan", explode)
    with pytest.raises(grpc.RpcError, match="the engine crashed"):
        list(running)
    assert server.worker.engine.crashed
    # gRPC itself cancels a call that arrives in the instant in which the port closes.
    assert stub.Generate(request()).code().name in ("UNAVAILABLE", "CANCELLED")


def test_a_drain_waits_for_a_slow_reader(monkeypatch):
    monkeypatch.setattr(listener, "_CLOSE_GRACE_S", 0.5)
    bulky = {"return_logprob": True, "token_ids_logprob": [200] * 4096, "max_new_tokens": 600}
    with serve() as server, connect(server.address) as stub:
        call = stub.Generate(request(**ENDLESS, **bulky))
        next(call)
        eventually(lambda: not server.worker.engine.open_requests)
        server.begin_drain()
        time.sleep(1)
        assert completes(call)[0].completion_tokens == 600
