import contextlib
import itertools
import json
import random
import socket
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode

from sglang_ref_server.config import StartupError
from sglang_ref_server.worker.hosts import Hosts
from sglang_scheduler import SchedulerClient
from tests.support import foreign, vllm
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import engine_held, eventually, serve
from tests.support.upstream import completes, connect, pb, refusal, request

ROOMS = itertools.count()


def random_prompts(*lengths):
    return [list(random.Random(length).randbytes(length)) for length in lengths]


(LONG,) = random_prompts(70)


@contextlib.contextmanager
def pair(model="tiny", connect=connect, prefill=(), decode=(), **both):
    flags = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with (
        serve(model, **flags | both | dict(prefill)) as first,
        serve(
            **{"model_path": model, "disaggregation_mode": "decode"} | both | dict(decode)
        ) as second,
        connect(first.address) as prefill,
        connect(second.address) as decode,
    ):

        def message(prompt=LONG, place=(), **fields):
            where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": first.bootstrap_port}
            where |= {"bootstrap_room": next(ROOMS), **dict(place)}
            return request(prompt, disaggregated_params=where, **{"max_new_tokens": 8, **fields})

        def both_halves(message):
            calls = prefill.Generate(message), decode.Generate(message)
            return [completes(call) for call in calls]

        yield SimpleNamespace(**locals())
        for server in (first, second):
            eventually(lambda server=server: server.worker.engine.load.used_tokens == 0)


@pytest.fixture(scope="module")
def halves():
    with pair(prefill={"chunked_prefill_size": 24}, decode={"page_size": 5}) as halves:
        yield halves


@pytest.fixture(scope="module")
def impatient():
    with pair(disaggregation_timeout=0.2, max_total_tokens=128) as halves:
        yield halves


def essence(found):
    return [
        (each.index, each.output_ids, each.output_logprobs, each.finish_reason) for each in found
    ]


