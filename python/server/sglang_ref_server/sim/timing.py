"""How long sim's steps take."""

import random
import time

from sglang_scheduler._timing_profile import Profile, Work, prompt_pairs

from ..config import ServerConfig
from ..engine.runner import StepPlan


class StepTimer:
    """Makes each step last as long as the profile or the flags say, on the engine's thread."""

    def __init__(self, config: ServerConfig) -> None:
        self._profile = config.step_times or Profile(
            base_ms=config.sim_decode_ms, prefill_base_ms=0, prompt_token_ms=config.sim_prefill_ms
        )
        self._chance = random.Random(config.random_seed or 0)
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
        profile = self._profile
        ms = profile.step_ms(_work(plan))
        if profile.jitter:  # The factor is always positive, and its mean is 1.
            sigma = profile.jitter * profile.share_of_jitter(ms)
            ms *= self._chance.lognormvariate(-(sigma**2) / 2, sigma)
        return ms / 1000


def _work(plan: StepPlan) -> Work:
    positions = plan.batch.positions
    decoded, attended = len(positions), sum(positions) + len(positions)
    prompts = prompt_tokens = pairs = 0
    for span in plan.others:
        attended += span.end
        if span.decodes:
            decoded += len(span.token_ids)
        else:
            prompts += 1
            prompt_tokens += len(span.token_ids)
            pairs += prompt_pairs(span.start, span.end)
    return Work(decoded, prompts, prompt_tokens, attended, pairs)
