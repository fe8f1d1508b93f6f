"""The sim model: start, memory, fixture cost, speed and many workers, beside bare gRPC."""

import argparse
import contextlib
import itertools
import json
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import raw_streams
from sglang_ref_server.checkpoint.tiny import tokenizer
from sglang_ref_server.testing import Rule, Server
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

STREAMS = 256
DECODE_MS = 20
RATIO = "sim: share of the bare server's rate"
STEP = f"sim: ms a step, with --sim-decode-ms {DECODE_MS}"
MODEL_STREAMS, MODEL_VOCABULARY, MODEL_TOP_P = 64, 152_000, 0.9
MODEL_STEP = f"--sim-model: ms a step, {MODEL_STREAMS} streams, top_p {MODEL_TOP_P}"
TARGETS = {RATIO: "0.55 or more", STEP: "under 22", "sim: seconds to ready": "under 0.7"}
TARGETS[MODEL_STEP] = "under 22"
GENERATE = "/sglang.grpc.scheduler.SglangScheduler/Generate"
# This server does the least that Python can: it parses nothing, and repeats one message.
BARE_SERVER = """
import importlib, sys, grpc

service, message, count = sys.argv[1], bytes.fromhex(sys.argv[2]), int(sys.argv[3])

async def generate(request, context):
    for _ in range(count):
        await context.write(message)

async def main():
    methods = {"Generate": grpc.unary_stream_rpc_method_handler(generate)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()

importlib.import_module(sys.argv[4]).run(main())
"""
# The target is set against asyncio's own event loop. sim runs on uvloop, so that is timed too.
PEERS = {"bare grpc.aio": "asyncio", "bare on uvloop": "uvloop"}


@dataclass(frozen=True, slots=True)
class Bare:
    """A running copy of BARE_SERVER."""

    address: str
    pid: int


