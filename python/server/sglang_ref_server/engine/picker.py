"""Says how each token of a sample's output is to be chosen."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .constraint_state import ConstraintState
from .draws import Draws
from .request import Request
from .runner import Pick


class Picker:
    """Makes the picks of one sample, on the engine's thread.

    A draw depends only on the seed, the sample's index and the position, so batching and
    preemption do not change it. A pick shares `counts` and the output with the sample.
    """

    def __init__(
        self, request: Request, index: int, output: Sequence[int], constraint: ConstraintState
    ) -> None:
        self._request, self._constraint = request, constraint
        key = (
            ((request.seed + index) % 2**64, 0)
            if request.consecutive_seeds
            else (request.seed, index)
        )
        self.draws = Draws(*key) if request.sampling.temperature else None
        forced, processor = request.forced_outputs, request.processor
        self.forced_output = forced[index % len(forced)] if forced else ()
        self.counts: Counter[int] | None = Counter() if request.sampling.penalises else None
        self._process: Callable[[Any], Any] | None = None
        if processor:
            self._process = lambda logits: processor(logits, tuple(output))
        sampling = request.sampling
        alters = sampling.penalises or sampling.logit_bias or request.stopping.min_new_tokens
        narrows = sampling.truncates or sampling.greedy_in_batch or request.constraint or forced
        # If set, the temperature and a draw say all that a pick would.
        self.is_bare = not (alters or narrows or processor or request.logprobs)

    def pick(self, produced: int, draft: Sequence[int] = ()) -> Pick:
        """Describe the token that follows `produced` tokens of output, which end in `draft`."""
        request = self._request
        pick = Pick(len(request.prompt) + produced - 1, request.sampling, request.logprobs)
        if self.draws is not None:
            pick.uniform = self.draws[produced]
        if self.forced_output:
            pick.given = self.forced_output[produced]
        if self.counts is not None:
            pick.counts = self.counts + Counter(draft) if draft else self.counts
        if request.constraint or produced < request.stopping.min_new_tokens:
            pick.banned, pick.allowed = self._banned(produced), self._constraint.allowed
        pick.process = self._process
        return pick

    def _banned(self, produced: int) -> Collection[int]:
        stopping = self._request.stopping
        too_short = produced < stopping.min_new_tokens and not self._constraint.must_end
        if too_short and stopping.banned_before_min:
            return stopping.banned_before_min
        return stopping.banned_before_constraint if self._constraint.is_waiting else ()
