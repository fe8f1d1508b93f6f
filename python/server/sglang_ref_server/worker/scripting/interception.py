"""What the interceptor does to one call's updates and replies."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from ...engine.events import Update
from ..calls import OpenCall
from ..context import CallContext, CallInfo
from ..engine_client import EngineClient
from ..errors import CallError
from ..generation.framing import Framer, Reply
from ..generation.pending import PendingRequest, Run
from .call import ScriptedCall
from .journal import Journal, Outcome
from .rules import ActiveRule


class Interception:
    """Leaves a call as it is."""

    def run(
        self, call: OpenCall, pending: PendingRequest, run: Run
    ) -> AsyncGenerator[Update, None]:
        return run(pending)

    def frame(self, update: Update, framer: Framer) -> Iterable[Reply]:
        return framer.replies(update)


class JournaledCall(Interception):
    """Keeps one call's journal entry, and makes the call follow its rule if it has one.

    It belongs to the event loop. The entry has ended before the caller sees the last reply, so a
    test may read the journal as soon as its call returns.
    """

    def __init__(
        self,
        journal: Journal,
        context: CallContext,
        info: CallInfo,
        active: ActiveRule | None,
        engine: EngineClient,
    ) -> None:
        self._journal, self._context = journal, context
        self._entry = journal.add(info, context.headers(), active.place if active else None)
        self._scripted: ScriptedCall | None = None
        self._unknown_index = self._repeat_index = None
        if active is not None:
            on_stall = partial(journal.stall, self._entry)
            self._scripted = ScriptedCall(active, engine, on_stall, context.drop_connection)
            self._unknown_index = active.rule.unknown_index
            self._repeat_index = active.rule.repeat_index
        self._unfinished = 0
        self._is_broken = self._is_aborted = False

    def run(
        self, call: OpenCall, pending: PendingRequest, run: Run
    ) -> AsyncGenerator[Update, None]:
        self._unfinished = pending.request.n
        if self._scripted is None:
            return run(pending)
        call.waits.append(self._scripted)
        return self._scripted.updates(pending, run)

    def frame(self, update: Update, framer: Framer) -> Iterable[Reply]:
        self._entry.output_tokens += len(update.tokens)
        replies = framer.replies(update)
        if update.finish is None and self._scripted is None:
            return replies
        return chain.from_iterable(map(self._with_wrong_indexes, replies))

    def record_cut(self) -> None:
        self._journal.end(self._entry, "fault")

    def record_failure(self, error: BaseException) -> None:
        outcome: Outcome
        if self._scripted is not None and self._scripted.is_ending:
            outcome = "fault"
        elif isinstance(error, Exception):
            outcome = "error"
        else:
            outcome = "deadline" if self._context.is_out_of_time() else "cancelled"
        message = error.message if isinstance(error, CallError) else ""
        self._journal.end(self._entry, outcome, message)

    def _with_wrong_indexes(self, reply: Reply) -> list[Reply]:
        """Add the replies that the rule asks for, and end the entry with the last sample."""
        replies, finish = [reply], reply.update.finish
        if self._unknown_index is not None:
            replies.insert(0, replace(reply, index=self._unknown_index))
            self._unknown_index = None
        if finish is not None and reply.output is not None:
            replies += [reply] * (reply.update.index == self._repeat_index)
            self._is_aborted |= finish.reason == "abort"
            self._unfinished -= 1
        self._is_broken |= len(replies) > 1
        if not self._unfinished:
            self._journal.end(
                self._entry,
                "aborted" if self._is_aborted else "fault" if self._is_broken else "finished",
            )
        return replies
