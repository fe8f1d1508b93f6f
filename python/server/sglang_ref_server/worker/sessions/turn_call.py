"""Makes a Generate call a turn: the history goes before its prompt, and its output is kept."""

import contextlib
from array import array
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from ...engine.events import Update
from ...engine.request import Request
from ..aborts import Aborts
from ..calls import OpenCall
from ..deployment import Deployment
from ..errors import invalid
from ..generation.framing import sample_id
from ..generation.params import GenerateParams
from ..generation.prompts import check_length
from .history import Turn
from .session import RunningTurn, refusal
from .sessions import Sessions


class TurnCall:
    """One call's dealings with its session. It belongs to the event loop.

    `watch` spans the call. Within it, `join` and then `enter` are steps of the request. Nothing
    is dropped or kept before `enter`, which is the last step, so a refused call leaves no trace.
    """

    def __init__(
        self, params: GenerateParams, sessions: Sessions, aborts: Aborts, deployment: Deployment
    ) -> None:
        assert params.turn is not None
        self._params, self._given = params, params.turn
        self._sessions, self._aborts, self._deployment = sessions, aborts, deployment
        self._session = sessions.find(params.turn.session_id)
        self._session.check(params.turn)
        if params.n != 1 and self._session.is_streaming and not self._session.is_fork(params.turn):
            raise invalid(params.field("n"), f"must be 1 in a streaming session, got {params.n}")
        self._call: OpenCall | None = None
        self._turn: Turn | None = None
        self._running: RunningTurn | None = None

    async def join(self, request: Request) -> Request:
        """Put the history before a prompt that is tokenized and has its images' vectors."""
        given, session = self._given, self._session
        if given.replaces and (running := session.find_running(given.parent_id)):
            self._aborts.abort_calls([running.call])
            await running.ended.wait()
        parent, kept = session.continuation(given)
        skipped = parent is not None and self._opens_with_bos(request)
        tokens, shift, params = request.prompt[skipped:], kept - skipped, self._params
        longest = params.semantics.longest_prompt(self._deployment)
        check_length(params.field("prompt"), end := kept + len(tokens), longest)
        own = request.conditioning.inserts
        own = tuple(replace(each, start=each.start + shift, end=each.end + shift) for each in own)
        self._turn = Turn(request.request_id, parent, kept, array("I", tokens), end, own)
        history, inserts = session.history(parent)
        if any(each.start < kept < each.end for each in inserts):
            raise refusal("offset", "it cuts through the tokens of an image or of input_embeds")
        inserts = (*(each for each in inserts if each.start < kept), *own)
        conditioning = replace(request.conditioning, inserts=inserts)
        return replace(request, prompt=history[:kept] + tokens, conditioning=conditioning)

    async def enter(self, request: Request) -> Request:
        given, session, turn = self._given, self._session, self._turn
        assert turn is not None
        if self._call is None or session.is_fork(given):  # A step may outlast its call.
            return request
        if session.continuation(given)[0] is not turn.parent:  # A grammar takes time to compile.
            raise refusal("rid", "another turn took the place of the one to continue")
        replaced = session.turns.descendants(turn.parent) if given.replaces else []
        self._sessions.check_room(session, turn, request.n, replaced)
        if given.replaces:
            self._aborts.abort_calls(session.replace_after(turn.parent))
        self._running = RunningTurn(turn, self._call, request.n)
        session.running.add(self._running)
        self._sessions.recount(session)
        return request

    async def watch(
        self, call: OpenCall, updates: AsyncGenerator[Update, None]
    ) -> AsyncGenerator[Update, None]:
        """Keep the turn before its last update goes out, so that the caller can continue at once.

        A turn that fails, or whose caller leaves, is forgotten: nobody knows where its output ends.
        """
        self._call = call
        outputs: defaultdict[int, array[int]] = defaultdict(partial(array, "I"))
        self._session.begin_call()
        try:
            async with contextlib.aclosing(updates):
                async for update in updates:
                    outputs[update.index].extend(token.token_id for token in update.tokens)
                    if update.finish is not None:
                        self._keep(update, outputs.pop(update.index))
                    yield update
        finally:
            self._call = None
            self._end()
            self._session.end_call()

    def _keep(self, last: Update, output: "array[int]") -> None:
        session, running, request = self._session, self._running, last.request
        assert last.finish is not None
        if running is None:
            return
        is_undone = session.is_streaming and last.finish.reason == "abort"
        if running in session.running and not is_undone:  # A replacement or a close takes it away.
            name = sample_id(request, last.index)
            session.turns.add(running.turn, name, output, is_shared=request.n > 1)
        running.samples_left -= 1
        if not running.samples_left:
            self._end()

    def _end(self) -> None:
        if (running := self._running) is not None:
            self._running = None
            running.ended.set()
            self._session.running.discard(running)
            self._sessions.recount(self._session)

    def _opens_with_bos(self, request: Request) -> bool:
        """A tokenizer may put BOS before each text, and a dialogue needs only the first."""
        tokenizer = self._deployment.tokenizer
        if tokenizer is None or self._deployment.config.skip_tokenizer_init:
            return False
        is_embedded = any(request.conditioning.inserts_within(0, 1))
        return request.prompt[:1] == (tokenizer.bos_token_id,) and not is_embedded
