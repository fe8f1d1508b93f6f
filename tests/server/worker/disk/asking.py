"""A worker with a tier on disk, and requests that tell where their prompts were found."""

import contextlib

from tests.support.workers import bare_worker, generate, read

LONG = tuple(range(40, 110))  # This is four pages and a part of one.
OTHER = tuple(range(120, 240))


@contextlib.asynccontextmanager
async def with_disk(folder, model="sim", **flags):
    flags = {"hicache_storage_backend": "file", "allowed_path": (str(folder),), **flags}
    async with bare_worker(model, **flags) as worker:
        await worker.disk.follow_flags()
        yield worker


async def ask(worker, prompt=LONG, request_id="r", **given):
    """Returns the tokens with their logprobs, and how many came from the pool and the disk."""
    replies = await read(generate(worker, request_id, prompt, logprobs=True, **given))
    outputs = {each.index: list(each.output) for each in replies if each.output is not None}
    update = replies[-1].update
    stored = update.stored_tokens or 0
    return outputs, (update.cached_tokens - stored, stored)


async def ask_after_flush(worker, *arguments, **given):
    assert await worker.flush_cache(0)
    return await ask(worker, *arguments, **given)
