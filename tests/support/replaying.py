"""The server of `--replay`, on a thread of this process."""

import asyncio
import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

from sglang_ref_server.config import ServerConfig
from sglang_ref_server.rpc.replay.serving import replaying


@contextlib.contextmanager
def replay(path, **flags):
    """Yields its `address` and `facts`, and `begin_drain`. `flags` are ServerConfig's fields."""
    defaults = {"model_path": "", "protocol": "", "port": 0, "enable_admin": True}
    config, started = ServerConfig(replay=str(path), **defaults | flags), Future()

    async def main():
        async with replaying([config]) as (server,):
            started.set_result((server, asyncio.get_running_loop()))
            await server.worker.stopping.wait()

    def soon(function):
        with contextlib.suppress(RuntimeError):  # It has stopped already.
            loop.call_soon_threadsafe(function)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, main())
        running.add_done_callback(lambda _: started.done() or started.set_result(None))
        server, loop = started.result() or running.result()
        player = server.worker
        try:
            yield SimpleNamespace(
                address=server.address,
                facts=server.facts,
                begin_drain=lambda: soon(player.stopping.set),
            )
        finally:
            soon(lambda: (player.stopping.set(), player.cut_drain_short()))
            running.result()
