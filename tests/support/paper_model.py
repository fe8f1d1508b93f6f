"""A runner without a model, for driving the scheduler step by step.

Its "KV" for a position is a hash of the tokens so far, read back through the page table. A page
that is stale, shared by mistake or not copied therefore changes the tokens that come out. With
state slots, so does a slot that does not hold the hash of exactly the tokens before a span.
"""

from array import array
from dataclasses import replace

from sglang_ref_server.engine.events import Decoded, Failure, Token, Update
from sglang_ref_server.engine.load import Limits
from sglang_ref_server.engine.request import Logprobs, Request, Stopping
from sglang_ref_server.engine.runner import Capacity, Outcome
from sglang_ref_server.engine.scheduler import Scheduler

VOCAB = 7


def token_after(states, pick):
    draw = hash((*states, pick.uniform))
    # Often a cycle, so that some drafts are right.
    token_id = draw % VOCAB if draw % 11 < 5 else len(states) % 2
    logprob = None if pick.logprobs is None else -(draw % 1000) / 100
    return Token(token_id if pick.given is None else pick.given, logprob)


class PaperRunner:
    def __init__(self, page_count, page_size, **capacity):
        capacity = {"token_bytes": 8} | capacity
        self.capacity = Capacity(page_count=page_count, page_size=page_size, **capacity)
        self.slots = [None] * self.capacity.state_slots
        self.pages = [[None] * page_size for _ in range(page_count)]
        self.computed_tokens = 0
        self._editions = {}

    def run(self, plan):
        size = self.capacity.page_size
        for source, target in plan.page_copies:
            self.pages[target] = list(self.pages[source])
        for source, target in plan.state_copies:
            self.slots[target] = self.slots[source]
        for page_ids, positions, data in plan.kv_imports:
            for position, state in zip(positions, data.cast("q"), strict=True):
                self.pages[page_ids[position // size]][position % size] = state
        results = []
        for span in plan.spans:
            if span.pages_edition is not None:
                known = self._editions.get(span.pages_edition, [])
                assert span.page_ids[: len(known)] == known, "pages changed within an edition"
                self._editions[span.pages_edition] = list(span.page_ids)
            salt = len(span.conditioning.cache_salt)
            states = [self.pages[span.page_ids[p // size]][p % size] for p in range(span.start)]
            if self.slots and span.start:
                states[-1] ^= states[-1] != self.slots[span.state_slot]
            inputs = list(span.token_ids)
            for insert in span.conditioning.inserts_within(span.start, span.end):
                if insert.is_whole:  # Each of its tokens sees all of it.
                    assert span.start <= insert.start < insert.end <= span.end, "an image was cut"
                    for position in range(insert.start, insert.end):
                        inputs[position - span.start] = hash(tuple(insert.values))
            for position, token_id in enumerate(inputs, span.start):
                states.append(hash((states[-1] if states else 0, token_id, salt)))
                self.pages[span.page_ids[position // size]][position % size] = states[-1]
            if self.slots:
                self.slots[span.state_slot] = states[-1]
            self.computed_tokens += len(span.token_ids)
            tokens = [token_after(states[: pick.position + 1], pick) for pick in span.picks]
            vectors = array("f", [state % 1000 for state in states[span.vectors_from :]])
            results.append(Outcome(tokens, None if span.vectors_from is None else vectors))
        if self.capacity.is_asynchronous:
            plan.meanwhile()
        return results

    def spoil(self, plan):
        """Leave rubbish wherever the step would have written, as one that fails midway may."""
        size = self.capacity.page_size
        for _, target in plan.page_copies:
            self.pages[target] = [0] * size
        for _, target in plan.state_copies:
            self.slots[target] = 0
        for span in plan.spans:
            for position in range(span.start, span.end):
                self.pages[span.page_ids[position // size]][position % size] = 0
            if self.slots:
                self.slots[span.state_slot] = 0

    def read_pages(self, page_ids):
        return array(
            "q", [state for page_id in page_ids for state in self.pages[page_id]]
        ).tobytes()


class Bench:
    """A scheduler, its runner, and every event so far."""

    def __init__(self, page_count=64, page_size=4, capacity=None, **limits):
        self.runner = PaperRunner(page_count, page_size, **capacity or {})
        defaults = {
            "max_length": page_count * page_size,
            "max_running": 16,
            "max_queued": 1000,
            "prefill_tokens_per_step": 1000,
        }
        self.scheduler = Scheduler(self.runner.capacity, Limits(**defaults | limits), None)
        self.events, self.quiet_tokens, self._last_updates = [], 0, {}

    def add(self, prompt, new_tokens=4, **fields):
        defaults = {"request_id": "", "seed": 0, "stopping": Stopping(max_new_tokens=new_tokens)}
        defaults["logprobs"] = Logprobs()  # They show a wrong page more surely than the tokens do.
        request = Request(prompt=tuple(prompt), **defaults | fields)
        self.scheduler.add(request)
        return request

    def step(self):
        plan = self.scheduler.plan()
        assert plan.spans, "a step made no progress"
        self.scheduler.apply(plan, self.runner.run(plan))
        self.scheduler.check_pages()
        return plan

    def finish(self):
        while not self.scheduler.idle:
            self.step()

    def of(self, request):
        """List a request's updates and its failure. `Decoded` gives the updates it stands for."""
        for event in self.scheduler.take_events():
            if isinstance(event, Decoded):
                self.quiet_tokens += len(event.token_ids)
                rows = zip(event.requests, event.indexes, event.token_ids, strict=True)
                for owner, index, token_id in rows:
                    last, tokens = self._last_updates[owner, index], (Token(token_id),)
                    assert last.tokens
                    self.events.append(replace(last, tokens=tokens, prompt_scores=(), vectors=()))
            elif isinstance(event, Update | Failure):
                self.events.append(event)
            if isinstance(event, Update):
                self._last_updates[event.request, event.index] = event
        return [event for event in self.events if event.request is request]

    def output(self, request, index=0):
        updates = [update for update in self.of(request) if update.index == index]
        return [token for update in updates for token in update.tokens]
