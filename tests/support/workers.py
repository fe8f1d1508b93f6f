"""A `Worker` with no front end and no socket, for tests of its own logic."""

import asyncio
import contextlib
import functools
import json

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.config import ServerConfig
from sglang_ref_server.worker.context import CallInfo, Prompt
from sglang_ref_server.worker.errors import CallError
from sglang_ref_server.worker.generation.framing import StreamFormat
from sglang_ref_server.worker.generation.params import GenerateParams
from sglang_ref_server.worker.worker import Worker

PROMPT = tuple(range(40, 60))
ENDLESS = {"max_new_tokens": None}


def in_event_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(asyncio.wait_for(test(*arguments, **options), 60))

    return run


class Context:
    """What a front end knows of its caller."""

    def __init__(self, is_late=False):
        self.weight_versions, self.was_dropped, self._is_late = [], False, is_late

    def headers(self):
        return {"trace": "t"}

    def is_out_of_time(self):
        return self._is_late

    def drop_connection(self):
        self.was_dropped = True


@contextlib.asynccontextmanager
async def bare_worker(model="sim", transport=None, has_in_band_errors=True, **flags):
    config = ServerConfig(model_path=model, device="cpu", **flags)
    parts = Assembler(config).build(config)
    worker = Worker(*parts, transport, has_in_band_errors=has_in_band_errors)
    try:
        yield worker
    finally:
        worker.abort_all()
        await worker.drain(0)


@contextlib.asynccontextmanager
async def scripted(*rules, **flags):
    async with bare_worker(enable_admin=True, **flags) as worker:
        await worker.scripting.set_rules(rules)
        yield worker


async def journal(worker, ended=0, stalled=0):
    return await worker.scripting.read_journal(arrived=0, ended=ended, stalled=stalled)


def call_info(operation, request_id, prompt):
    given = Prompt(text=prompt) if isinstance(prompt, str) else Prompt(prompt)
    data = json.dumps(given).encode()
    return CallInfo(operation=operation, request_id=request_id, prompt=given, data=data, read=_read)


def _read(data):
    return Prompt(*json.loads(data)), data.decode()


def generate(worker, request_id="r", prompt=PROMPT, context=None, **given):
    """Returns the generator of a greedy, streamed request's replies. It starts when first read."""
    defaults = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True, "stream": True}
    params = GenerateParams(request_id=request_id, prompt=prompt, **defaults | given)
    info = call_info("Generate", request_id, prompt)
    return worker.generate(context or Context(), info, lambda: params, StreamFormat())


async def read(replies):
    return [reply async for reply in replies]


def start(worker, *arguments, **given):
    """Returns a task that reads a request's replies to the end."""
    return asyncio.create_task(read(generate(worker, *arguments, **given)))


def outcomes(replies):
    """Returns each complete's finish reason and token ids, by index."""
    return {
        reply.index: (reply.update.finish.reason, [token.token_id for token in reply.output])
        for reply in replies
        if reply.output is not None
    }


def chunks(replies):
    return [(r.index, [token.token_id for token in r.tokens]) for r in replies if r.output is None]


async def failure(awaitable):
    try:
        await awaitable
    except CallError as error:
        return error
    raise AssertionError("the call did not fail")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)
