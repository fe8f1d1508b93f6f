"""What SGLang's calls for pauses, memory, adapters and profiles mean, whatever their transport."""

from collections.abc import Awaitable, Callable, Sequence

from ..worker import checks
from ..worker.worker import Worker

PAUSE_MODES = ("abort", "in_place", "retract")
PAUSED, CONTINUED = "generation is paused", "generation goes on"
UNSERVED_PROFILE_FIELDS = (
    "profile_id",
    "profile_prefix",
    "profile_stages",
    "merge_profiles",
    "detailed_annotations",
)
_TAGS = ("weights", "kv_cache", "cuda_graph")


async def move_memory(move: Callable[..., Awaitable[None]], tags: Sequence[str]) -> None:
    """No tag means all. Our graphs go with the memory that they read, so their tag adds nothing."""
    given = {checks.one_of("tags", tag, _TAGS) for tag in set(tags)} or _TAGS
    if "weights" in given or "kv_cache" in given:
        await move(weights="weights" in given, kv_cache="kv_cache" in given)


async def load_adapter(worker: Worker, *, lora_id: str, name: str, path: str, pinned: bool) -> None:
    checks.name("lora_name", name)
    await worker.adapter_loader.from_folder(
        lora_id=lora_id or name, name=name, path=path, pinned=pinned
    )


def adapter_paths(worker: Worker) -> dict[str, str]:
    return {slot.adapter.name: slot.path for slot in worker.adapters}
