"""What a model will be once it is loaded, as far as its configuration tells."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .backend import LoadedModel
from .config import ServerConfig, StartupError
from .engine.runner import Capacity


@dataclass(frozen=True, slots=True, kw_only=True)
class Forecast:
    """The figures are one worker's, and none of them took a weight to find."""

    path: str
    facts: Mapping[str, str]  # These are the ready line's device, dtype and ops.
    context_length: int
    generates: bool
    takes_adapters: bool
    has_experts: bool = False
    images: str = "no"
    quantisation: str = "none"
    weight_bytes: int = 0  # This holds if the files have the type that config.json states.
    least_weight_bytes: int = 0  # This holds whatever the files have.
    loading_bytes: int = 0  # The weights take this much before they are packed, if that is more.
    peak_bytes: int = 0  # The host has this much in use while the model loads.
    token_bytes: int | None = None  # None means that only a load can tell.
    state_bytes: int = 0
    free_bytes: int | None = None  # This errs on the high side, and None means unknown.
    advice: str = ""  # This says how the weights could take less.
    # This sizes the cache as if so many more bytes were in use. It returns None if it cannot.
    size_pool: Callable[[int], Capacity | None] = lambda _: None

    def check(self, config: ServerConfig, weight_bytes: int) -> Capacity | None:
        """Refuse a model that would not start with such weights, or else size its cache."""
        if self.free_bytes is not None and self.loading_bytes > self.free_bytes:
            raise StartupError(self._shortage(1, self.loading_bytes, " while they load"))
        if self.free_bytes is not None and weight_bytes * config.workers > self.free_bytes:
            raise StartupError(self._shortage(config.workers, weight_bytes))
        if config.lora_paths and not self.takes_adapters:
            entry = config.lora_paths[0]
            raise StartupError(f"--lora-paths {entry!r}: only real causal models take adapters")
        if config.experts_flag and not (self.has_experts and self.generates):
            raise StartupError(f"{config.experts_flag} needs a mixture of experts that generates")
        # A start measures again after the load, so for now it assumes the best.
        capacity = self.size_pool(weight_bytes if config.dry_run else 0)
        refuse_conflicts(config, self.generates, capacity)
        return capacity

    def _shortage(self, workers: int, weight_bytes: int, when: str = "") -> str:
        assert self.free_bytes is not None
        needed = in_units(weight_bytes * workers) + f" for {workers} workers" * (workers > 1) + when
        fitting = self.free_bytes // weight_bytes
        remedies = (f"--workers {fitting}" if fitting else "", self.advice, "a smaller model")
        return (
            f"the model does not fit: its weights take {needed}, but {self.facts['device']} has "
            f"{in_units(self.free_bytes)} free; try {', or '.join(filter(None, remedies))}"
        )


@dataclass(frozen=True, slots=True)
class Loader:
    """The way that was chosen to run a checkpoint. `load` takes its folder and the tokenizer's."""

    load: Callable[[Path, Path], LoadedModel]
    forecast: Callable[[], Forecast]


def refuse_conflicts(config: ServerConfig, generates: bool, capacity: Capacity | None) -> None:
    """Refuse the flags that a model cannot honour. Without a capacity its cache is not judged."""
    if config.is_disaggregated and not generates:
        raise StartupError("--disaggregation-mode needs a model that generates")
    if capacity is None:
        return
    can, subject = capacity.abilities, "cannot work with a model that has recurrent state"
    if config.speculative_algorithm and not can.rolls_back:
        raise StartupError(f"--speculative-algorithm {subject}, which cannot forget a wrong draft")
    for flag, is_set in (
        ("--disaggregation-mode", config.is_disaggregated),
        ("--hicache-storage-backend", config.hicache_storage_backend),
    ):
        if is_set and not can.resumes_at_pages:
            raise StartupError(f"{flag} {subject}, which pages do not hold")


def in_units(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} bytes"
