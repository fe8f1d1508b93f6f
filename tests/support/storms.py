"""Random requests and mishaps for a scheduler on the paper model."""

import dataclasses
import itertools
import random
from array import array
from dataclasses import replace

from sglang_ref_server.engine.cache.backlog import Backlog
from sglang_ref_server.engine.conditioning import Conditioning, Insert
from sglang_ref_server.engine.events import Cause, Fault
from sglang_ref_server.engine.load import Suspension
from sglang_ref_server.engine.request import Logprobs, PromptKv, Request, Sampling, Stopping
from sglang_ref_server.engine.runner import RECURRENT, CacheAbilities, Outcome
from tests.support.paper_model import VOCAB, Bench


def random_fields(rng, stems, max_length):
    prompt = rng.choice(stems)[: rng.randint(1, max_length - 1)]
    if rng.random() < 0.5:
        prompt[rng.randrange(len(prompt))] = rng.randrange(VOCAB)
    seed = rng.randrange(3)
    return {
        "prompt": prompt,
        "seed": seed,
        "n": rng.choice([1, 1, 2, 5]),
        "sampling": Sampling(temperature=rng.choice([0.0, 1.0])),
        "stopping": Stopping(
            max_new_tokens=rng.choice([None, 0, 1, 3, 12]),
            token_ids=frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 1]))),
        ),
        "logprobs": None if seed else Logprobs(),
        "priority": rng.choice([0, 0, 0, -1, 2]),
        "conditioning": Conditioning(cache_salt=rng.choice(["", "", "", "salt"])),
        "hidden_states": rng.random() < 0.15,
        "score_prompt_from": rng.choice([None, None, rng.randint(1, len(prompt))]),
        "stream_interval": rng.choice([None, 1, 3]),
    }


def with_images(fields, rng):
    """Add whole inserts, at few places and with few contents, so that prompts still share some."""
    inserts, places = [], [(1, 4), (4, 6), (7, 14), (15, 16), (18, 23)]
    for start, end in places:
        if end <= len(fields["prompt"]) and rng.random() < 0.9:
            values = array("f", [0] * (end - start - 1) + [rng.random() < 0.1])
            inserts.append(Insert.of(start, end, values, is_image=True, is_whole=True))
    return fields | {"conditioning": replace(fields["conditioning"], inserts=tuple(inserts))}


class PaperDisk:
    """A slower tier that has little room at a time, and loses pages at random."""

    def __init__(self, bench, rng):
        self.pages, self._rng, self._kv = {}, rng, bench.scheduler.kv
        self.backlog = Backlog(self._kv, bench.runner.read_pages, self)

    def room(self, epoch):
        return self._rng.choice([0, 2, 100, 100])

    def put(self, epoch, digests, data):
        size = len(data) // len(digests)
        for place, digest in enumerate(digests):
            page = data[place * size : (place + 1) * size]
            assert self.pages.setdefault(digest, page) == page

    def upset(self):
        if self._rng.random() < 0.05:
            self.backlog.save(3)
        if self.pages and self._rng.random() < 0.05:
            del self.pages[self._rng.choice(list(self.pages))]

    def load(self, fields):
        request = Request(request_id="", **fields)
        size, digest, pages = self._kv.page_size, b"", []
        for start in range(0, request.reusable_prompt - size + 1, size):
            key = request.conditioning.page_key(start, tuple(request.prompt[start : start + size]))
            pages.append(self.pages.get(digest := key.digest(digest)))
        request = replace(request, prompt=tuple(request.prompt))
        first = self.backlog.compare(request, list(map(bool, pages)))
        data = b"".join(itertools.takewhile(bool, pages[first:]))
        return PromptKv(data, None, self._kv.epoch, start=first * size) if data else None


def limited_cache(rng):
    """Mostly recurrent state in a few slots, and otherwise KV that lacks any of the abilities."""
    if rng.random() < 0.25:
        names = [field.name for field in dataclasses.fields(CacheAbilities)]
        return {"abilities": CacheAbilities(**{name: rng.random() < 0.5 for name in names})}
    return {
        "abilities": replace(RECURRENT, forks=rng.random() < 0.8),
        "state_slots": rng.choice([1, 2, 3, 5, 8, 40]),
        "token_bytes": rng.choice([0, 8]),
    }


def storm(seed, has_disk=False, is_limited=False, has_images=False, make_bench=Bench):
    """All that can befall a scheduler, at random, on a pool that fits few requests."""
    rng = random.Random(seed)
    page_size, page_count = rng.choice([1, 2, 4, 5]), rng.randint(4, 12)
    max_length = rng.randint(4, page_count * page_size)
    bench = make_bench(
        page_count,
        page_size,
        limited_cache(rng) if is_limited else None,
        max_length=max_length,
        max_running=rng.randint(1, 8),
        max_queued=rng.choice([2, 1000]),
        prefill_tokens_per_step=rng.choice([1, 3, 1000]),
        cache_prefixes=rng.random() < 0.8,
        draft_tokens=rng.choice([0, 2, 11]),
    )
    # Few different tokens, so that endings repeat and earn drafts.
    stems = [rng.choices(range(3), k=max_length) for _ in range(2)]
    sent, disk = {}, PaperDisk(bench, rng) if has_disk else None
    for _ in range(120):
        chance = rng.random()
        if chance < 0.25:
            fields = random_fields(rng, stems, max_length)
            fields = with_images(fields, rng) if has_images else fields
            sent[bench.add(**fields, imported_kv=disk and disk.load(fields))] = fields
        elif chance < 0.30 and sent:
            bench.scheduler.abort(rng.choice(list(sent)[-6:]))
        elif chance < 0.33:
            bench.scheduler.flush_cache()
        elif chance < 0.40 and sent:
            bench.scheduler.park(rng.choice(list(sent)[-6:]), rng.random() < 0.6)
        elif chance < 0.42:
            bench.scheduler.suspend(Suspension.PAUSED, retract=True)
            bench.scheduler.resume(Suspension.PAUSED)
        elif chance < 0.44:
            bench.scheduler.replace_weights(f"version {len(sent) % 2}", "")
        elif chance < 0.45 and bench.scheduler.can_step:
            plan, failed = bench.scheduler.plan(), Outcome([Fault(Cause.INTERNAL, "on purpose")])
            bench.scheduler.apply(
                plan, [rng.choice([each, failed]) for each in bench.runner.run(plan)]
            )
        elif chance < 0.50 and is_limited and bench.scheduler.can_step:
            plan = bench.scheduler.plan()
            bench.runner.spoil(plan)
            bench.scheduler.recompute(plan)
        elif bench.scheduler.can_step:
            bench.step()
        if disk:
            disk.upset()
        bench.scheduler.check_pages()
    for request in sent:
        bench.scheduler.park(request, False)
    bench.finish()
    return bench, sent, max_length
