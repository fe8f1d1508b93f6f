"""Time and memory of a weight update and of a release, on a CPU. It reads Linux's /proc."""

import argparse
import asyncio
import contextlib
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from benchmarks.servers import SMOLLM
from sglang_ref_server.testing import Server

MIB = 1 << 20
PROMPT_TOKENS = 512
KV_VALUE_BYTES = 4  # On the CPU the cache is float32, whatever the weights are.


def serve_sink() -> None:
    """Serve as the bare peer, which takes uploads and drops them, until standard input closes."""

    async def drop(pieces: AsyncIterator[bytes], _: object) -> bytes:
        async for _ in pieces:
            pass
        return b""

    async def serve() -> None:
        methods = {"Drop": grpc.stream_unary_rpc_method_handler(drop)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Sink", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        print(port, flush=True)
        await asyncio.to_thread(sys.stdin.read)
        await server.stop(None)

    asyncio.run(serve())


@contextlib.contextmanager
def bare_upload() -> Iterator[Callable[[bytes], object]]:
    command = [sys.executable, "-c", "from benchmarks.training import serve_sink; serve_sink()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        with grpc.insecure_channel(f"127.0.0.1:{int(process.stdout.readline())}") as channel:
            drop: Any = channel.stream_unary("/Sink/Drop")
            yield lambda data: drop(data[at : at + MIB] for at in range(0, len(data), MIB))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def memory_bytes(pid: int, field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


def report(name: str, values: list[float], unit: str, target: str = "") -> None:
    spread = f"({min(values):.2f} to {max(values):.2f})"
    print(f"  {name:32}{statistics.median(values):7.2f} {unit:7}{spread:20}{target}".rstrip())


def measure_update(server: Server, model: Any, rounds: int) -> None:
    from safetensors.torch import save

    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    data = save(tensors)
    times, copies = [], []
    for _ in range(rounds):
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # This resets the peak.
        before = memory_bytes(server.pid, "VmRSS")
        times.append(seconds(partial(server.admin.update_weights, tensors)))
        copies.append((memory_bytes(server.pid, "VmHWM") - before) / len(data))
    with bare_upload() as upload:
        upload(b"connect")
        bare = [seconds(partial(upload, data)) for _ in range(rounds)]
    local = [seconds(partial(model.load_state_dict, tensors)) for _ in range(rounds)]

    print(f"A full update in {str(model.dtype).removeprefix('torch.')}, {len(data) / MIB:.0f} MiB")
    report("update_weights", times, "s", "target: under 3")
    report("bare gRPC upload", bare, "s")
    report("transformers' load_state_dict", local, "s")
    report("server's peak above its level", copies, "copies", "target: at most 1")


def fill_cache(server: Server, model: Any, tokens: int) -> int:
    """Fill the prefix cache, and return the bytes of KV in it."""
    config, client, draw = model.config, server.client(), random.Random(0)
    for _ in range(max(tokens // PROMPT_TOKENS, 1)):
        client.generate(draw.choices(range(config.vocab_size), k=PROMPT_TOKENS), max_new_tokens=1)
    state = server.admin.state()
    token_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(state.cached_pages * state.page_size * token_values * KV_VALUE_BYTES)


def measure_release(server: Server, model: Any, rounds: int, cache_tokens: int) -> None:
    admin = server.admin
    weight_bytes = sum(len(admin.get_weight(name).data) for name, _ in model.named_parameters())
    shares, remains, releases, resumes = [], [], [], []
    for _ in range(rounds):
        cache_bytes = fill_cache(server, model, cache_tokens)
        before = memory_bytes(server.pid, "VmRSS")
        releases.append(seconds(admin.release_memory))
        after = memory_bytes(server.pid, "VmRSS")
        remains.append(after / MIB)
        # Whatever else is freed counts too, so this can pass 100.
        shares.append(100 * (before - after) / (weight_bytes + cache_bytes))
        resumes.append(seconds(admin.resume_memory))

    print(f"Releasing {weight_bytes / MIB:.0f} MiB of weights and {cache_bytes / MIB:.0f} of cache")
    report("given back", shares, "%", "target: at least 80")
    report("still resident", remains, "MiB")
    report("release_memory", releases, "s")
    report("resume_memory", resumes, "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache-tokens", type=int, default=4096, help="cached before a release")
    options = parser.parse_args()

    import torch  # The import is late, so that the sink's process does without it.
    import transformers

    transformers.logging.disable_progress_bar()
    with Server(options.model, device="cpu") as server:
        folder = server.client().model_info().tokenizer_path
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
        print(f"{options.model}; median (range) of {options.rounds}")
        measure_release(server, model, options.rounds, options.cache_tokens)
        for dtype in (torch.bfloat16, torch.float32):
            measure_update(server, model.to(dtype), options.rounds)


if __name__ == "__main__":
    main()
