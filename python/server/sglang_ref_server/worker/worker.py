"""Everything that one worker can be asked to do."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeVar

from ..engine.events import Update
from ..engine.load import Load, SampledLoad
from ..engine.loop import Engine
from ..engine.scheduler import Scheduler
from . import checks
from .aborts import Aborts
from .adapters import Adapters
from .calls import OpenCalls
from .context import CallContext, CallInfo
from .control.adapter_loader import AdapterLoader
from .control.corpora import Corpora
from .control.expert_recording import ExpertRecording
from .control.pausing import Pausing
from .control.profiling import Profiling
from .control.settings import LiveSettings
from .control.staging import Staging
from .control.weights import WeightUpdater
from .deployment import Deployment
from .disaggregation.fetcher import KvTransport
from .disaggregation.roles import Disaggregation
from .disk.tier import DiskTier
from .drain import Drain
from .engine_client import EngineClient
from .errors import CallError, ErrorKind
from .generation.embedding import Embedding, prepare_embed
from .generation.framing import Framer, Reply, StreamFormat
from .generation.params import SGLANG, EmbedParams, GenerateParams, Semantics
from .generation.pending import PendingRequest
from .generation.requests import RequestBuilder
from .generation.transcript import TextFormat, Transcript
from .scripting.interceptor import Interceptor
from .sessions.sessions import Sessions
from .sessions.turn_call import TurnCall
from .telemetry.reports import LoadReport

Params = TypeVar("Params", GenerateParams, EmbedParams)


class Worker:
    """One engine, with the operations that front ends offer in their protocols.

    It belongs to the event loop. Its methods and parts take plain values, check them, and raise
    `CallError`. Every Generate and Embed call takes the same road, whatever its protocol.
    """

    def __init__(
        self,
        core: Engine,
        deployment: Deployment,
        adapters: Adapters,
        kv_transport: KvTransport,
        *,
        has_in_band_errors: bool,
    ) -> None:
        """`has_in_band_errors` tells whether the protocol can send an error inside a message."""
        self.deployment, self.adapters = deployment, adapters
        self._calls, self._drain = OpenCalls(), Drain()
        self._requests = RequestBuilder(deployment, adapters)
        self.engine = engine = EngineClient(core, self._calls, self._drain)
        self._aborts = Aborts(self._calls, engine)
        self.cache_feed = engine.cache_feed
        self.scripting = Interceptor(deployment, self._calls, engine, has_in_band_errors)
        staging = Staging(engine)
        self.weights = WeightUpdater(engine, deployment, staging)
        self.disk = disk = DiskTier(engine, deployment, self.weights)
        self.disaggregation = Disaggregation(
            engine, disk.run, deployment, self._drain, kv_transport
        )
        self.adapter_loader = AdapterLoader(adapters, deployment, staging)
        self.pausing = Pausing(engine, deployment, self.abort_all)
        self.settings = LiveSettings(engine)
        self.profiling = Profiling(engine, deployment)
        self.expert_recording = ExpertRecording(engine, deployment)
        self.sessions = Sessions(deployment)
        self.corpora = Corpora(engine, deployment)

    @property
    def stopping(self) -> asyncio.Event:
        """Setting this event makes the worker refuse new requests. A crash sets it too."""
        return self._drain.begun

    @property
    def open_requests(self) -> int:
        return self.engine.open_requests

    @property
    def crashed(self) -> bool:
        return self.engine.crashed

    def generate(
        self,
        context: CallContext,
        info: CallInfo,
        translate: Callable[[], GenerateParams],
        stream_format: StreamFormat,
        *,
        takes_streaks: bool = False,
    ) -> AsyncGenerator[Reply, None]:
        """Yield a request's replies. Closing the generator early aborts the request.

        `translate` runs after the call is journaled, so that a refusal of its own is journaled too.
        With `takes_streaks`, a reply may stand for several chunks: see `Reply.streak_counts`.
        """
        return self._replies(context, info, translate, self._prepare, stream_format, takes_streaks)

    async def generate_aside(self, context: CallContext, params: GenerateParams) -> list[Update]:
        """Run a request that a front end makes up. No rule applies to it, nor is it journaled."""
        pending = self._requests.prepare(params)
        with self._calls.open("", pending.request, context, is_unique=False) as call:
            async with contextlib.aclosing(self.engine.run(call, pending)) as updates:
                return [update async for update in updates]

    async def embed(
        self, context: CallContext, info: CallInfo, translate: Callable[[], EmbedParams]
    ) -> Embedding:
        prepare = partial(prepare_embed, self.deployment)
        replies = self._replies(context, info, translate, prepare, StreamFormat())
        async with contextlib.aclosing(replies):
            updates = [reply.update async for reply in replies]
        if not (updates and updates[0].vectors):
            raise CallError(ErrorKind.ABORTED, "the request was aborted")
        return Embedding.of(updates[0])

    async def abort(self, request_id: str, semantics: Semantics = SGLANG) -> bool:
        """Abort every call that this id reaches, and return whether there was one."""
        return await self._aborts.abort(request_id, semantics)

    async def abort_each(self, request_ids: Iterable[str], semantics: Semantics) -> None:
        await self._aborts.abort_each(request_ids, semantics)

    def abort_all(self) -> None:
        """The engine follows before any later command, so `settled_load` waits for the effect."""
        self.disaggregation.rendezvous.abort_all()
        self._aborts.abort_all()

    async def hang(self) -> NoReturn:
        """Leave a call unanswered until all calls are aborted, or the worker stops."""
        raise await self._aborts.hang()

    async def flush_cache(self, timeout_s: float) -> bool:
        """Empty the prefix cache once no request uses it, or return False after the timeout."""
        return await self.engine.flush_cache(
            checks.number("timeout_s", timeout_s, 0), self.disk.save
        )

    async def unhealthy_reason(self) -> str | None:
        """Return why the worker should get no requests, or None if it should."""
        if self.scripting.script.is_unhealthy:
            return "a script makes this worker unhealthy"
        return await self.engine.unhealthy_reason()

    def load(self) -> LoadReport:
        """Report the load without waiting for the engine. Any thread may call this."""
        return self._scripted_report(self.engine.load)

    def sample_load(self, interval_steps: int) -> Callable[[], LoadReport]:
        """Start to note the load now and then, and return a function that reports the last note."""
        sampled = self.engine.core.sampled_load = SampledLoad(self.engine.load, interval_steps)
        return lambda: self._scripted_report(sampled.load)

    async def settled_load(self) -> LoadReport:
        """Report the true load between two steps, after all earlier commands have taken effect."""
        return self._report(await self.engine.call(Scheduler.load))

    async def reset(self) -> None:
        """Return to the state at the start, but for the weights, the adapters and the disk."""
        await self.scripting.clear()
        self.abort_all()
        self._requests.reset_seeds()
        self.sessions.close_all()
        self.corpora.reset()
        self.weights.is_series_open = False
        await self.engine.call(Scheduler.reset)
        if self.engine.load.suspensions:
            await self.pausing.resume_memory(weights=True, kv_cache=True)
            await self.pausing.resume()
        await self.settings.reset()
        await self.expert_recording.reset()
        await self.disk.follow_flags()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, abort those that outlast the timeout, and stop the engine."""
        self.stopping.set()
        self.cache_feed.close()
        self.scripting.abort_stalls()  # They would only ever time out.
        if self.engine.load.suspensions:  # Paused requests would never finish.
            self.abort_all()
        if not await self._drain.wait(timeout_s):
            self.abort_all()
        await self.profiling.close()
        self.weights.leave_groups()
        await self.disk.close()
        await self.engine.stop()

    def cut_drain_short(self) -> None:
        self.abort_all()
        self._drain.cut_short()

    def _prepare(self, params: GenerateParams) -> PendingRequest:
        if params.turn is None:
            return self._requests.prepare(params)
        turn = TurnCall(params, self.sessions, self._aborts, self.deployment)
        pending = self._requests.prepare(params, turn.join).add_step(turn.enter)
        return replace(pending, watch=turn.watch)

    async def _replies(
        self,
        context: CallContext,
        info: CallInfo,
        translate: Callable[[], Params],
        prepare: Callable[[Params], PendingRequest],
        stream_format: StreamFormat,
        takes_streaks: bool = False,
    ) -> AsyncGenerator[Reply, None]:
        rule = await self.scripting.rule_for(context, info)
        with self.scripting.intercept(context, info, rule) as interception:
            await self.scripting.announce_health()
            pending = prepare(params := translate())
            framer = self._framer(stream_format, params.output_text)
            field, is_unique = params.field("request_id"), params.semantics.unique_ids
            with self._calls.open(field, pending.request, context, is_unique=is_unique) as call:
                # A call that may be muted stops at once, and text is told apart by token.
                is_plain = not (params.semantics.loses_calls or params.output_text)
                call.takes_streaks = takes_streaks and is_plain
                updates = interception.run(call, pending, partial(self.disaggregation.run, call))
                updates = pending.watch(call, updates) if pending.watch else updates
                updates = self._aborts.watch(call, updates, params.semantics)
                async with contextlib.aclosing(updates):
                    async for update in updates:
                        for reply in interception.frame(update, framer):
                            yield reply

    def _framer(self, stream_format: StreamFormat, text_format: TextFormat | None) -> Framer:
        if text_format is None:
            return Framer(stream_format)
        tokenizer = self.deployment.tokenizer
        assert tokenizer is not None, "a request for text is refused without a tokenizer"
        return Framer(stream_format, partial(Transcript, tokenizer, text_format))

    def _scripted_report(self, load: Load) -> LoadReport:
        report, figures = self._report(load), self.scripting.script.load
        return report.showing(figures) if figures else report

    def _report(self, load: Load) -> LoadReport:
        return LoadReport(
            engine=load,
            capacity=self.deployment.capacity,
            tokens_per_s=self.engine.core.tokens_per_s,
            open_requests=self.engine.open_requests,
            preparing=self.engine.preparing_requests,
            delayed=self.scripting.idle_calls(with_places=False),
            stalled=self.scripting.idle_calls(with_places=True),
        )
