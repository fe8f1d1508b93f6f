"""`record` as a process, and `bench --replay`."""

import dataclasses
import json
import os
import queue
import signal
import socket
import subprocess
import threading

import grpc
import pytest
import trustme

from sglang_scheduler import SchedulerClient, ServerError
from sglang_scheduler._recording import file, ids
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.traffic import traffic_in
from sglang_scheduler._wire.dialects import DIALECTS
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.recording import handling, proxy, record_command, send
from tests.support.servers import eventually, serve

SERVICE = "/sglang.grpc.scheduler.SglangScheduler/"
SHORT = {"max_new_tokens": 5, "ignore_eos": True, "decode": False}
GRPC_PROTOCOLS = [
    name if name == "sglang" else pytest.param(name, marks=pytest.mark.thorough)
    for name in DIALECTS
    if name != "sglang-http"
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traffic.jsonl"


def generation(at, request_id="a", tokens=2, request=(), **call):
    params = {"max_new_tokens": tokens, "ignore_eos": True}
    fields = {"tokenized": {"input_ids": [5]}, "sampling_params": params, **dict(request)}
    message = pb.GenerateRequest(request_id=request_id, stream=True, **fields)
    return Call(SERVICE + "Generate", [message.SerializeToString()], started_at=at, **call)


def abort(at, request_id):
    request = pb.AbortRequest(request_id=request_id).SerializeToString()
    return Call(SERVICE + "Abort", [request], started_at=at)


@pytest.mark.thorough
def test_a_killed_recorder_has_the_hung_call_and_no_key_and_a_new_one_goes_on(path):
    key = "sk-0123456789"
    with serve("sim", api_key=key, sim_decode_ms=20) as server:
        with (
            record_command(server.address, path) as process,
            SchedulerClient(process.address, api_key=key) as client,
            client.stream([5], max_new_tokens=None, ignore_eos=True, decode=False) as events,
        ):
            next(events)
            eventually(lambda: [call for call in file.read(path) if call.status is None])
            process.kill()
            process.wait()
        environment = os.environ | {"SGLANG_API_KEY": key}
        with record_command(server.address, path, env=environment, stderr=subprocess.PIPE) as again:
            with SchedulerClient(again.address) as client:
                client.generate([5], **SHORT)
            stranger = SchedulerClient(again.address, api_key="wrong")
            with stranger, pytest.raises(ServerError, match="UNAUTHENTICATED"):
                stranger.health()
            again.send_signal(signal.SIGTERM)
            assert again.wait() == 0
            assert again.stderr.read().startswith("Recorded ")

    calls = file.read(path)
    generations = [call for call in calls if call.method.endswith("/Generate")]
    assert [(call.run, call.status) for call in generations] == [(0, None), (1, "OK")]
    assert all(call.replies for call in generations)
    assert key not in repr(calls)


@pytest.mark.thorough
def test_the_target_may_have_tls(path, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    theirs = authority.issue_cert("127.0.0.1")
    identity = (theirs.private_key_pem.bytes(), theirs.cert_chain_pems[0].bytes())
    with (
        handling(lambda _, requests, __: requests, grpc.ssl_server_credentials([identity])) as echo,
        record_command(echo, path, "--tls-ca", tmp_path / "ca") as process,
        grpc.insecure_channel(process.address) as channel,
    ):
        for method in (SERVICE + "Generate", "/a.B/C"):
            assert send(channel, method, [b"a"]).replies == [b"a"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--listen", "65536"], "PORT or HOST:PORT"),
        (["--listen", "0", "--tokenizer", "x"], "takes no --tokenizer"),
        (["--listen", "0", "--target", "http://{target}"], "a proxy for gRPC"),
        (["--listen", "{target}"], "needs another port than --target"),
    ],
)
def test_bad_options_are_refused_before_a_file_is_made(run, tiny, path, flags, problem):
    flags = [each.format(target=tiny.address) for each in flags]
    assert problem in run("record", "--output", path, *flags, status=2).stderr
    assert not path.exists()


def test_a_busy_port_is_one_line(run, path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run("record", "--output", path, "--listen", busy.getsockname()[1], status=1)
    assert "cannot listen on 127.0.0.1:" in result.stderr


@pytest.mark.parametrize("protocol", GRPC_PROTOCOLS)
def test_bench_counts_the_tokens_that_the_client_counted(run, path, protocol):
    with serve("sim", protocol=protocol) as server:
        with proxy(server.address, path) as address, SchedulerClient(address) as client:
            assert client.protocol() == protocol
            client.generate([5, 6, 7], n=2, **SHORT)
            with client.stream([8, 9], **SHORT) as events:
                events.result()
        result = run("bench", "--replay", path, "--target", server.address, "--json")

    calls = 2 if DIALECTS[protocol].draws_several_samples else 3
    figures = json.loads(result.stdout)
    assert (figures["requests"], figures["output_tokens"], figures["failed"]) == (calls, 15, 0)
    if protocol != "sglang-0.5.3rc0":  # Its servers leave this count 0.
        assert figures["prompt_tokens"] == 3 * (calls - 1) + 2


def test_bench_sends_only_inference_and_aborts_only_its_own_requests(run, path):
    others = [
        Call(method, [b""], started_at=0)
        for method in (SERVICE + "FlushCache", "/sglang_ref_server.admin.v1.Admin/Pause", "/a.B/C")
    ]
    calls = [generation(0, "a", 1), *others, abort(0, "someone else's"), generation(0, "b", 2)]
    cancelled = {"status": "CANCELLED", "abandoned": True, "duration_s": 0.01}
    file.write(path, [*calls, generation(0, "c", 3, **cancelled), abort(0.01, "b")])
    methods, id_by_tokens, aborted, over = set(), {}, queue.Queue(), threading.Event()

    def worker(method, requests, _):
        methods.add(method.removeprefix(SERVICE))
        for data in requests:
            if method.endswith("/Generate"):
                request = pb.GenerateRequest.FromString(data)
                tokens, reason = request.sampling_params.max_new_tokens, "length"
                id_by_tokens[tokens] = request.request_id
                if tokens == 2 and aborted.get() == request.request_id:
                    reason = "abort"
                if tokens == 3:
                    over.wait()
                yield pb.GenerateResponse(complete={"finish_reason": reason}).SerializeToString()
            else:
                for request_id in ids.request_ids(method, data):
                    aborted.put(request_id)
                yield b""

    with handling(worker) as address:
        try:
            flags = ["--target", address, "--protocol", "sglang", "--json"]
            result = run("bench", "--replay", path, *flags)
        finally:
            over.set()

    assert json.loads(result.stdout)["requests"] == 1
    assert "4 not inference" in result.stderr
    assert "not timed: 2" in result.stderr
    assert methods == {"GetModelInfo", "Generate", "Abort"}
    assert aborted.empty() and not {"a", "b", "c"} & set(id_by_tokens.values())


def test_a_caller_that_leaves_once_it_has_its_answer_does_not_cut_a_slower_worker_short():
    def left(request_id, **reply):
        replies = [pb.GenerateResponse(**reply).SerializeToString()]
        ending = {"status": "CANCELLED", "abandoned": True, "duration_s": 2}
        return generation(0, request_id, replies=replies, reply_times_s=[1], **ending)

    calls = [left("a", complete={}), left("b", chunk={}), left("c", complete={})]

    arrivals = traffic_in(
        [*calls, abort(0.5, "c"), abort(3, "a"), abort(3, "b")], "sglang"
    ).arrivals

    delays = [(each.cancel_after_s, each.abort_after_s) for each in arrivals]
    assert delays == [(None, None), (2, 3), (None, 0.5)]


@pytest.mark.thorough
@pytest.mark.parametrize(("protocol", "status"), [("sglang-0.5.3rc2", 1), ("sglang-smg", 0)])
def test_bench_takes_another_revision_only_if_it_numbers_fields_alike(run, path, protocol, status):
    with (
        serve("sim", protocol=protocol) as server,
        proxy(server.address, path) as address,
        SchedulerClient(address) as client,
    ):
        client.generate([5], **SHORT)
    said = run("bench", "--replay", path, status=status).stderr
    assert (f"has calls of {protocol}, but the worker speaks sglang" in said) == bool(status)


def test_requests_keep_their_times_and_runs_follow_each_other():
    later = [dataclasses.replace(call, run=1) for call in (generation(900), generation(901, "b"))]
    paired = generation(104, request={"disaggregated_params": {"bootstrap_room": 1}})
    unsigned = generation(104, request={"mm_inputs": {"image_urls": ["http://a/?<redacted>"]}})
    calls = [generation(100), generation(102.5, "b"), abort(103, "b"), paired, unsigned, *later]

    traffic = traffic_in(calls, "sglang")

    assert [each.due_s for each in traffic.arrivals] == [0, 2.5, 2.5, 3.5]
    assert [each.abort_after_s for each in traffic.arrivals] == [None, 0.5, None, None]
    assert list(traffic.left_out.values()) == [1, 1]


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (generation(None), "no request to send. Its calls: 1 recorded without timing"),
        (Call("/vllm.Inference/Generate", [b""], started_at=0), "but the worker speaks sglang"),
        (
            generation(0, request={"tokenized": {}}),
            "1 of 1 requests failed, the first with: INVALID_ARGUMENT",
        ),
    ],
)
def test_bench_says_why_it_has_no_figures(run, path, call, problem):
    file.write(path, [call])
    assert problem in run("bench", "--replay", path, status=1).stderr


def test_bench_takes_no_load_of_its_own_beside_a_recording(run, path):
    path.touch()
    assert "--requests" in run("bench", "--replay", path, "--requests", 3, status=2).stderr
