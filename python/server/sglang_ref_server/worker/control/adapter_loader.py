"""Loading and unloading LoRA adapters while the worker serves."""

import json
from dataclasses import dataclass
from functools import partial

from ...backend import ADAPTER_FILES, InputError
from .. import checks, executors, limits
from ..adapters import Adapters, Slot
from ..deployment import Deployment
from ..errors import CallError, ErrorKind, Infeasible, backend_errors, invalid, quote
from . import uploads
from .paths import confine
from .staging import Staging, Turn

_NO_ADAPTERS = "only real causal models take adapters"


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterSettings:
    name: str
    config_json: str  # This is the text of PEFT's adapter_config.json.
    pinned: bool = False


class AdapterLoader:
    """Builds adapters beside the engine and registers them. It belongs to the event loop."""

    def __init__(self, adapters: Adapters, deployment: Deployment, staging: Staging) -> None:
        self._adapters, self._deployment, self._staging = adapters, deployment, staging

    async def from_folder(self, *, lora_id: str, name: str, path: str, pinned: bool) -> None:
        """Raises `Infeasible` if the folder, the model or the slots do not allow it."""
        checks.name("lora_id", lora_id)
        checks.count("lora_name", len(name), limits.NAME_CHARS, "characters")
        checks.count("lora_path", len(path), limits.PATH_CHARS, "characters")
        if (load := self._deployment.capabilities.load_adapter) is None:
            raise Infeasible(ErrorKind.WRONG_STATE, _NO_ADAPTERS)
        try:
            folder = confine(path, self._deployment.allowed_paths, ADAPTER_FILES)
            work = partial(load, name or lora_id, folder)
            pool = self._deployment.executors.weights
            adapter = await self._staging.run(lambda _: executors.run(pool, work))
            self._adapters.add(Slot(lora_id=lora_id, path=path, pinned=pinned, adapter=adapter))
        except InputError as error:
            raise Infeasible(ErrorKind.INVALID, str(error)) from None

    async def from_upload(self, upload: uploads.Upload[AdapterSettings]) -> None:
        """The new adapter replaces one of the same name."""
        if (build := self._deployment.capabilities.build_adapter) is None:
            raise CallError(ErrorKind.WRONG_STATE, _NO_ADAPTERS)

        async def load(turn: Turn) -> None:
            tensors, given = await uploads.receive(upload, uploads.within_adapter_limits(), turn)
            name = checks.name("name", given.name)
            work = partial(build, name, _parse_config(given.config_json), tensors)
            with backend_errors("data"):
                adapter = await executors.run_to_end(self._deployment.executors.weights, work)
                if (old := self._adapters.find(name)) is not None:
                    self._adapters.remove(old.lora_id)
                slot = Slot(lora_id=name, path="", pinned=given.pinned, adapter=adapter)
                self._adapters.add(slot)

        await self._staging.run(load)

    def unload(self, *, lora_id: str = "", name: str = "") -> None:
        """Either label will do. Raises `Infeasible` if they name no adapter, or different ones."""
        label = lora_id or name
        if (slot := self._adapters.find(label)) is None:
            raise Infeasible(ErrorKind.NOT_FOUND, f"no adapter {quote(label)} is loaded")
        if name not in ("", slot.adapter.name):
            problem = f"the adapter {quote(label)} is called {quote(slot.adapter.name)}"
            raise invalid("lora_name", problem, Infeasible)
        self._adapters.remove(slot.lora_id)


def _parse_config(text: str) -> dict[str, object]:
    checks.count("config_json", len(text), limits.CUSTOM_PARAMS_BYTES, "characters")
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError):
        raise invalid("config_json", "must be a JSON object") from None
