"""Counts the tokens in the replies to a request of which only the bytes are known."""

from typing import Any

from sglang_scheduler._recording import schemas
from sglang_scheduler._wire import dialects
from sglang_scheduler._wire.rpc import parse
from sglang_scheduler.errors import SchedulerError
from sglang_scheduler.types import Usage


class TokenCount:
    """Follows one call. `read` raises if a reply holds an error."""

    def __init__(self, method: str, protocol: str) -> None:
        types = schemas.message_types(method, protocol)
        assert types is not None
        self.was_aborted = False
        self._reply_type = types[1]
        self._total = 0
        self._by_sample: dict[int, int] = {}
        self._prompts: dict[int, tuple[int, int]] = {}  # Its tokens, and the cached ones.
        service, name = schemas.split(method)
        self._read = {
            dialects.SGLANG_NATIVE_SERVICE: self._frame,
            dialects.VLLM_NATIVE_SERVICE: self._output,
        }.get(service, self._chunk_or_complete)
        if not name.startswith("Generate"):
            self._read = self._only_prompt

    def read(self, data: bytes) -> int:
        """Return how many new tokens a reply has."""
        new = self._read(parse(self._reply_type, data))
        self._total += new
        return new

    def usage(self) -> Usage:
        prompts = self._prompts.values()
        return Usage(
            prompt_tokens=sum(tokens for tokens, _ in prompts),
            cached_tokens=sum(cached for _, cached in prompts),
            completion_tokens=self._total,
        )

    def _chunk_or_complete(self, reply: Any) -> int:
        if (kind := reply.WhichOneof("response")) is None:
            return 0
        body = getattr(reply, kind)
        if kind == "error":
            raise SchedulerError(body.message)
        # The first revision has one token in a chunk, no samples, and only new ones in a complete.
        index = getattr(body, "index", 0)
        if getattr(body, "prompt_tokens", 0):
            self._prompts[0] = body.prompt_tokens, body.cached_tokens
        if kind == "chunk":
            new = len(body.token_ids) if hasattr(body, "token_ids") else 1
            self._by_sample[index] = self._by_sample.get(index, 0) + new
            return new
        self.was_aborted |= body.finish_reason in ("abort", getattr(body, "ABORT", None))
        if not hasattr(body, "completion_tokens"):
            return len(body.output_ids)
        return max(0, int(body.completion_tokens) - self._by_sample.pop(index, 0))

    def _frame(self, item: Any) -> int:
        if item.HasField("error"):
            raise SchedulerError(item.error.error.message)
        index, meta = item.frame.index, item.frame.meta_info
        self.was_aborted |= meta.finish_reason.HasField("abort")
        self._prompts[index] = meta.prompt_tokens, meta.cached_tokens
        before = self._by_sample.get(index, 0)
        self._by_sample[index] = max(before, meta.completion_tokens)
        return self._by_sample[index] - before

    def _output(self, reply: Any) -> int:
        finish = reply.outputs.finish_info
        self.was_aborted |= finish.finish_reason == finish.ABORTED
        tokens, cached = self._prompts.get(0, (0, 0))
        tokens = reply.prompt_info.num_prompt_tokens or tokens
        self._prompts[0] = tokens, finish.num_cached_tokens or cached
        return int(reply.outputs.num_tokens)

    def _only_prompt(self, reply: Any) -> int:
        if hasattr(reply, "error") and reply.HasField("error"):
            raise SchedulerError(reply.error.message)
        places = (reply, getattr(reply, "complete", None), getattr(reply, "usage", None))
        self._prompts[0] = max(getattr(each, "prompt_tokens", 0) for each in places), 0
        return 0
