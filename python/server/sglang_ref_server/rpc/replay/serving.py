"""Listens for the workers of `--replay`, and drains them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from ...config import ServerConfig
from ...front_end.access import Access, read_access
from ...lifetime import DRAIN_TIMEOUT_S
from ..listener import Listener
from .player import Player
from .recording import Recording, load
from .routing import Router


@dataclass(frozen=True, slots=True)
class ReplayServer:
    """A player that is being served, and where."""

    worker: Player
    address: str
    facts: dict[str, str]


@contextlib.asynccontextmanager
async def replaying(configs: Sequence[ServerConfig]) -> AsyncIterator[list[ReplayServer]]:
    """Serve a worker for each config inside the block. Each plays the whole recording."""
    access, recording = read_access(configs[0]), load(configs[0])
    closers = [contextlib.AsyncExitStack() for _ in configs]
    try:
        pairs = zip(configs, closers, strict=True)
        yield [await _start(recording, access, *pair) for pair in pairs]
    finally:
        await asyncio.gather(*(closer.aclose() for closer in closers))


async def _start(
    recording: Recording, access: Access, config: ServerConfig, closer: contextlib.AsyncExitStack
) -> ReplayServer:
    """The closer undoes these steps in reverse: health goes first, and the port closes last."""
    listener = Listener(config.host, config.port, access)
    closer.push_async_callback(listener.close)
    player = Player(recording, config.replay_speed, keeps_journal=config.enable_admin)
    closer.push_async_callback(player.drain, DRAIN_TIMEOUT_S)
    router = Router(player, serves_admin=config.enable_admin)
    await router.start()
    closer.push_async_callback(router.stop_serving)
    await listener.start_with(router)
    facts = {
        "replay": str(config.replay),
        "calls": str(len(recording.calls)),
        "protocol": recording.protocol,
    }
    return ReplayServer(player, listener.address, facts)
