"""Uses the KV that came with a request, from a prefill worker or from the disk."""

from .job import Sample
from .runner import KvImport


def find_import(sample: Sample, epoch: int, token_bytes: int) -> KvImport | None:
    """Find the part that continues what the sample has, if it is of this epoch's weights."""
    imported, table = sample.job.request.imported_kv, sample.table
    if imported is None or not token_bytes or not imported.weights_epoch == table.epoch == epoch:
        return None
    if imported.cached_tokens is not None:
        sample.job.cached_tokens = imported.cached_tokens
    start, first = table.computed, imported.start
    end = min(sample.reusable_tokens, first + len(imported.data) // token_bytes)
    end = sample.job.request.conditioning.last_cut(end)
    if not first <= start < end:
        return None
    data = memoryview(imported.data)[(start - first) * token_bytes : (end - first) * token_bytes]
    return KvImport(table.page_ids, range(start, end), data)


def take_import(sample: Sample, found: KvImport) -> int:
    """Count those positions as computed, and return how many more tokens count as cached."""
    job, positions = sample.job, found.positions
    sample.table.computed = positions.stop
    is_stored = job.request.imported_kv and job.request.imported_kv.cached_tokens is None
    if not is_stored or job.stored_tokens:  # After a preemption, no position counts again.
        return 0
    counted = job.cached_tokens or 0
    job.stored_tokens = max(positions.stop - max(positions.start, counted), 0)
    job.cached_tokens = counted + job.stored_tokens
    return job.stored_tokens
