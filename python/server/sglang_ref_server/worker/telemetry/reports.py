"""A worker's load as plain values, for front ends and metrics to put under their own names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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
    delayed: int  # A rule keeps these open, and the engine does not count them.
    stalled: int  # A rule keeps these open too, but the engine counts their places.
    scripted_usage: float | None = None

    @property
    def running(self) -> int:
        return self.engine.running + self.delayed

    @property
    def waiting(self) -> int:
        return self.engine.waiting + self.preparing

    @property
    def token_usage(self) -> float:
        if self.scripted_usage is not None:
            return self.scripted_usage
        return self.engine.used_tokens / self.capacity.tokens

    @property
    def utilization(self) -> float:
        """The share in use of whichever is scarcer: the KV pool, or the places in a batch."""
        return max(self.token_usage, min(self.engine.running / self.engine.limits.max_running, 1))

    @property
    def active_requests(self) -> int:
        return self.open_requests + self.delayed + self.stalled

    def showing(self, figures: Mapping[str, float]) -> "LoadReport":
        """Return the report with a rule's figures, and with what follows from them."""
        report = replace(self, tokens_per_s=figures.get("tokens_per_s", self.tokens_per_s))
        engine = self.engine
        if "running" in figures:
            engine = replace(engine, running=int(figures["running"]))
            report = replace(report, delayed=0)
        if "waiting" in figures:
            engine = replace(engine, waiting=int(figures["waiting"]), retracted=0, parked=0)
            report = replace(report, preparing=0)
        if "running" in figures or "waiting" in figures:
            counted = engine.running + engine.waiting + report.preparing
            report = replace(report, open_requests=counted, stalled=0)
        if "waiting_tokens" in figures:
            engine = replace(engine, waiting_tokens=int(figures["waiting_tokens"]))
        if (usage := figures.get("token_usage")) is not None:
            engine = replace(engine, used_tokens=int(usage * self.capacity.tokens))
        return replace(report, engine=engine, scripted_usage=usage)


@dataclass(frozen=True, slots=True, kw_only=True)
class TransferReport:
    """The KV transfers of a prefill worker, which has rooms, or of a decode worker."""

    unclaimed_rooms: int
    claimed_rooms: int
    waiting_fetches: int
    running_fetches: int
    last_seconds: float
    last_bytes_per_s: float
