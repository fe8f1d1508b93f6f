"""A worker's load as plain values, for front ends and metrics to put under their own names."""

from dataclasses import dataclass

from ...engine.load import Load
from ...engine.runner import Capacity


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadReport:
    """The engine's load, with the calls that the engine does not know of."""

    engine: Load
    capacity: Capacity
    tokens_per_s: float
    open_requests: int  # These are being prepared, or are in the engine.
    preparing: int  # These wait for a grammar, images or KV.
    delayed: int  # A rule keeps these open while the engine has no work for them.

    @property
    def running(self) -> int:
        return self.engine.running + self.delayed

    @property
    def waiting(self) -> int:
        return self.engine.waiting + self.preparing

    @property
    def token_usage(self) -> float:
        return self.engine.used_tokens / self.capacity.tokens

    @property
    def utilization(self) -> float:
        """The share in use of whichever is scarcer: the KV pool, or the places in a batch."""
        return max(self.token_usage, self.engine.running / self.engine.limits.max_running)


@dataclass(frozen=True, slots=True, kw_only=True)
class TransferReport:
    """The KV transfers of a prefill worker, which has rooms, or of a decode worker."""

    unclaimed_rooms: int
    claimed_rooms: int
    waiting_fetches: int
    running_fetches: int
    last_seconds: float
    last_bytes_per_s: float
