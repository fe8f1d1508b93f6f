"""The asyncio client for trainers and tests: of our admin service, or of an engine's own calls."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sglang_scheduler._calls import journal, transfers
from sglang_scheduler._calls.controller import Controller
from sglang_scheduler._calls.journal import LAST_LOOK_TIMEOUT_S, WAIT_TIMEOUT_S
from sglang_scheduler._calls.server_profile import ServerProfile
from sglang_scheduler._input.tensors import Safetensors
from sglang_scheduler._input.training import GROUP_TIMEOUT_S, Group
from sglang_scheduler._io.aio import AsyncConnection
from sglang_scheduler._transport import QUERY_TIMEOUT_S, Endpoint
from sglang_scheduler._wire import admin, training
from sglang_scheduler.errors import ServerError
from sglang_scheduler.journal import Call, CallState
from sglang_scheduler.options import Tls
from sglang_scheduler.script import Rule
from sglang_scheduler.training import PauseMode, Settings, State, Tensors, Weight

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncJournal:
    """A worker's latest calls, in order of arrival."""

    def __init__(self, connection: AsyncConnection) -> None:
        self._io = connection

    async def read(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> list[Call]:
        """Return the calls as they stand, open ones included."""
        return await self._io.call(admin.read_journal(), timeout_s)

    async def wait_for(
        self, count: int, state: CallState = "ended", *, timeout_s: float | None = WAIT_TIMEOUT_S
    ) -> list[Call]:
        """Wait until at least `count` calls have "ended", have "arrived" or are "stalled".

        Return all that are in that state, or raise `JournalTimeoutError`.
        """
        try:
            return await self._io.run(journal.wait(count, state), timeout_s)
        except ServerError as error:
            routine = journal.last_look(error, count, state)
            return await self._io.run(routine, LAST_LOOK_TIMEOUT_S)


class AsyncAdminClient:
    """`AdminClient` for asyncio. It belongs to the event loop that first uses it."""

    def __init__(
        self,
        address: str,
        *,
        tls: bool | Tls = False,
        api_key: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        endpoint = Endpoint(
            address, tls, metadata, max_retries=0, api_key=api_key, shares_socket=False
        )
        profile = ServerProfile(None, endpoint.protocol)
        self._io, self._controller = AsyncConnection(endpoint, profile), Controller(profile)
        self.journal = AsyncJournal(self._io)

    async def script(self, *rules: Rule, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Replace the rules, and start their counts again. With none, the worker behaves."""
        if error := await self._io.call(admin.set_script(rules), timeout_s):
            await self._io.call(admin.set_script([]), timeout_s)
            raise error

    async def release_stalls(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> int:
        """Let the calls that are stalled now go on, and return their number."""
        return await self._io.call(admin.release_stalls(), timeout_s)

    async def reset(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Abort every call, and empty the script, the journal and the prefix cache.

        It undoes `pause`, `release_memory` and `set_state`. Weights and adapters stay.
        """
        await self._io.call(admin.reset(), timeout_s)

    async def update_weights(
        self,
        tensors: Tensors | Safetensors,
        *,
        version: str | None = None,
        timeout_s: float | None = None,
    ) -> str:
        """Replace some or all weights between two steps, and return their version.

        `tensors` is `model.state_dict()`, (name, tensor) pairs, or safetensors bytes. Tensors are
        read one at a time, so leave them unchanged until this returns. Without `version` the
        server counts.
        """
        return await self._io.run(transfers.update(tensors, version), timeout_s)

    async def update_weights_from_folder(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | None = None,
        timeout_s: float | None = None,
    ) -> str:
        """Like `update_weights`, from a checkpoint within the server's `--allowed-path`."""
        return await self._io.run(self._controller.update_from_folder(path, version), timeout_s)

    async def update_weights_from_urls(
        self,
        urls: str | Sequence[str],
        *,
        version: str | None = None,
        timeout_s: float | None = None,
    ) -> str:
        """Like `update_weights`, from safetensors files. It needs `--allow-remote-weights`."""
        return await self._io.call(training.update_from_urls(urls, version), timeout_s)

    async def init_weights_group(
        self,
        master_address: str,
        master_port: int,
        *,
        join: Callable[[], object] | None = None,
        rank: int = 1,
        world_size: int = 2,
        group_name: str = "",
        group_timeout_s: float = GROUP_TIMEOUT_S,
        backend: str | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Have the server join a torch.distributed group as `rank`, and wait until all ranks have.

        `join` is called meanwhile, in a thread, to join as rank 0. `group_timeout_s` is how
        long the server waits for the others, and later for each broadcast. Without `backend`, our
        server takes the one for its device, and SGLang takes "nccl".
        """
        group = Group(
            master_address=master_address,
            master_port=master_port,
            rank=rank,
            world_size=world_size,
            name=group_name,
            timeout_s=group_timeout_s,
            backend=backend,
        )
        await self._io.run(self._controller.init_group(group, join), timeout_s)

    async def update_weights_from_group(
        self,
        tensors: Tensors,
        *,
        broadcast: Callable[[Any], object] | None = None,
        group_name: str = "",
        version: str | None = None,
        timeout_s: float | None = None,
    ) -> str:
        """Like `update_weights`, but the values go by broadcast from rank 0.

        `broadcast` is called meanwhile with each tensor, in a thread. Without it, something
        else must broadcast them in this order.
        """
        return await self._io.run(
            self._controller.update_from_group(tensors, broadcast, group_name, version), timeout_s
        )

    async def destroy_weights_group(
        self, group_name: str = "", *, timeout_s: float | None = QUERY_TIMEOUT_S
    ) -> None:
        """Have the server leave a group."""
        await self._io.run(self._controller.destroy_group(group_name), timeout_s)

    async def get_weight(self, name: str, *, timeout_s: float | None = None) -> Weight:
        """Return a weight by its Hugging Face name, in the type that the server holds it in."""
        return await self._io.run(transfers.get_weight(name), timeout_s)

    async def weights_checksum(self, *, timeout_s: float | None = None) -> str:
        """Return a SHA-256, in hex, that depends on all weights' values but not on their types."""
        return await self._io.call(training.checksum(), timeout_s)

    async def set_weight_version(
        self, version: str, *, timeout_s: float | None = QUERY_TIMEOUT_S
    ) -> str:
        """Rename the present weights, and return the name. The prefix cache stays."""
        return await self._io.run(self._controller.set_version(version), timeout_s)

    async def load_adapter(
        self,
        name: str,
        tensors: Tensors | Safetensors,
        config: object,
        *,
        pinned: bool = False,
        timeout_s: float | None = None,
    ) -> None:
        """Load a LoRA adapter whose `lora_id` is `name`, in place of any with that name.

        `tensors` is `peft.get_peft_model_state_dict(model)`. `config` is a `peft.LoraConfig`, or
        adapter_config.json as a mapping or as text.
        """
        await self._io.run(transfers.load_adapter(name, tensors, config, pinned), timeout_s)

    async def pause(self, mode: PauseMode, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Stop stepping. Open requests end ("abort"), lose their KV ("retract") or keep it."""
        await self._io.run(self._controller.pause(mode), timeout_s)

    async def resume(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Go on after `pause`."""
        await self._io.run(self._controller.resume(), timeout_s)

    async def abort_all(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """End every open request with "abort"."""
        await self._io.run(self._controller.abort_all(), timeout_s)

    async def release_memory(
        self, *, weights: bool = True, kv_cache: bool = True, timeout_s: float | None = None
    ) -> None:
        """Give memory back to the device. Until all is resumed, new requests are UNAVAILABLE."""
        await self._io.run(self._controller.release_memory(weights, kv_cache), timeout_s)

    async def resume_memory(
        self, *, weights: bool = True, kv_cache: bool = True, timeout_s: float | None = None
    ) -> None:
        """Take released memory again."""
        await self._io.run(self._controller.resume_memory(weights, kv_cache), timeout_s)

    async def start_expert_record(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Begin a new record of how many tokens each expert gets in each step."""
        await self._io.run(self._controller.start_expert_record(), timeout_s)

    async def stop_expert_record(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Add no more steps to that record."""
        await self._io.run(self._controller.stop_expert_record(), timeout_s)

    async def dump_expert_record(self, *, timeout_s: float | None = None) -> str | None:
        """Move the record to a file on the server. Return its path, which HTTP does not tell."""
        return await self._io.run(self._controller.dump_expert_record(), timeout_s)

    async def state(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> State:
        """Return the queues, pages and settings, as they are between two steps."""
        return await self._io.call(training.state(), timeout_s)

    async def set_state(
        self, *, timeout_s: float | None = QUERY_TIMEOUT_S, **settings: Unpack[Settings]
    ) -> State:
        """Change the settings that are given, and return the state after."""
        return await self._io.call(training.set_state(settings), timeout_s)

    async def close(self) -> None:
        """Disconnect. Calls in progress, and any later ones, fail with CANCELLED."""
        await self._io.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
