"""The callers: seeded requests from a fixed menu, most of which meet some accident."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Iterator

import grpc

from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as rpc

from .http_calls import HttpCalls
from .replies import HANG_S, Code, Reply, Samples

HTTP_SHARE = 1 / 3
ADAPTERS = ("steady", "fickle")
# Each fate has a weight in the draw, and the statuses it may end in beside OK.
FATES = {
    "plain": (12, ()),
    "slow reader": (1, ()),
    "abort": (2, ()),
    "cancel": (1, (Code.CANCELLED,)),
    "disconnect": (1, (Code.CANCELLED,)),
    "deadline": (1, (Code.DEADLINE_EXCEEDED, Code.CANCELLED)),
    "bad request": (1, (Code.INVALID_ARGUMENT,)),
}
MISTAKES = (
    {"tokenized": {"input_ids": [10**6]}},
    {"tokenized": {"input_ids": [1] * 2000}},
    {"sampling_params": {"temperature": float("nan")}},
    {"sampling_params": {"regex": "("}},
)


def menu(size: int, adapters: tuple[str, ...]) -> list[pb.GenerateRequest]:
    """Make the requests. Their prompts share prefixes, so the cache is used as well as churned."""
    chance = random.Random(0)
    stems = [chance.choices(range(256), k=80) for _ in range(6)]
    return [
        pb.GenerateRequest(
            tokenized={"input_ids": [*chance.choice(stems)[: chance.randrange(80)], seed]},
            sampling_params={
                "temperature": chance.choice([0, 0.7, 1.2]),
                "top_k": chance.choice([0, 20]),
                "frequency_penalty": chance.choice([0, 0.5]),
                "n": chance.choice([1, 1, 1, 3]),
                "max_new_tokens": chance.randint(1, 40),
                "regex": chance.choice([None] * 5 + ["[a-z ]{5,30}"]),
                "custom_params": {"sampling_seed": seed},
            },
            lora_id=chance.choice(["", "", *adapters]),
            return_logprob=True,
            logprob_start_len=-1,
            stream=chance.random() < 0.8,
        )
        for seed in range(size)
    ]


class Traffic:
    """The callers of one server, which all run on one event loop.

    They compare each reply with that of the same request run alone, and add what is wrong to
    `faults`. They start new calls only while `is_open` is set.
    """

    def __init__(
        self, address: str, channel: grpc.aio.Channel, http: HttpCalls, *, has_weights: bool
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.is_open = asyncio.Event()
        self.stub = rpc.SglangSchedulerStub(channel)
        self.has_weights = has_weights
        self.weight_version = ""  # The last update that is known to have ended gave this.
        self.address, self._http = address, http
        self._menu = menu(48, ADAPTERS if has_weights else ())
        self._solo: dict[tuple[str, int], Samples] = {}
        self._ids = itertools.count()
        self._shortage_marks = 0  # This is odd while the server is short of memory.

    @contextlib.contextmanager
    def short_of_memory(self) -> Iterator[None]:
        """A call that overlaps this block may end in RESOURCE_EXHAUSTED."""
        self._shortage_marks += 1
        try:
            yield
        finally:
            self._shortage_marks += 1

    async def run_alone(self, weights: str) -> None:
        for place in range(len(self._menu)):
            await self.stub.FlushCache(common_pb2.FlushCacheRequest(timeout_s=5))
            reply = await self._call(self._request(place), "plain", random.Random())
            if reply.code is not Code.OK:
                raise SystemExit(f"a solo run failed: {reply.details}")
            self._solo[weights, place] = reply.samples

    async def keep_calling(self, chance: random.Random, stop: asyncio.Event) -> None:
        while await self.is_open.wait() and not stop.is_set():
            place = chance.randrange(len(self._menu))
            (fate,) = chance.choices(list(FATES), [weight for weight, _ in FATES.values()])
            request = self._request(place)
            if fate == "bad request":
                request.MergeFrom(pb.GenerateRequest(**chance.choice(MISTAKES)))
            marks = self._shortage_marks
            if chance.random() < HTTP_SHARE:
                # HTTP names only the versions that drew tokens, and not those of the prompt.
                at_start = self.weight_version
                reply = await self._http.call(request, fate, _soon_s(chance))
                reply.versions = list(dict.fromkeys([at_start, *reply.versions]))
                self.counts["requests over HTTP"] += 1
            else:
                reply = await self._call(request, fate, chance)
            self.counts.update(["requests", fate])
            met_shortage = marks % 2 or marks != self._shortage_marks
            if met_shortage and reply.code is Code.RESOURCE_EXHAUSTED:
                self.counts["refused for lack of memory"] += 1
                continue
            self.counts["tokens"] += sum(map(len, reply.samples.values()))
            if fault := self._fault(request, fate, reply) or self._difference(place, reply):
                self.faults.append(f"request {request.request_id} ({fate}, menu {place}): {fault}")

    def _request(self, place: int) -> pb.GenerateRequest:
        request = pb.GenerateRequest(request_id=str(next(self._ids)))
        request.MergeFrom(self._menu[place])
        return request

    async def _call(self, request: pb.GenerateRequest, fate: str, chance: random.Random) -> Reply:
        stub, soon_s = self.stub, _soon_s(chance)
        if fate == "disconnect":
            own = grpc.aio.insecure_channel(self.address, [("grpc.use_local_subchannel_pool", 1)])
            stub = rpc.SglangSchedulerStub(own)
        call = stub.Generate(request, timeout=soon_s if fate == "deadline" else HANG_S)
        reading = asyncio.create_task(_read(call, pause_s=0.05 * (fate == "slow reader")))
        if fate in ("abort", "cancel", "disconnect"):
            await asyncio.wait([reading], timeout=soon_s)
        if fate == "abort":
            await self.stub.Abort(pb.AbortRequest(request_id=request.request_id))
        elif fate == "cancel":
            call.cancel()
        elif fate == "disconnect":
            await own.close()
        return await reading

    def _fault(self, request: pb.GenerateRequest, fate: str, reply: Reply) -> str | None:
        indexes = sorted(index for index, _ in reply.endings)
        if len(set(indexes)) < len(indexes):
            return f"a sample ended twice: {reply.endings}"
        if reply.code is not Code.OK:
            lost_adapter = request.lora_id == "fickle" and reply.details.startswith("lora_")
            is_due = lost_adapter or reply.code in FATES[fate][1]
            return None if is_due else f"{reply.code.name}: {reply.details}"
        if fate == "bad request":
            # An abort of everything may come before a request's grammar is compiled.
            return None if {why for _, why in reply.endings} == {"abort"} else "it was accepted"
        if indexes != list(range(request.sampling_params.n)):
            return f"it ended with {reply.endings}"
        ids = {index: [id_ for id_, _ in sample] for index, sample in reply.samples.items()}
        if request.stream and any(reply.streamed[index] != ids[index] for index in ids):
            return "its chunks differ from its completes"
        return None

    def _difference(self, place: int, reply: Reply) -> str | None:
        if reply.code is not Code.OK or (self.has_weights and len(reply.versions) != 1):
            return None
        weights = reply.versions[0][:1] if self.has_weights else "a"
        for index, reason in reply.endings:
            if reason != "abort":
                self.counts["samples compared with solo runs"] += 1
                if reply.samples[index] != self._solo[weights, place][index]:
                    return f"sample {index} differs from its solo run on {reply.versions}"
        return None


def _soon_s(chance: random.Random) -> float:
    return chance.choice([0.002, 0.05, 1.0]) * chance.random()


async def _read(call: grpc.aio.UnaryStreamCall, pause_s: float) -> Reply:
    reply = Reply()
    # A call that is cancelled on this side raises CancelledError in its reader.
    with contextlib.suppress(grpc.RpcError, asyncio.CancelledError):
        while (message := await call.read()) is not grpc.aio.EOF:
            if message.HasField("chunk"):
                reply.streamed[message.chunk.index] += message.chunk.token_ids
            else:
                done = message.complete
                pairs = zip(done.output_ids, done.output_logprobs.token_logprobs, strict=True)
                reply.samples[done.index] = list(pairs)
                reply.endings.append((done.index, done.finish_reason))
            if pause_s:
                await asyncio.sleep(pause_s)
    reply.code, reply.details = await call.code(), await call.details()
    trailers = dict(tuple(await call.trailing_metadata() or ()))
    reply.versions = trailers.get("weight-versions", "").split(",")
    return reply
