"""The samples that hold no pages, in the order in which they will get some."""

from collections import OrderedDict

from .job import Job, Sample


class WaitingLine:
    """Highest priority first. Keeps its totals as it changes, since every step reads them."""

    def __init__(self) -> None:
        self.retracted = 0  # Samples that have run before.
        self.uncached_tokens = 0  # As the cache stood when each joined.
        self._count = 0
        self._by_priority: dict[int, OrderedDict[Sample, tuple[int, bool]]] = {}

    def __len__(self) -> int:
        return self._count

    @property
    def first(self) -> Sample:
        return next(iter(self._by_priority[max(self._by_priority)]))

    def add(self, sample: Sample, cached_tokens: int, *, retracted: bool) -> None:
        """A retracted sample goes in front of its equals."""
        uncached = len(sample) - cached_tokens
        line = self._by_priority.setdefault(sample.priority, OrderedDict())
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
        self._count -= 1
        self.uncached_tokens -= uncached
        self.retracted -= retracted

    def remove_job(self, job: Job) -> None:
        for sample in job.samples.values():
            if sample in self._by_priority.get(sample.priority, ()):
                self.remove(sample)
