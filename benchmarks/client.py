"""What a streamed message costs in the Python client, beside the raw stub.

A server in another process plays a canned stream, a token to a message. It is the slower end, so
the cost is this process's CPU time, over all its threads. The stub only collects ids and logprobs.
"""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import grpc

from sglang_scheduler import AsyncSchedulerClient, SchedulerClient
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang.sglang_scheduler_pb2_grpc import SglangSchedulerStub
from sglang_scheduler.text import Tokenizer

SERVICE = "sglang.grpc.scheduler.SglangScheduler"
TARGET_RATIO = 1.5
VOCAB_SIZE = 1000
PROMPT = [1, 2, 3]
MODES = ("sync", "async")


@functools.cache
def canned(count: int, logprobs: bool) -> list[bytes]:
    def fields(ids: list[int], so_far: int) -> dict:
        scores = {"token_ids": ids, "token_logprobs": [-0.5] * len(ids)} if logprobs else None
        return {"prompt_tokens": 3, "completion_tokens": so_far, "output_logprobs": scores}

    ids = [at % VOCAB_SIZE for at in range(count)]
    chunks = [{"chunk": {"token_ids": [i], **fields([i], at)}} for at, i in enumerate(ids, 1)]
    last = {"complete": {"output_ids": ids, "finish_reason": "length", **fields(ids, count)}}
    return [pb.GenerateResponse(**each).SerializeToString() for each in [*chunks, last]]


def serve(pipe) -> None:
    def generate(request, _):
        return iter(canned(request.sampling_params.max_new_tokens, request.return_logprob))

    method = grpc.unary_stream_rpc_method_handler(generate, pb.GenerateRequest.FromString)
    handler = grpc.method_handlers_generic_handler(SERVICE, {"Generate": method})
    server = grpc.server(ThreadPoolExecutor(1), handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    with contextlib.suppress(EOFError):
        pipe.recv()  # This returns or raises when the benchmark ends, for whatever reason.
    server.stop(None)


@contextlib.contextmanager
def canned_server():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,))
    process.start()
    theirs.close()
    try:
        yield f"127.0.0.1:{ours.recv()}"
    finally:
        ours.close()
        process.join()


def word_tokenizer() -> Tokenizer:
    vocab = {f"Ġword{i}": i for i in range(VOCAB_SIZE)}
    spec = {"model": {"type": "BPE", "vocab": vocab}, "decoder": {"type": "ByteLevel"}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(spec))
        return Tokenizer.load(folder)


def raw_request(count: int, logprobs: bool) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        tokenized={"input_ids": PROMPT},
        sampling_params={"max_new_tokens": count},
        return_logprob=logprobs,
        stream=True,
    )


class Readers:
    """Four ways to read a stream. Each returns how many tokens it read."""

    def __init__(self, stub, async_stub, client, async_client) -> None:
        self.stub, self.async_stub = stub, async_stub
        self.client, self.async_client = client, async_client

    async def sync_stub(self, count: int, logprobs: bool, _text: bool) -> int:
        ids, values = [], []
        for response in self.stub.Generate(raw_request(count, logprobs)):
            if response.HasField("chunk"):
                ids.extend(response.chunk.token_ids)
                if logprobs:
                    values.extend(response.chunk.output_logprobs.token_logprobs)
        return len(ids)

    async def aio_stub(self, count: int, logprobs: bool, _text: bool) -> int:
        ids, values = [], []
        async for response in self.async_stub.Generate(raw_request(count, logprobs)):
            if response.HasField("chunk"):
                ids.extend(response.chunk.token_ids)
                if logprobs:
                    values.extend(response.chunk.output_logprobs.token_logprobs)
        return len(ids)

    async def sync_client(self, count: int, logprobs: bool, text: bool) -> int:
        options = {"max_new_tokens": count, "logprobs": logprobs, "decode": text}
        with self.client.stream(PROMPT, **options) as events:
            for _ in events:
                pass
            return len(events.result().completions[0].token_ids)

    async def aio_client(self, count: int, logprobs: bool, text: bool) -> int:
        options = {"max_new_tokens": count, "logprobs": logprobs, "decode": text}
        async with self.async_client.stream(PROMPT, **options) as events:
            async for _ in events:
                pass
            return len((await events.result()).completions[0].token_ids)


async def cost_us(read, count: int, logprobs: bool, text: bool) -> float:
    start = time.process_time()
    received = await read(count, logprobs, text)
    spent_s = time.process_time() - start
    assert received == count
    return 1e6 * spent_s / count


async def compare(readers: Readers, messages: int, rounds: int) -> None:
    pairs = [(readers.sync_stub, readers.sync_client), (readers.aio_stub, readers.aio_client)]
    runs = {
        (mode, logprobs, way): (stub if way == "stub" else client, logprobs, way == "text")
        for mode, (stub, client) in zip(MODES, pairs, strict=True)
        for logprobs in (False, True)
        for way in ("ids", "stub", "text")
    }
    costs = {key: [] for key in runs}
    for read, *options in runs.values():
        await cost_us(read, 100, *options)  # This connects and warms up.
    for index in range(rounds):
        for key in reversed(runs) if index % 2 else runs:  # Alternating cancels drift.
            read, *options = runs[key]
            costs[key].append(await cost_us(read, messages, *options))

    print(f"CPU µs per message: medians of {rounds} rounds of {messages:,} messages")
    print(f"{'':24}{'stub':>8}{'client':>8}{'ratio':>8}  range (target: {TARGET_RATIO} at most)")
    for (mode, logprobs, way), ours in costs.items():
        if way != "stub":
            raw = costs[mode, logprobs, "stub"]
            ratios = [a / b for a, b in zip(ours, raw, strict=True)]
            name = f"{mode}, {way}" + ", logprobs" * logprobs
            print(
                f"{name:24}{statistics.median(raw):8.1f}{statistics.median(ours):8.1f}"
                f"{statistics.median(ratios):8.2f}  {min(ratios):.2f} to {max(ratios):.2f}"
            )


async def scale(readers: Readers, longest: int) -> None:
    print("\nOne stream: sync, text, logprobs")
    for count in (longest // 10, longest):
        each_us = await cost_us(readers.sync_client, count, True, True)
        print(f"{count:>9,} tokens {each_us * count / 1e6:7.2f} CPU s {each_us:7.1f} µs each")


async def measure(address: str, messages: int, rounds: int, longest: int) -> None:
    tokenizer = word_tokenizer()
    async with contextlib.AsyncExitStack() as stack:
        readers = Readers(
            SglangSchedulerStub(stack.enter_context(grpc.insecure_channel(address))),
            SglangSchedulerStub(
                await stack.enter_async_context(grpc.aio.insecure_channel(address))
            ),
            stack.enter_context(SchedulerClient(address, tokenizer=tokenizer)),
            await stack.enter_async_context(AsyncSchedulerClient(address, tokenizer=tokenizer)),
        )
        await compare(readers, messages, rounds)
        await scale(readers, longest)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--messages", type=click.IntRange(1), default=1000, help="In each compared stream.")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--longest", type=click.IntRange(10), default=100_000, help="Beside a tenth of it.")
def main(messages: int, rounds: int, longest: int) -> None:
    with canned_server() as address:
        asyncio.run(measure(address, messages, rounds, longest))


if __name__ == "__main__":
    main()
