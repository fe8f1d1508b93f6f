"""The samples that have no pages, in the order in which they will get some."""

import bisect
from collections import OrderedDict

from .job import Job, Sample


class WaitingLine:
    """The planner's queue, with the highest priority first and then the oldest.

    It keeps its totals up to date as it changes, since every step reads them.
    """

    def __init__(self) -> None:
        self.retracted = 0  # This many of the samples have run before.
        self.uncached_tokens = 0  # Each sample counts as the cache stood when it joined.
        self._count = 0
        self._by_priority: dict[int, OrderedDict[Sample, tuple[int, bool]]] = {}
        self._priorities: list[int] = []  # These are the keys above, in rising order.

    def __len__(self) -> int:
        return self._count

    @property
    def first(self) -> Sample:
        return next(iter(self._by_priority[self._priorities[-1]]))

    def add(self, sample: Sample, cached_tokens: int, *, retracted: bool) -> None:
        """Queue a sample. A retracted one goes in front of the others of its priority."""
        uncached = len(sample) - cached_tokens
        if (line := self._by_priority.get(sample.priority)) is None:
            line = self._by_priority[sample.priority] = OrderedDict()
            bisect.insort(self._priorities, sample.priority)
        line[sample] = (uncached, retracted)
        line.move_to_end(sample, last=not retracted)
        self._count += 1
        self.uncached_tokens += uncached
        self.retracted += retracted

    def remove(self, sample: Sample) -> None:
        line = self._by_priority[sample.priority]
        uncached, retracted = line.pop(sample)
        if not line:
            del self._by_priority[sample.priority]
            del self._priorities[bisect.bisect_left(self._priorities, sample.priority)]
        self._count -= 1
        self.uncached_tokens -= uncached
        self.retracted -= retracted

    def remove_job(self, job: Job) -> int:
        """Return how many of the job's samples were here."""
        line = self._by_priority.get(job.request.priority, ())
        found = [sample for sample in job.samples.values() if sample in line]
        for sample in found:
            self.remove(sample)
        return len(found)
