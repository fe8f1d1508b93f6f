"""The samples that hold no pages, in the order in which they will get some."""

from collections import OrderedDict

from .job import Job, Sample


class WaitingLine:
    """Keeps its totals as it changes, since they are read at every step."""

    def __init__(self) -> None:
        self.retracted = 0  # Samples that have run before.
        self.uncached_tokens = 0  # As the cache stood when each joined.
        self._samples: OrderedDict[Sample, tuple[int, bool]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def first(self) -> Sample:
        return next(iter(self._samples))

    def add(self, sample: Sample, cached_tokens: int, *, retracted: bool) -> None:
        """A retracted sample goes to the front."""
        uncached = len(sample) - cached_tokens
        self._samples[sample] = (uncached, retracted)
        self._samples.move_to_end(sample, last=not retracted)
        self.uncached_tokens += uncached
        self.retracted += retracted

    def remove(self, sample: Sample) -> None:
        uncached, retracted = self._samples.pop(sample)
        self.uncached_tokens -= uncached
        self.retracted -= retracted

    def remove_job(self, job: Job) -> None:
        for sample in job.samples.values():
            if sample in self._samples:
                self.remove(sample)
