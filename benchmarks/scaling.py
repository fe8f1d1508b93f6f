"""How time and memory grow with the work, how fast limits refuse, and what a neighbour costs."""

import argparse
import contextlib
import itertools
import json
import re
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from benchmarks import overload, raw_streams
from benchmarks.sim import GENERATE
from sglang_ref_server.checkpoint.tiny import CONFIG
from sglang_ref_server.checkpoint.tiny.tokenizer import VOCAB_SIZE
from sglang_ref_server.testing import Server
from sglang_ref_server.worker import limits
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

CONTEXT = CONFIG["max_position_embeddings"]
FLAGS: dict[str, dict[str, Any]] = {"sim": {}, "tiny": {"device": "cpu", "threads": 1}}
USUAL = {"prompt": 1500, "n": 16, "streams": 32, "output": 500}
# tiny's layers multiply this often for each token, and for each token that it attends to.
PER_TOKEN, PER_PAIR = 73_728, 256
TOP_FIELDS = pb.GenerateRequest.DESCRIPTOR.fields_by_name
TRIVIAL = GENERATE.replace("Generate", "GetModelInfo")


def request(prompt: int = 8, output: int = 32, n: int = 1, **params: Any) -> bytes:
    name = uuid.uuid4().hex
    fields = {key: params.pop(key) for key in list(params) if key in TOP_FIELDS}
    params |= {"temperature": 1, "max_new_tokens": output, "n": n, "ignore_eos": True}
    ids = (name.encode() * (prompt // len(name) + 1))[:prompt]  # No cache has this prompt.
    fields = {"request_id": name, "logprob_start_len": -1, "stream": True} | fields
    message = pb.GenerateRequest(tokenized={"input_ids": ids}, sampling_params=params, **fields)
    return message.SerializeToString()


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def run(server: Server, streams: int = 1, **shape: int) -> float:
    payloads, started = [request(**shape) for _ in range(streams)], time.perf_counter()
    replies = raw_streams.receive(server.address, GENERATE, payloads)
    if min(map(raw_streams.count_messages, replies)) < 2:
        raise SystemExit(f"the server refused {shape}")
    return time.perf_counter() - started


def work(model: str, name: str, size: int) -> float:
    attends = model == "tiny" and name in ("prompt", "output")
    return size * (PER_TOKEN + attends * PER_PAIR * size / 2)


def growth() -> None:
    print(f"{'':22}{'ms':>9}{'at 10x':>9}{'time x':>9}{'work x':>9}{'peak +MB':>10}{'at 10x':>9}")
    for model, (name, usual) in itertools.product(("sim", "tiny"), USUAL.items()):
        # Each case gets its own server, since a process never forgets its peak memory.
        with Server(model, **FLAGS[model]) as server:
            run(server)
            idle_mb, times, peaks = peak_mb(server.pid), [], []
            for size in (usual, 10 * usual):
                shape = {name: size} | ({"output": 1} if name == "prompt" else {})
                first_s = run(server, **shape)
                peaks.append(peak_mb(server.pid) - idle_mb)
                times.append(1000 * min(first_s, run(server, **shape)))
        more = work(model, name, 10 * usual) / work(model, name, usual)
        row = "".join(f"{value:9.1f}" for value in (*times, times[1] / times[0], more))
        print(f"{f'{model} {name} {usual}':22}{row}{peaks[0]:10.1f}{peaks[1]:9.1f}", flush=True)


def more_streams(rounds: int = 5) -> None:
    usual = USUAL["streams"]
    print(
        f"\nTime for {10 * usual} streams over that for {usual}: median (range) of {rounds} pairs"
    )
    for model, flags in FLAGS.items():
        with Server(model, **flags) as server:
            run(server, usual)
            ratios = [run(server, 10 * usual) / run(server, usual) for _ in range(rounds)]
        spread = f"({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"{model:22}{statistics.median(ratios):9.1f}  {spread}  target: 11 or less")


@contextlib.contextmanager
def connect(server: Server) -> Iterator[grpc.Channel]:
    # Without probing, a stalled reader's window stays small.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        yield channel


def oversized() -> Iterator[tuple[str, int, bytes]]:
    """Yield each limit's name, a size just past it or far past it, and the request."""
    cases: dict[str, tuple[int, int, Callable[[int], bytes]]] = {
        "prompt": (CONTEXT, 10**7, lambda size: request(prompt=size)),
        "request_id": (limits.NAME_CHARS, 10**7, lambda size: request(request_id="x" * size)),
        "n": (limits.SAMPLES, 10**9, lambda size: request(n=size)),
        "top_logprobs_num": (
            VOCAB_SIZE,
            10**9,
            lambda size: request(return_logprob=True, top_logprobs_num=size),
        ),
        "token_ids_logprob": (
            limits.REQUESTED_LOGPROBS,
            10**7,
            lambda size: request(return_logprob=True, token_ids_logprob=bytes(size)),
        ),
        "stop": (limits.STOP_STRINGS, 10**6, lambda size: request(stop=["ab"] * size)),
        "logit_bias": (
            VOCAB_SIZE,
            300_000,
            lambda size: request(logit_bias=dict.fromkeys(map(str, range(size)), 1.0)),
        ),
        "regex": (limits.GRAMMAR_CHARS, 10**7, lambda size: request(regex="a" * size)),
        "json_schema": (
            20_000,
            240_000,
            lambda size: request(json_schema=json.dumps({"anyOf": [{}] * size})),
        ),
        "cache_salt": (
            limits.NAME_CHARS,
            10**7,
            lambda size: request(custom_params={"cache_salt": "x" * size}),
        ),
    }
    for name, (limit, far, build) in cases.items():
        yield from ((name, size, build(size)) for size in (limit + 1, far))


def refusal(channel: grpc.Channel, payload: bytes) -> str:
    call = channel.unary_stream(GENERATE)(payload, timeout=60)
    with contextlib.suppress(grpc.RpcError):
        next(call)
        raise SystemExit("an oversized request was accepted")
    return str(call.details())


def refusal_ms(channel: grpc.Channel, payload: bytes) -> tuple[float, float]:
    """Time a refusal, and a trivial call that carries as many bytes in an unknown field."""
    ballast = pb.GenerateRequest(request_id="x" * len(payload)).SerializeToString()
    calls = (lambda: refusal(channel, payload), lambda: channel.unary_unary(TRIVIAL)(ballast))
    refused, trivial = (1000 * min(seconds(call) for _ in range(3)) for call in calls)
    return refused, trivial


def refusals() -> None:
    print(f"\n{'':18}{'size':>14}{'bytes':>12}{'ms':>9}{'trivial':>9}  refused as")
    with Server(context_length=CONTEXT) as server, grpc.insecure_channel(server.address) as channel:
        for name, size, payload in oversized():
            refused, trivial = refusal_ms(channel, payload)
            row = f"{name:18}{size:14,}{len(payload):12,}{refused:9.1f}{trivial:9.1f}"
            print(f"{row}  {refusal(channel, payload)[:60]}", flush=True)


def longest_gap_ms(server: Server, neighbour: Callable[[], object]) -> float:
    arrivals: list[float] = []
    with connect(server) as channel, ThreadPoolExecutor(1) as pool:
        steady = channel.unary_stream(GENERATE)(request(output=CONTEXT - 8))
        next(steady)
        arrivals.append(time.perf_counter())
        served = pool.submit(neighbour)
        for _ in steady:
            arrivals.append(time.perf_counter())
            if served.done():
                break
        else:
            raise SystemExit("the steady stream ended before its neighbour")
        served.result()
        steady.cancel()
    return 1000 * max(after - before for before, after in itertools.pairwise(arrivals))


def neighbours(server: Server) -> dict[str, Callable[[], object]]:
    def send(payload: bytes, stall_s: float = 0) -> Callable[[], None]:
        def call() -> None:
            with connect(server) as channel:
                stream = channel.unary_stream(GENERATE)(payload)
                time.sleep(stall_s)
                next(stream)

        return call

    keys = {f"key{i}": {"type": "string", "pattern": f"^[a-z]{{{i % 50}}}$"} for i in range(3000)}
    schema = json.dumps({"type": "object", "properties": keys, "required": list(keys)})
    chatty = request(output=4000, n=4, return_logprob=True, top_logprobs_num=200)
    return {
        "nothing": lambda: time.sleep(0.5),
        "a prompt of 16,000 tokens": send(request(prompt=16_000, output=1)),
        "a schema of 3,000 patterns": send(request(json_schema=schema, output=1)),
        "a reader stalled for 2 s": send(chatty, stall_s=2),
    }


def isolation() -> None:
    print("\nLongest gap between a stream's tokens, in ms")
    for model in ("sim", "tiny"):
        pace = {"sim_decode_ms": 1} if model == "sim" else {}
        with Server(model, **FLAGS[model], **pace) as server:
            for name, neighbour in neighbours(server).items():
                print(f"{f'{model} beside {name}':40}{longest_gap_ms(server, neighbour):9.1f}")


def main() -> None:
    parts = {"growth": growth, "streams": more_streams, "refusals": refusals}
    parts |= {"isolation": isolation, "abandoned": overload.abandoned, "burst": overload.burst}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()


if __name__ == "__main__":
    main()
