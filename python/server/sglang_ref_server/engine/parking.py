"""The jobs that are not computed for now, because their readers are behind."""

from collections import OrderedDict

from .job import Job, Sample


class ParkedJobs:
    """The planner's parked jobs. Their samples keep their pages until others need them."""

    def __init__(self) -> None:
        self.sample_count = 0
        self.with_pages: OrderedDict[Sample, None] = OrderedDict()  # The oldest comes first.
        self._jobs: set[Job] = set()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        self._jobs.add(job)
        self.sample_count += len(job.samples)
        self.with_pages |= {each: None for each in job.samples.values() if each.table.page_ids}

    def remove(self, job: Job) -> bool:
        """Return whether the job was here."""
        if job not in self._jobs:
            return False
        self._jobs.remove(job)
        self.sample_count -= len(job.samples)
        for sample in job.samples.values():
            self.with_pages.pop(sample, None)
        return True
