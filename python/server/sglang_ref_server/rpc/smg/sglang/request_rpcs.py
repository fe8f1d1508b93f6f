"""The RPCs that make the engine work."""

import contextlib
import logging
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from google.protobuf.message import Message

from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....engine.events import Update
from ....worker import limits
from ....worker.errors import CallError, ErrorKind, Infeasible, as_call_error, quote
from ....worker.generation.framing import Reply
from ....worker.generation.params import EmbedParams, GenerateParams
from ....worker.worker import Worker
from ...caller import Caller
from ..shared.call_info import call_info
from ..shared.serialiser import Serialiser
from . import failures, unchecked
from .dialects import Dialect
from .embed import decode_embed, encode_embed
from .requests import decode_generate
from .responses import encode
from .translate import Translator

_log = logging.getLogger(__name__)
_CERTAIN = 1e30  # No logit outweighs this bias.


class RequestRpcs:
    """Generate and Embed take the revision's own message, since the journal shows that one."""

    def __init__(self, worker: Worker, dialect: Dialect, translator: Translator) -> None:
        self._worker, self._dialect, self._translator = worker, dialect, translator

    async def generate(
        self, message: Any, caller: Caller
    ) -> AsyncGenerator[Message | list[bytes], None]:
        dialect, translator, deployment = self._dialect, self._translator, self._worker.deployment
        reply_type = translator.rpcs["Generate"][1]
        unfinished = set(range(min(max(message.sampling_params.n, 1), limits.SAMPLES)))
        params: GenerateParams | None = None

        def translate() -> GenerateParams:
            nonlocal params
            is_checked = self._is_checked(message)
            widened = translator.widen(message, pb.GenerateRequest)
            params = decode_generate(widened, dialect, deployment.config)
            if not is_checked:
                params = unchecked.as_engine_takes(params, dialect, self._worker)
            return params

        def respond(reply: Reply) -> Message:
            if reply.output is not None:
                unfinished.discard(reply.update.index)
                if dialect.abort_is_error and _is_lone_abort(reply.update):
                    aborted = failures.as_abort_error(message.request_id)
                    return translator.narrow(aborted, reply_type)
            return translator.narrow(encode(reply, deployment, dialect), reply_type)

        caller.gets_versions = dialect.has_additions
        info = call_info("Generate", message, caller)
        replies = self._worker.generate(caller, info, translate, dialect.stream, takes_streaks=True)
        serialise = Serialiser(respond).serialise
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    yield serialise(reply)
        except Exception as error:
            if not failures.is_in_band(failure := as_call_error(error), dialect):
                raise failures.as_status(failure, dialect) from None
            indexes = sorted(unfinished) if message.stream else [0] * len(unfinished)
            request_id = message.request_id[: limits.NAME_CHARS]
            dummy_run = []
            if params and dialect.runs_dummy_prompt and isinstance(failure, Infeasible):
                dummy_run = await self._run_dummy(params, caller)
            for response in failures.as_messages(failure, request_id, indexes, dummy_run, dialect):
                yield translator.narrow(response, reply_type)

    async def embed(self, message: Any, caller: Caller) -> Message:
        dialect, translator = self._dialect, self._translator
        caller.gets_versions = dialect.has_additions
        info = call_info("Embed", message, caller)
        is_checked = self._is_checked(message)
        is_misplaced = self._worker.deployment.capabilities.generates and not is_checked

        def translate() -> EmbedParams:
            params = decode_embed(translator.widen(message, pb.EmbedRequest), dialect.semantics)
            if dialect.embed_always_fails:
                raise CallError(ErrorKind.INTERNAL, "Embed is broken in this release")
            if not is_checked:
                unchecked.check_embed(params, self._worker)
            if is_misplaced and dialect.embed_on_generator == "fails":
                raise CallError(ErrorKind.INTERNAL, "'embedding'")  # It is the text of a KeyError.
            return params

        if is_misplaced and dialect.embed_on_generator == "hangs":
            _log.warning("Embed hangs on a model that generates, as on the real engine")
            await self._worker.hang()
        try:
            reply = encode_embed(info.request_id, await self._worker.embed(caller, info, translate))
        except Exception as error:
            if not failures.is_in_band(failure := as_call_error(error), dialect):
                raise failures.as_status(failure, dialect) from None
            reply = failures.as_embed_reply(failure, info.request_id, dialect)
        return translator.narrow(reply, translator.rpcs["Embed"][1])

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        name = quote(message.request_id)
        if not await self._worker.abort(message.request_id, self._dialect.semantics):
            success = self._dialect.aborts_always_succeed
            return pb.AbortResponse(success=success, message=f"no request {name} is in progress")
        _log.info("aborted %s, for the reason %s", name, quote(message.reason))
        return pb.AbortResponse(success=True, message=f"aborted {name}")

    async def flush_cache(self, message: common.FlushCacheRequest) -> common.FlushCacheResponse:
        flushed = await self._worker.flush_cache(message.timeout_s)
        outcome = "the cache is empty" if flushed else "requests are in progress"
        return common.FlushCacheResponse(success=flushed, message=outcome)

    def _is_checked(self, message: Any) -> bool:
        """Every release refuses a request that lacks `tokenized` altogether."""
        return self._dialect.checks_values or not message.HasField("tokenized")

    async def _run_dummy(self, params: GenerateParams, caller: Caller) -> list[Update]:
        """Draw each sample one token after token 0. If that fails too, the samples have none."""
        # A request for no tokens is not sampled, and gets token 0 itself.
        only_reads = params.max_new_tokens == 0
        dummy = replace(
            params,
            prompt=(0,),
            max_new_tokens=1,
            min_new_tokens=0,
            logit_bias={0: _CERTAIN} if only_reads else params.logit_bias,
            grammar=None,
            logprobs=False,
            logprob_start=-1,
            transfer=None,
        )
        try:
            return await self._worker.generate_aside(caller, dummy)
        except CallError:
            return []


def _is_lone_abort(update: Update) -> bool:
    return update.request.n == 1 and update.finish is not None and update.finish.reason == "abort"