@contextlib.contextmanager
def bare(tokens: int, event_loop: str) -> Iterator[Bare]:
    chunk = pb.GenerateStreamChunk(token_ids=[97], prompt_tokens=8, completion_tokens=1)
    message = pb.GenerateResponse(request_id="000-000", chunk=chunk).SerializeToString()
    arguments = [GENERATE.split("/")[1], message.hex(), str(tokens + 1), event_loop]
    command = [sys.executable, "-c", BARE_SERVER, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        try:
            yield Bare(f"127.0.0.1:{int(process.stdout.readline())}", process.pid)
        finally:
            process.kill()


def resident_mb(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6


def request(request_id: str, tokens: int, **sampling: float) -> bytes:
    return pb.GenerateRequest(
        request_id=request_id,
        tokenized=pb.TokenizedInput(input_ids=request_id.encode()),
        sampling_params=dict(temperature=1, max_new_tokens=tokens, ignore_eos=True, **sampling),
        logprob_start_len=-1,
        stream=True,
    ).SerializeToString()


def load(address: str, round_: int, tokens: int) -> tuple[float, float]:
    """Measure tokens a second, and the share of a core that this client took."""
    payloads = [request(f"{round_:03}-{stream:03}", tokens) for stream in range(STREAMS)]
    started, busy = time.perf_counter(), time.process_time()
    replies = raw_streams.receive(address, GENERATE, payloads)
    seconds, busy = time.perf_counter() - started, time.process_time() - busy
    counts = list(map(raw_streams.count_messages, replies))
    if set(counts) != {tokens + 1}:
        raise SystemExit(f"expected a chunk a token and a complete, got {set(counts)} messages")
    return STREAMS * tokens / seconds, busy / seconds


def start_and_stream(round_: int, tokens: int) -> dict[str, float]:
    figures, rates = {}, []
    for name in ("sim", *PEERS):
        started = time.perf_counter()
        with Server() if name == "sim" else bare(tokens, PEERS[name]) as server:
            figures[f"{name}: seconds to ready"] = time.perf_counter() - started
            figures[f"{name}: MB resident when ready"] = resident_mb(server.pid)
            rate, busy = load(server.address, round_, tokens)
            rates.append(rate)
            figures[f"{name}: tokens/s to {STREAMS} streams"] = rate
            figures[f"{name}: cores that the load client took"] = busy
    return figures | {RATIO: rates[0] / rates[1], f"{RATIO} on uvloop": rates[0] / rates[2]}


def step_ms(address: str, streams: int, **sampling: float) -> float:
    """Average the gaps between one stream's tokens, away from the streams' starts and ends."""
    arrivals, steps, margin = list[float](), 60, 20

    def note(stream: int) -> None:
        if stream == streams // 2:
            arrivals.append(time.perf_counter())

    tokens = steps + 2 * margin
    payloads = [request(f"{stream:07}", tokens, **sampling) for stream in range(streams)]
    replies = raw_streams.receive(address, GENERATE, payloads, note)
    if (counts := set(map(raw_streams.count_messages, replies))) != {tokens + 1}:
        raise SystemExit(f"expected a chunk a token and a complete, got {counts} messages")
    return 1000 * (arrivals[margin + steps] - arrivals[margin]) / steps


def step_time() -> dict[str, float]:
    with Server(sim_decode_ms=DECODE_MS) as server:
        return {STEP: step_ms(server.address, STREAMS)}


def write_model(folder: Path) -> None:
    """Write a 72B model's configuration, and tiny's tokenizer filled up with made-up words."""
    files = {name: json.loads(text) for name, text in tokenizer.files().items()}
    vocabulary = files["tokenizer.json"]["model"]["vocab"]
    words = ("Ġ" + "".join(each) for each in itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary.update(zip(words, range(len(vocabulary), MODEL_VOCABULARY), strict=False))
    files["config.json"] = {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "vocab_size": MODEL_VOCABULARY,
        "hidden_size": 8192,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 32768,
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))


def impersonation() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        started = time.perf_counter()
        with Server(sim_model=folder, sim_memory_gb=640, sim_decode_ms=DECODE_MS) as server:
            return {
                "--sim-model: seconds to ready": time.perf_counter() - started,
                "--sim-model: MB resident when ready": resident_mb(server.pid),
                MODEL_STEP: step_ms(server.address, MODEL_STREAMS, top_p=MODEL_TOP_P),
            }


def fixture_cost(tests: int = 50) -> dict[str, float]:
    """Time a small test, and within it `reset`, which is all that the fixture does for a test."""
    resets, wholes = [], []
    with Server() as server:
        for _ in range(tests):
            started = time.perf_counter()
            server.script(Rule(text="hello there"))
            server.client().generate("hi")
            server.journal.wait_for(1)
            tested = time.perf_counter()
            server.reset()
            resets.append(time.perf_counter() - tested)
            wholes.append(time.perf_counter() - started)
    return {
        "fixture: ms a test": 1000 * statistics.median(resets),
        "fixture: ms with a script, a client and a call": 1000 * statistics.median(wholes),
    }


def many_workers(count: int) -> dict[str, float]:
    started = time.perf_counter()
    with Server(workers=count) as server:
        ready = time.perf_counter()
        for worker in server.workers:
            result = worker.client().generate([1, 2, 3], max_new_tokens=8, ignore_eos=True)
            assert len(result.completions[0].token_ids) == 8
        return {
            f"{count} workers: seconds to ready": ready - started,
            f"{count} workers: seconds for each to answer in turn": time.perf_counter() - ready,
            f"{count} workers: MB resident after that": resident_mb(server.pid),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=200, help="of each stream")
    parser.add_argument("--workers", type=int, default=200)
    parser.add_argument("--only", choices=["streams", "sim-model"], help="measure only this part")
    options = parser.parse_args()
    Server().close()  # A first start fills the file caches.
    rounds = []
    for round_ in range(options.rounds):
        figures = {}
        if options.only != "sim-model":
            figures |= start_and_stream(round_, options.tokens) | step_time()
        if options.only != "streams":
            figures |= impersonation()
        if not options.only:
            figures |= fixture_cost() | many_workers(options.workers)
        rounds.append(figures)
    print(f"Median (range) of {options.rounds}")
    for name in rounds[0]:
        values = [round_[name] for round_ in rounds]
        low, middle, high = min(values), statistics.median(values), max(values)
        target = f"  target: {TARGETS[name]}" if name in TARGETS else ""
        print(f"{name:52}{middle:10,.2f}  ({low:,.2f} to {high:,.2f}){target}")


if __name__ == "__main__":
    main()
