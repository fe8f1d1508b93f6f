"""SubscribeKvEvents, whose messages SGLang and vLLM share."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NamedTuple

from sglang_scheduler.proto.sglang import common_pb2 as pb

from ....engine.events import Removed, Stored
from ....worker.engine_client import SHUTTING_DOWN
from ....worker.errors import CallError, ErrorKind
from ....worker.telemetry.cache_feed import Batch
from ....worker.worker import Worker

_LOAD_CHECK_S = 0.1
_LOAD_REPEAT_S = 1.0


class Labels(NamedTuple):
    """The fields that an engine gives each of its events, to say where the blocks are."""

    stored: pb.KvBlocksStored
    removed: pb.KvBlocksRemoved


_UNLABELLED = Labels(pb.KvBlocksStored(), pb.KvBlocksRemoved())


class KvEvents:
    """Serves all of a worker's subscribers, and numbers the load samples that it sends them."""

    def __init__(self, worker: Worker, *, resumes: bool, labels: Labels = _UNLABELLED) -> None:
        """Unless it `resumes`, a subscriber hears only of what happens after it came."""
        self._worker, self._resumes, self._labels = worker, resumes, labels
        self._samples = itertools.count(1)

    async def subscribe(
        self, message: pb.SubscribeKvEventsRequest
    ) -> AsyncGenerator[pb.KvEventBatch, None]:
        feed, applied = self._worker.cache_feed, message.start_sequence_number
        number = applied + 1 if applied else 0  # 0 also means that nothing has been applied.
        number = number if self._resumes else feed.next_number
        if applied and not (self._resumes and feed.can_resume_after(applied)):
            problem = f"cannot resume after {applied}; forget every block and subscribe from 0"
            raise CallError(ErrorKind.OUT_OF_RANGE, f"start_sequence_number: {problem}")
        wants_load, event_ids = message.load_records_before_first_batch, itertools.count(1)
        sent_load, sent_at = None, 0.0
        while not feed.is_closed:
            load, now = self._worker.load().engine, time.time()
            if batches := feed.read(number):
                for batch in batches:
                    yield self._encode(batch, event_ids)
                number = batches[-1].number + 1
            elif wants_load and now - sent_at > (_LOAD_CHECK_S, _LOAD_REPEAT_S)[load == sent_load]:
                reply = self._encode(Batch(max(number - 1, 0), now, ()), event_ids)
                reply.load.load_only = True
                sent_load, sent_at = load, now
                yield reply
            else:
                await feed.wait(_LOAD_CHECK_S if wants_load else None)
        raise CallError(ErrorKind.UNAVAILABLE, SHUTTING_DOWN)

    def _encode(self, batch: Batch, event_ids: Iterator[int]) -> pb.KvEventBatch:
        reply = pb.KvEventBatch(
            sequence_number=batch.number, timestamp=batch.timestamp, dp_rank=0, load=self._load()
        )
        if batch.snapshot:
            reply.snapshot.index, reply.snapshot.count, reply.snapshot.blocks = batch.snapshot

        def add_event(**data: Any) -> pb.KvCacheEvent:
            return reply.events.add(event_id=0 if batch.snapshot else next(event_ids), **data)

        for previous, change in itertools.pairwise([None, *batch.changes]):
            if isinstance(change, Stored):
                if not (isinstance(previous, Stored) and previous.block_hash == change.parent_hash):
                    _open_run(add_event(stored=self._labels.stored).stored, change)
                _add_block(reply.events[-1].stored, change)
            elif isinstance(change, Removed):
                if not isinstance(previous, Removed):
                    add_event(removed=self._labels.removed)
                reply.events[-1].removed.block_hashes.append(change.block_hash)
            else:
                add_event().cleared.SetInParent()
        return reply

    def _load(self) -> pb.EngineLoad:
        report = self._worker.load()
        load = report.engine
        return pb.EngineLoad(
            running_requests=load.running,
            waiting_requests=load.waiting,
            waiting_uncached_tokens=load.waiting_tokens,
            token_usage=report.token_usage,
            gen_throughput=report.tokens_per_s,
            max_running_requests=load.limits.max_running,
            sample=next(self._samples),
            cache_hit_rate=load.cache_hit_rate,
            num_used_tokens=load.used_tokens,
            max_total_num_tokens=report.capacity.tokens,
        )


def _open_run(run: pb.KvBlocksStored, first: Stored) -> None:
    if first.parent_hash is not None:
        run.parent_block_hash = first.parent_hash
    if first.key.adapter:
        run.lora_name = first.key.adapter[0]
    if first.key.salt:
        run.cache_salt = first.key.salt


def _add_block(run: pb.KvBlocksStored, change: Stored) -> None:
    tokens, adapter, salt, inserts = change.key
    block = run.blocks.add(block_hash=change.block_hash, token_ids=tokens, block_size=len(tokens))
    for text in filter(None, (*(adapter or ()), salt)):
        block.extra_keys.add(text=text)
    for digest, offset in inserts:
        block.extra_keys.add(multimodal=pb.KvMultimodalKey(identifier=digest, offset=offset))
