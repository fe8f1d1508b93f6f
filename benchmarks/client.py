"""What a streamed message costs in the Python client, beside the raw stub.

A server in another process plays a canned stream, a token to a message. It is the slower end, so
the cost is this process's CPU time, over all its threads. The stub only collects ids and logprobs.
A row with text has a text prompt where the service takes one, and so uses the server's text.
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

from benchmarks.canned_chats import MESSAGES, REPLIES, TOOLS, reply_tokenizer
from benchmarks.canned_streams import PROMPT, STREAMS, VOCAB_SIZE, Canned
from sglang_scheduler import AsyncSchedulerClient, SchedulerClient
from sglang_scheduler.text import Tokenizer

TARGET_RATIO = 1.5
PARSING_TARGET_RATIO = 1.25
MODES = ("sync", "async")


def serve(pipe, name: str) -> None:
    canned = STREAMS[name]

    @functools.cache
    def encoded(count: int, logprobs: bool) -> list[bytes]:
        return [message.SerializeToString() for message in canned.messages(count, logprobs)]

    service, _, method = canned.path[1:].partition("/")
    play = grpc.unary_stream_rpc_method_handler(
        lambda asked, _: iter(encoded(*asked)), canned.asked
    )
    handler = grpc.method_handlers_generic_handler(service, {method: play})
    server = grpc.server(ThreadPoolExecutor(1), handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    with contextlib.suppress(EOFError):
        pipe.recv()  # This returns or raises when the benchmark ends, for whatever reason.
    server.stop(None)


@contextlib.contextmanager
def canned_server(name: str):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, name))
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


class Readers:
    """Four ways to read a stream. Each returns how many tokens it read."""

    def __init__(self, canned: Canned, channel, async_channel, client, async_client) -> None:
        self.canned, self.channel, self.async_channel = canned, channel, async_channel
        self.client, self.async_client = client, async_client

    def prompt(self, text: bool) -> str | list[int]:
        return "word1 word2 word3" if text and self.canned.takes_text else PROMPT

    async def sync_stub(self, count: int, logprobs: bool, _text: bool) -> int:
        ids, values, collect = [], [] if logprobs else None, self.canned.collect
        for response in self.canned.call(self.channel, count, logprobs):
            collect(response, ids, values)
        return len(ids)

    async def aio_stub(self, count: int, logprobs: bool, _text: bool) -> int:
        ids, values, collect = [], [] if logprobs else None, self.canned.collect
        async for response in self.canned.call(self.async_channel, count, logprobs):
            collect(response, ids, values)
        return len(ids)

    async def sync_client(self, count: int, logprobs: bool, text: bool) -> int:
        options = {"max_new_tokens": count, "logprobs": logprobs, "decode": text}
        with self.client.stream(self.prompt(text), **options) as events:
            for _ in events:
                pass
            return len(events.result().completions[0].token_ids)

    async def aio_client(self, count: int, logprobs: bool, text: bool) -> int:
        options = {"max_new_tokens": count, "logprobs": logprobs, "decode": text}
        async with self.async_client.stream(self.prompt(text), **options) as events:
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
            name = f"{mode}, {way}" + ", logprobs" * logprobs
            print_row(f"{name:24}", costs[mode, logprobs, "stub"], ours)


def print_row(name: str, raw: list[float], ours: list[float]) -> None:
    ratios = [a / b for a, b in zip(ours, raw, strict=True)]
    print(
        f"{name}{statistics.median(raw):8.1f}{statistics.median(ours):8.1f}"
        f"{statistics.median(ratios):8.2f}  {min(ratios):.2f} to {max(ratios):.2f}"
    )


async def scale(readers: Readers, longest: int) -> None:
    print("\nOne stream: sync, text, logprobs")
    for count in (longest // 10, longest):
        each_us = await cost_us(readers.sync_client, count, True, True)
        print(f"{count:>9,} tokens {each_us * count / 1e6:7.2f} CPU s {each_us:7.1f} µs each")


def parsing(address: str, rounds: int) -> None:
    print(f"\nA chat beside the same text unparsed: sync, {VOCAB_SIZE:,} messages")
    print(
        f"{'':28}{'text':>8}{'chat':>8}{'ratio':>8}  range (target: {PARSING_TARGET_RATIO} at most)"
    )
    for name, (parser, first, last) in REPLIES.items():
        tokenizer = reply_tokenizer(first, last)
        with SchedulerClient(
            address, protocol=STREAMS["sglang"].protocol, tokenizer=tokenizer
        ) as client:
            text = functools.partial(client.stream, PROMPT, decode=True)
            chat = functools.partial(client.stream_chat, MESSAGES, tools=TOOLS, tool_parser=parser)
            costs = {text: [], chat: []}
            for index in range(rounds + 1):  # The first round connects and warms up.
                for start in reversed(costs) if index % 2 else costs:
                    began = time.process_time()
                    with start(max_new_tokens=VOCAB_SIZE) as events:
                        for _ in events:
                            pass
                        (reply,) = events.result().completions
                    costs[start].append(1e6 * (time.process_time() - began) / VOCAB_SIZE)
                    assert ("<t" in reply.text) == (start is text and "<t" in first)
        print_row(f"{name:28}", costs[text][1:], costs[chat][1:])


async def measure(name: str, address: str, messages: int, rounds: int, longest: int) -> None:
    options = {"protocol": STREAMS[name].protocol, "tokenizer": word_tokenizer()}
    async with contextlib.AsyncExitStack() as stack:
        readers = Readers(
            STREAMS[name],
            stack.enter_context(grpc.insecure_channel(address)),
            await stack.enter_async_context(grpc.aio.insecure_channel(address)),
            stack.enter_context(SchedulerClient(address, **options)),
            await stack.enter_async_context(AsyncSchedulerClient(address, **options)),
        )
        await compare(readers, messages, rounds)
        if name == "sglang":  # One service shows that the client's own work is linear.
            await scale(readers, longest)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--messages", type=click.IntRange(1), default=1000, help="In each compared stream.")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--longest", type=click.IntRange(10), default=100_000, help="Beside a tenth of it.")
@click.option(
    "--stream", "names", type=click.Choice(list(STREAMS)), multiple=True, default=list(STREAMS)
)
def main(names: list[str], messages: int, rounds: int, longest: int) -> None:
    for name in names:
        print(f"\n== {name}")
        with canned_server(name) as address:
            asyncio.run(measure(name, address, messages, rounds, longest))
            if name == "sglang":
                parsing(address, rounds)


if __name__ == "__main__":
    main()
