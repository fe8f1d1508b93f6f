"""Every Generate and Embed call passes through here, whatever its protocol."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial

from grpc import StatusCode

from sglang_scheduler.script import Rule

from ...engine.events import Update
from ...rpc.listener import Listener
from ...rpc.service import Caller, caller
from ...rpc.sockets import drop_connection
from ..deployment import Deployment
from ..errors import CallError, invalid, quote
from ..generation.framing import Replies, Reply, StreamFormat
from ..generation.pending import PendingRequest, Run
from .call import Cut, ScriptedCall
from .journal import CallInfo, Entry, Journal
from .rules import Script


class Interceptor:
    def __init__(self, deployment: Deployment, listener: Listener) -> None:
        self._deployment, self._listener = deployment, listener
        self.script, self.journal = Script(deployment), Journal()
        self.performances: dict[str, ScriptedCall] = {}  # By request id.
        self._is_watched = deployment.config.enable_admin or bool(deployment.config.script)

    async def follow(self, script: Script) -> None:
        self.script = script
        await self._listener.set_health(not script.is_unhealthy)

    async def clear(self) -> None:
        self.journal.changed.set()
        self.journal = Journal()  # Calls under way end in the old one.
        await self.follow(Script(self._deployment))

    def release_stalls(self) -> int:
        stalled = [each for each in self.performances.values() if each.is_stalled]
        for performance in stalled:
            performance.release()
        return len(stalled)

    def abort(self, request_id: str) -> bool:
        if performance := self.performances.get(request_id):
            performance.abort()
        return performance is not None

    def replies(
        self,
        arrival: CallInfo,
        decode: Callable[[], PendingRequest],
        run: Run,
        habits: StreamFormat,
    ) -> AsyncGenerator[Reply, None]:
        if self._is_watched:
            return self._watched(arrival, decode, run, Replies(habits))
        return _plain(decode, run, Replies(habits))

    async def pool(
        self, arrival: CallInfo, decode: Callable[[], PendingRequest], run: Run
    ) -> Update:
        """For a request that does not generate. Its update holds its vector."""
        async with contextlib.aclosing(self.replies(arrival, decode, run, StreamFormat())) as found:
            updates = [reply.update async for reply in found]
        if not (updates and updates[0].vectors):
            raise CallError(StatusCode.ABORTED, "the request was aborted")
        return updates[0]

    async def _watched(
        self, arrival: CallInfo, decode: Callable[[], PendingRequest], run: Run, replies: Replies
    ) -> AsyncGenerator[Reply, None]:
        journal, who, cue = self.journal, caller(), self.script.cue_for(arrival)
        entry = journal.add(arrival, who.data, who.headers(), cue.place if cue else None)
        request_id, performance = arrival.request_id, None
        try:
            if cue is not None and cue.rule.unhealthy:
                await self.follow(self.script)
            order = decode()
            if request_id in self.performances:
                raise invalid("request_id", f"{quote(request_id)} is already running")
            if cue is not None:
                drop = partial(drop_connection, who.address(), self._listener.port)
                performance = ScriptedCall(cue, partial(journal.stall, entry), drop)
                self.performances[request_id] = performance
                run = partial(performance.updates, run=run)
            account = _Account(journal, entry, cue.rule if cue else None, order.request.n)
            async with contextlib.aclosing(run(order)) as updates:
                async for update in updates:
                    entry.output_tokens += len(update.tokens)
                    for reply in replies.of(update):
                        for each in account.of(reply):
                            yield each
        except Cut:
            journal.end(entry, "fault")
        except BaseException as error:
            _record_end(journal, entry, error, who, bool(performance and performance.is_ending))
            raise
        finally:
            if performance is not None:
                del self.performances[request_id]


async def _plain(
    decode: Callable[[], PendingRequest], run: Run, replies: Replies
) -> AsyncGenerator[Reply, None]:
    async with contextlib.aclosing(run(decode())) as updates:
        async for update in updates:
            for reply in replies.of(update):
                yield reply


class _Account:
    """Adds a rule's wrong indexes, and ends the entry before the caller sees the last reply."""

    def __init__(self, journal: Journal, entry: Entry, rule: Rule | None, samples: int) -> None:
        self._journal, self._entry, self._unfinished = journal, entry, samples
        self._unknown, self._repeated = (
            (rule.unknown_index, rule.repeat_index) if rule else (None, None)
        )
        self._is_broken = self._is_aborted = False

    def of(self, reply: Reply) -> list[Reply]:
        replies, finish = [reply], reply.update.finish
        if self._unknown is not None:
            replies.insert(0, replace(reply, index=self._unknown))
            self._unknown = None
        if finish is not None and reply.output is not None:
            replies += [reply] * (reply.update.index == self._repeated)
            self._is_aborted |= finish.reason == "abort"
            self._unfinished -= 1
        self._is_broken |= len(replies) > 1
        if not self._unfinished:
            self._journal.end(
                self._entry,
                "aborted" if self._is_aborted else "fault" if self._is_broken else "finished",
            )
        return replies


def _record_end(
    journal: Journal, entry: Entry, error: BaseException, who: Caller, is_scripted: bool
) -> None:
    message = error.message if isinstance(error, CallError) else ""
    if is_scripted or isinstance(error, Exception):
        journal.end(entry, "fault" if is_scripted else "error", message)
    else:
        journal.end(entry, "deadline" if who.is_out_of_time() else "cancelled")
