"""How long sim's steps take."""

import time

from ..config import ServerConfig
from ..engine.runner import StepPlan


class StepTimer:
    """Makes each step last as long as the flags say, on the engine's thread."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._began = self._ends_at = 0.0  # These are readings of `time.perf_counter`.

    def begin(self) -> None:
        self._began = time.perf_counter()

    def wait_out(self, plan: StepPlan) -> None:
        began, seconds = self._began, self._seconds(plan)
        if plan.is_ahead:
            # A device begins a queued step when the last one ends, and only one step is queued.
            began = max(self._ends_at, began - seconds)
        self._ends_at = began + seconds
        # Even a sleep of zero is useful, because it lets the event loop take the GIL.
        time.sleep(max(self._ends_at - time.perf_counter(), 0))

    def _seconds(self, plan: StepPlan) -> float:
        prompts = [len(span.token_ids) for span in plan.others if not span.decodes]
        prompt_tokens, spans = sum(prompts), len(plan.batch.tables) + len(plan.others)
        decoding_ms = self._config.sim_decode_ms * (len(prompts) < spans)
        return (prompt_tokens * self._config.sim_prefill_ms + decoding_ms) / 1000
