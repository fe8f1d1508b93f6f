"""Sizes the pool that a real server of the model would have. sim allocates none of it."""

from ...config import ServerConfig, StartupError
from ...engine.runner import RECURRENT, CacheAbilities, Capacity
from ...forecast import in_units
from ..runner import STATE_BYTES
from .cache_sizes import CacheSizes

_USUAL_MEMORY_GB = 64
_MOST = 2**31 - 1  # The protocols count tokens in 32 bits.


def size_pool(config: ServerConfig, cache: CacheSizes, context_length: int) -> Capacity:
    """Without --sim-memory-gb nothing is refused, and the pool holds at least one whole context."""
    is_bounded, page_size = config.sim_memory_gb is not None, config.page_size
    memory = int((config.sim_memory_gb or _USUAL_MEMORY_GB) * (1 << 30))
    slots = 0
    if cache.state_bytes or config.sim_recurrent:
        # As in this server's own pool, the states get half of the memory if there is KV too.
        share = memory // 2 if cache.token_bytes else memory
        affordable = share // cache.state_bytes if cache.state_bytes else _MOST
        slots = config.max_mamba_cache_size or min(max(affordable, 1), _MOST)
    left = memory - slots * cache.state_bytes
    if is_bounded and left < 0:
        needed = in_units(slots * cache.state_bytes)
        raise StartupError(f"--sim-memory-gb is too little: the recurrent states take {needed}")

    most_usable = config.max_running_requests * (context_length + page_size)
    fitting = left // cache.token_bytes if cache.token_bytes else most_usable
    if not is_bounded:
        fitting = max(fitting, context_length + page_size)
    tokens = config.max_total_tokens or min(fitting, _MOST)
    if is_bounded and cache.token_bytes and tokens > fitting:
        raise StartupError(f"--max-total-tokens is {tokens}, but --sim-memory-gb holds {fitting}")
    if tokens < page_size:
        flag = "--max-total-tokens" if config.max_total_tokens else "--sim-memory-gb"
        raise StartupError(f"{flag} gives {tokens} tokens, less than one page of {page_size}")
    return Capacity(
        page_count=tokens // page_size,
        page_size=page_size,
        whole_prompts=not any(cache),
        token_bytes=STATE_BYTES,
        simulated_token_bytes=cache.token_bytes,
        abilities=RECURRENT if slots else CacheAbilities(),
        state_slots=slots,
        state_bytes=cache.state_bytes,
    )