@pytest.mark.shows("disaggregated_params", "bootstrap_host", "bootstrap_port", "bootstrap_room")
@pytest.mark.parametrize("length", [1, 2, 17, 70])
@pytest.mark.parametrize("fields", [{}, {"n": 3, "temperature": 1, "seed": 4, "regex": "[a-z]+"}])
def test_the_pair_gives_the_single_workers_answer(halves, stub, length, fields):
    prompt = [length + len(fields), *LONG][:length]
    fields = fields | {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
    expected = completes(stub.Generate(request(prompt, max_new_tokens=8, **fields)))
    before = halves.second.worker.engine.load.computed_tokens
    first, second = halves.both_halves(halves.message(prompt, **fields))
    assert essence(second) == essence(expected)
    assert [each.output_ids for each in first] == [each.output_ids[:1] for each in expected]
    assert first[0].input_logprobs == expected[0].input_logprobs
    assert not second[0].HasField("input_logprobs")
    computed = halves.second.worker.engine.load.computed_tokens - before
    assert computed == 1 + sum(len(each.output_ids) - 1 for each in second)


def test_both_halves_draw_the_same_first_token_and_report_the_same_cache(halves):
    halves.both_halves(halves.message())
    first, second = halves.both_halves(halves.message(temperature=2, n=8))
    assert [each.output_ids[0] for each in first] == [each.output_ids[0] for each in second]
    assert first[0].cached_tokens == second[0].cached_tokens == 64
    (load,) = halves.decode.GetLoads(pb.GetLoadsRequest()).loads
    assert (load.disaggregation.mode, load.disaggregation.kv_transfer_speed_gb_s > 0) == (
        "decode",
        True,
    )


@pytest.mark.parametrize("kind", ["mixed ops", "transformers"])
def test_other_kv_layouts(kind, tmp_path):
    folder = foreign.write_causal("deepseek_v3", tmp_path) if kind == "transformers" else "tiny"
    fields = {"return_logprob": True, "max_new_tokens": 8}
    with serve(folder) as single, connect(single.address) as stub:
        (expected,) = completes(stub.Generate(request(LONG, **fields)))
    for flags in ({"prefill": {"ops": "torch"}}, {"decode": {"ops": "torch"}}):
        with pair(folder, **flags) as halves:
            _, (found,) = halves.both_halves(halves.message(**fields))
        assert found.output_ids == expected.output_ids
        logprobs = (each.output_logprobs.token_logprobs for each in (found, expected))
        assert next(logprobs) == pytest.approx(next(logprobs), abs=1e-4)


def test_many_pairs_pass_through_small_pools(stub):
    prompts = random_prompts(*range(30, 60))
    with pair(max_total_tokens=128) as halves:
        messages = [halves.message(prompt, max_new_tokens=40) for prompt in prompts]
        decodes = [halves.decode.Generate(each) for each in messages]
        prefills = [halves.prefill.Generate(each) for each in reversed(messages)]
        for prompt, call in zip(prompts, decodes, strict=True):
            expected = completes(stub.Generate(request(prompt, max_new_tokens=40)))
            assert essence(completes(call)) == essence(expected)
        assert all(map(completes, prefills))
        assert halves.second.worker.engine.load.preemptions


def test_a_missing_peer_is_an_error_that_holds_nothing(impatient):
    late = StatusCode.DEADLINE_EXCEEDED
    for _ in range(2):  # Two such prompts do not fit the pool.
        assert "no decode request" in refusal(impatient.prefill.Generate(impatient.message()), late)
    assert "no prefill request" in refusal(impatient.decode.Generate(impatient.message()), late)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        message = impatient.message(place={"bootstrap_port": silent.getsockname()[1]})
        assert "cannot get" in refusal(impatient.decode.Generate(message), StatusCode.UNAVAILABLE)
    assert "cannot get" in refusal(impatient.decode.Generate(message), StatusCode.UNAVAILABLE)


def test_a_waiting_half_can_be_aborted_and_its_peer_hears_of_it(halves):
    def awaiting():
        (load,) = halves.prefill.GetLoads(pb.GetLoadsRequest()).loads
        return load.disaggregation.prefill_prealloc_queue_reqs

    call = halves.prefill.Generate(message := halves.message())
    eventually(awaiting)
    again = halves.message(place={"bootstrap_room": message.disaggregated_params.bootstrap_room})
    assert "is in use" in refusal(halves.prefill.Generate(again))
    assert halves.prefill.Abort(pb.AbortRequest(request_id=message.request_id)).success
    assert completes(call)[0].finish_reason == "abort"
    assert "aborted" in refusal(halves.decode.Generate(message), StatusCode.ABORTED)

    call = halves.decode.Generate(message := halves.message())
    eventually(lambda: halves.decode.Abort(pb.AbortRequest(request_id=message.request_id)).success)
    assert completes(call)[0].finish_reason == "abort"


def test_a_cancelled_prefill_fails_its_decode(halves):
    with engine_held(halves.first):
        prefill = halves.prefill.Generate(message := halves.message())
        eventually(lambda: halves.first.worker.engine.open_requests)
        decode = halves.decode.Generate(message)
        prefill.cancel()
        refusal(decode, StatusCode.ABORTED)


def test_another_model_or_prompt_is_refused_by_both(halves, tmp_path):
    def refusals(halves, first, second):
        calls = halves.prefill.Generate(first), halves.decode.Generate(second)
        return [refusal(call, StatusCode.FAILED_PRECONDITION) for call in calls]

    message = halves.message()
    other = halves.message(
        LONG[::-1], {"bootstrap_room": message.disaggregated_params.bootstrap_room}
    )
    assert all("differ in their prompts" in each for each in refusals(halves, message, other))
    with pair(decode={"model_path": write_checkpoint("llama", tmp_path)}) as odd:
        message = odd.message()
        assert all("differ in model" in each for each in refusals(odd, message, message))


def test_decode_connects_only_to_its_peers(halves):
    with (
        socket.create_server(("127.0.0.1", 0)) as bystander,
        pair(decode={"disaggregation_peers": ("127.0.0.2",)}) as strict,
    ):
        message = strict.message(place={"bootstrap_port": bystander.getsockname()[1]})
        assert "bootstrap_host" in refusal(strict.decode.Generate(message))
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert "bootstrap_port" in refusal(
        halves.decode.Generate(halves.message(place={"bootstrap_port": 0}))
    )
    assert "a decode worker needs it" in refusal(halves.decode.Generate(request()))


def test_which_hosts_are_peers():
    hosts = ["127.0.0.9", "[::1]", "LocalHost", "192.0.2.7", "worker.test", "unix:/x", "127.1", ""]
    assert [host for host in hosts if host in Hosts(())] == hosts[:3]
    assert [host for host in hosts if host in Hosts(["192.0.2.0/24, Worker.test"])] == hosts[3:5]
    with pytest.raises(StartupError, match="--disaggregation-peers"):
        Hosts(["host:80"])


def test_vllm_relays_its_directions_in_each_form():
    sampled = {"temperature": 1, "seed": 5, "logprobs": 2}
    with pair(protocol="vllm", connect=vllm.connect) as halves:

        def prefill(prompt, **params):
            text = json.dumps({"do_remote_decode": True, "do_remote_prefill": False, **params})
            return vllm.generate(halves.prefill, prompt, max_tokens=1, kv_transfer_params_json=text)

        prompts = random_prompts(40, 41, 42)
        address = f"http://127.0.0.1:{halves.first.bootstrap_port}"
        prefill(prompts[2], transfer_id="mine")
        named = {"do_remote_prefill": True, "transfer_id": "mine", "remote_bootstrap_addr": address}
        forms = [
            {"kv_transfer_params_json": prefill(prompts[0]).kv_transfer_params_json},
            {"kv_transfer_params": prefill(prompts[1]).kv_transfer_params},
            {"kv_transfer_params_json": json.dumps(named)},
        ]
        for prompt, form in zip(prompts, forms, strict=True):
            found = vllm.generate(halves.decode, prompt, **sampled, **form)
            assert essence([found]) == essence([vllm.generate(halves.prefill, prompt, **sampled)])
        assert halves.second.worker.engine.load.computed_tokens == 3 * 6
        with pytest.raises(grpc.RpcError, match="holds no KV"):
            vllm.generate(halves.decode, prompts[1], **forms[1])


def test_a_prefill_worker_hands_on_what_it_read_from_its_disk(tmp_path):
    disk = {"hicache_storage_backend": "file", "allowed_path": (str(tmp_path),)}
    with pair("sim", prefill=disk, decode={"disable_radix_cache": True}) as halves:
        _, computed = halves.both_halves(halves.message(return_logprob=True))
        with SchedulerClient(halves.first.address) as client:
            client.flush_cache()
        _, read = halves.both_halves(halves.message(return_logprob=True))
    assert essence(read) == essence(computed)
    assert (computed[0].cached_tokens, read[0].cached_tokens) == (0, 64)
