"""What other callers get beside one who abandons slow work, and what a burst of calls gets."""

import asyncio
import contextlib
import io
import itertools
import multiprocessing
import os
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sglang_ref_server.testing import Server
from sglang_scheduler import SchedulerClient, ServerError

PATIENCE_S = 0.7  # The impatient caller gives up after this long, and sends the next at once.
CALLS_OF_EACH_KIND = 2
ROUNDS = 20
ANSWER_TARGET_S, EXIT_TARGET_S = 1.0, 2.0
BURST, SHORT_QUEUE, BATCH = 4000, 1000, 256  # Each free place in the batch admits one more call.

# This makes the options of a request from a number. No cache has the result of a new number.
Options = Callable[[int], dict[str, Any]]


def person(number: int) -> dict[str, Any]:
    properties = {f"name{number}": {"type": "string"}, "age": {"type": "integer", "minimum": 0}}
    return {"type": "object", "properties": properties, "required": list(properties)}


ORDINARY: dict[str, Options] = {
    "a cached schema": lambda _: {"json_schema": person(0)},
    "a fresh regex": lambda number: {"regex": f"(yes|no) {number}"},
    "a fresh schema": lambda number: {"json_schema": person(number)},
    "a fresh schema that needs a child": lambda number: {
        "json_schema": {"allOf": [person(number), {"required": ["age"]}]}
    },
}


def slow_grammars() -> list[Options]:
    patterns = {f"^p{i}x.*$": {"type": "integer"} for i in range(15_000)}
    return [
        lambda number: {"regex": r"\pL" * 333_000 + str(number)},
        lambda number: {"regex": r"\pL" * 10_000 + str(number)},  # It is short, yet slow.
        lambda number: {"json_schema": {"patternProperties": patterns, "title": str(number)}},
        lambda number: {"ebnf": f'root ::= "{number}{"ab" * 499_000}" root?'},
    ]


def slow_images(folder: Path) -> Options:
    """Write a tiny LLaVA. Its slowest request has many files with as many pixels as are allowed."""
    from PIL import Image

    from sglang_ref_server.image_files import MOST_PIXELS
    from tests.support.foreign import write_vision

    write_vision("llava", folder)
    side, file = int(MOST_PIXELS**0.5), io.BytesIO()
    Image.new("RGB", (side, side), "teal").save(file, "PNG")
    count = 30  # The model's context has room for no more.
    return lambda _: {"prompt": "<image>" * count, "images": [file.getvalue()] * count}


def ask(client: SchedulerClient, options: dict[str, Any], timeout_s: float) -> None:
    client.generate(**{"prompt": "hi"} | options, max_new_tokens=8, timeout_s=timeout_s)


@contextlib.contextmanager
def impatient_caller(server: Server, kinds: list[Options]) -> Iterator[Counter[str]]:
    """Send and abandon requests inside the block. The counter then tells how they ended."""
    stop, numbers, ends = threading.Event(), itertools.count(), Counter[str]()

    def keep_sending(options: Options) -> list[str]:
        codes = []
        with server.client(max_retries=0) as client:
            while not stop.is_set():
                try:
                    ask(client, options(next(numbers)), PATIENCE_S)
                    codes.append("OK")
                except ServerError as error:
                    codes.append(error.code.name)
        return codes

    with ThreadPoolExecutor(len(kinds) * CALLS_OF_EACH_KIND) as pool:
        senders = [pool.submit(keep_sending, each) for each in kinds * CALLS_OF_EACH_KIND]
        try:
            yield ends
        finally:
            stop.set()
    ends.update(code for sender in senders for code in sender.result())


def answer_times(address: str, first_number: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in ORDINARY}
    numbers = itertools.count(first_number)
    with SchedulerClient(address, max_retries=0) as client:
        ask(client, {}, 60)  # This connects, and fetches the tokenizer.
        for _, (name, options) in itertools.product(range(ROUNDS), ORDINARY.items()):
            started = time.perf_counter()
            ask(client, options(next(numbers)), 60)
            times[name].append(time.perf_counter() - started)
    return times


def exit_time(server: Server) -> float:
    started = time.perf_counter()
    os.kill(server.pid, signal.SIGTERM)
    while server.is_running and time.perf_counter() - started < 60:
        time.sleep(0.005)
    return time.perf_counter() - started


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def beside(name: str, server: Server, kinds: list[Options]) -> None:
    # In this process, the ordinary caller would also wait for the impatient one's interpreter.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as ordinary:
        alone = ordinary.submit(answer_times, server.address, 1).result()
        with impatient_caller(server, kinds) as ends:
            time.sleep(2 * PATIENCE_S)
            crowded = ordinary.submit(answer_times, server.address, 1000).result()
    exit_s = exit_time(server)
    print(f"\n{name}; the slow calls ended as {dict(ends)}")
    print(f"{'ms':36}{'alone':>9}{'median':>9}{'longest':>9}")
    for kind, times in crowded.items():
        row = (statistics.median(alone[kind]), statistics.median(times), max(times))
        cells = "".join(f"{1000 * each:9.1f}" for each in row)
        print(f"{kind:36}{cells}  {verdict(max(times) < ANSWER_TARGET_S)}")
    print(f"{'SIGTERM to exit':54}{1000 * exit_s:9.1f}  {verdict(exit_s < EXIT_TARGET_S)}")


def abandoned() -> None:
    with Server() as server:
        beside("sim beside abandoned grammars", server, slow_grammars())
    with tempfile.TemporaryDirectory() as folder:
        kinds = [*slow_grammars(), slow_images(Path(folder))]
        with Server(folder, device="cpu", threads=1) as server:
            beside("A tiny LLaVA beside abandoned grammars and images", server, kinds)


async def burst_ends(server: Server) -> Counter[str]:
    """The engine is paused until all calls have arrived, so that they are open at the same time."""
    ends = Counter[str]()
    async with server.async_client(max_retries=0) as client:

        async def call() -> None:
            try:
                await client.generate([1, 2], max_new_tokens=8, timeout_s=120)
                ends["OK"] += 1
            except ServerError as error:
                ends[error.code.name] += 1

        await client.generate([1], max_new_tokens=1)
        server.admin.pause("in_place")
        calls = asyncio.gather(*(call() for _ in range(BURST)))
        while ends.total() + (await client.loads())[0].num_waiting_reqs < BURST:
            await asyncio.sleep(0.05)
        server.admin.resume()
        await calls
    return ends


def burst() -> None:
    print(f"\n{BURST:,} calls at once on sim")
    short = {"max_queued_requests": SHORT_QUEUE, "max_running_requests": BATCH}
    for room, flags in ((BURST, {}), (SHORT_QUEUE + BATCH, short)):
        with Server(log_level="error", **flags) as server:
            started = time.perf_counter()
            ends = asyncio.run(burst_ends(server))
            spent_s = time.perf_counter() - started
        is_met = ends == Counter(OK=room, RESOURCE_EXHAUSTED=BURST - room)
        queue = f"a queue of {SHORT_QUEUE:,}" if flags else "the default queue"
        print(f"{queue:20}{spent_s:6.1f} s  {dict(ends)}  {verdict(is_met)}")
