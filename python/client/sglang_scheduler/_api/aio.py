"""The asyncio client."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from sglang_scheduler._api.sessions import AsyncSessions
from sglang_scheduler._calls import tasks
from sglang_scheduler._calls.server_profile import ServerProfile, TokenizerSource
from sglang_scheduler._checks import check_text
from sglang_scheduler._input.request import parse_chat, parse_request
from sglang_scheduler._io.aio import AsyncConnection
from sglang_scheduler._io.aio_stream import AsyncStream
from sglang_scheduler._transport import QUERY_TIMEOUT_S, Deadline, Endpoint
from sglang_scheduler.info import (
    Health,
    KvBatch,
    Load,
    LoraAdapter,
    ModelInfo,
    ProfileOptions,
    ServerInfo,
)
from sglang_scheduler.options import ChatOptions, GenerateOptions, Many, Messages, Tls
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.types import Classification, GenerateResult, Prompt, Ranked, Score

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncSchedulerClient:
    """`SchedulerClient` for asyncio. It may outlive an event loop, but its streams may not."""

    def __init__(
        self,
        target: str,
        *,
        protocol: str | None = None,
        tokenizer: TokenizerSource = None,
        vocab_size: int | None = None,
        tls: bool | Tls = False,
        api_key: str | None = None,
        metadata: Mapping[str, str] | None = None,
        max_retries: int = 2,
    ) -> None:
        endpoint = Endpoint(target, tls, metadata, max_retries, api_key=api_key, protocol=protocol)
        self._profile = ServerProfile(tokenizer, endpoint.protocol, vocab_size)
        self._io = AsyncConnection(endpoint, self._profile)

    @property
    def sessions(self) -> AsyncSessions:
        """Opens dialogues whose history the server keeps."""
        return AsyncSessions(self._io)

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> GenerateResult:
        """Continue a text or a sequence of token ids, and return every sample whole."""
        return await self._io.generate(parse_request(prompt, options, stream=False))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream:
        """Like `generate`, but yield each sample's `Delta`s as they come, then its `Completion`."""
        return self._io.start(parse_request(prompt, options, stream=True))

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerateResult:
        """Answer OpenAI-shaped messages, rendered by the model's own chat template."""
        return await self._io.generate(parse_chat(messages, options, stream=False))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncStream:
        """Like `chat`, but as `stream` does."""
        return self._io.start(parse_chat(messages, options, stream=True))

    async def generate_many(
        self,
        prompts: Iterable[Prompt | Mapping[str, Any]],
        *,
        concurrency: int = 32,
        progress: bool | Callable[[int, int], object] = False,
        **options: Unpack[ChatOptions],
    ) -> list[GenerateResult | Exception]:
        """Return each prompt's result or error, in order.

        An item may be a mapping with "prompt" or "messages", and options of its own. `progress` is
        True for a bar on standard error, or a function of the counts done and in all.
        """
        return await self._io.run(
            tasks.generate_many(prompts, options, concurrency, progress), None
        )

    async def score(
        self,
        context: Prompt,
        continuation: Prompt,
        *,
        lora_id: str | None = None,
        timeout_s: float | None = None,
    ) -> Score:
        """Return how likely the model finds a continuation after a context."""
        options = {"lora_id": lora_id, "timeout_s": timeout_s}
        return await self._io.run(
            tasks.score(self._profile, context, continuation, options), timeout_s
        )

    @overload
    async def embed(
        self, inputs: Prompt, *, dimensions: int | None = None, timeout_s: float | None = None
    ) -> list[float]: ...
    @overload
    async def embed(
        self, inputs: Many, *, dimensions: int | None = None, timeout_s: float | None = None
    ) -> list[list[float]]: ...
    async def embed(
        self, inputs: Any, *, dimensions: int | None = None, timeout_s: float | None = None
    ) -> Any:
        """Return one input's vector, or each one's. `dimensions` cuts it, and keeps its norm."""
        return await self._io.run(tasks.embed(self._profile, inputs, dimensions), timeout_s)

    @overload
    async def classify(
        self, inputs: Prompt, *, timeout_s: float | None = None
    ) -> Classification: ...
    @overload
    async def classify(
        self, inputs: Many, *, timeout_s: float | None = None
    ) -> list[Classification]: ...
    async def classify(self, inputs: Any, *, timeout_s: float | None = None) -> Any:
        """Return a classifier's label for one input, or for each."""
        return await self._io.run(tasks.classify(self._profile, inputs), timeout_s)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        timeout_s: float | None = None,
    ) -> list[Ranked]:
        """Return the documents by a cross-encoder's score, best first."""
        return await self._io.run(tasks.rerank(self._profile, query, documents, top_n), timeout_s)

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return a text's token ids, by the client's tokenizer."""
        routine = tasks.tokenize(self._profile, text, add_special_tokens=add_special_tokens)
        return await self._io.run(routine, None)

    async def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = True
    ) -> str:
        """Return the text of token ids, by the client's tokenizer."""
        routine = tasks.detokenize(
            self._profile, token_ids, skip_special_tokens=skip_special_tokens
        )
        return await self._io.run(routine, None)

    async def tokenizer(self, *, timeout_s: float | None = None) -> Tokenizer:
        """Return the tokenizer that this client uses, loading it if need be."""
        return await self._io.once(self._profile.tokenizer(), Deadline(timeout_s))

    async def abort(self, request_id: str, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> bool:
        """End a request, and return whether the server says that it knew it.

        SGLang's own servers also end every request whose id starts with `request_id`.
        """
        return await self._io.abort(check_text("request_id", request_id), timeout_s)

    async def protocol(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> str:
        """Return the protocol's name: the one that was stated, or else the one that is detected."""
        return await self._io.run(self._profile.protocol(), timeout_s)

    async def wait_until_ready(self, *, timeout_s: float | None = 300.0) -> None:
        """Return once the server is up and healthy."""
        await self._io.run(tasks.wait_until_ready(self._profile, timeout_s), timeout_s)

    async def health(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> Health:
        """Ask whether the engine works. A server that is out of reach raises `ServerError`."""
        return await self._io.ask(lambda codec: codec.health(), timeout_s)

    async def model_info(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> ModelInfo:
        return await self._io.ask(lambda codec: codec.model_info(), timeout_s)

    async def server_info(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> ServerInfo:
        return await self._io.ask(lambda codec: codec.server_info(), timeout_s)

    async def loads(
        self,
        *,
        dp_rank: int | None = None,
        include: Sequence[str] = (),
        timeout_s: float | None = QUERY_TIMEOUT_S,
    ) -> list[Load]:
        """Return the load of each data-parallel rank, or of `dp_rank` alone."""
        return await self._io.ask(lambda codec: codec.loads(dp_rank, include), timeout_s)

    async def flush_cache(self, *, wait_s: float = 0.0, timeout_s: float | None = None) -> bool:
        """Empty the prefix cache. Return False if requests still run after `wait_s`."""
        return await self._io.ask(lambda codec: codec.flush_cache(wait_s, timeout_s), timeout_s)

    async def start_profile(
        self, *, timeout_s: float | None = QUERY_TIMEOUT_S, **options: Unpack[ProfileOptions]
    ) -> str:
        return await self._io.ask(lambda codec: codec.start_profile(options), timeout_s)

    async def stop_profile(self, *, timeout_s: float | None = None) -> str:
        """Return the server's message, which names the traces."""
        return await self._io.ask(lambda codec: codec.stop_profile(), timeout_s)

    async def load_lora(
        self,
        lora_id: str,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        pinned: bool = False,
        timeout_s: float | None = None,
    ) -> list[str]:
        """Load a folder on the server, and return the ids of all loaded adapters."""
        return await self._io.ask(
            lambda codec: codec.load_lora(lora_id, os.fspath(path), name, pinned), timeout_s
        )

    async def unload_lora(
        self, lora_id: str, *, name: str | None = None, timeout_s: float | None = QUERY_TIMEOUT_S
    ) -> list[str]:
        """Unload an adapter, and return the ids of those that remain."""
        return await self._io.ask(lambda codec: codec.unload_lora(lora_id, name), timeout_s)

    async def list_loras(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> list[LoraAdapter]:
        return await self._io.ask(lambda codec: codec.list_loras(), timeout_s)

    def kv_events(
        self, *, after: int = 0, timeout_s: float | None = None
    ) -> AsyncGenerator[KvBatch, None]:
        """Follow the prefix cache, from the start or after a batch. Close it to stop."""
        return self._io.follow(lambda codec: codec.kv_events(after), timeout_s)

    async def close(self) -> None:
        """Disconnect. Calls in progress, and any later ones, fail with CANCELLED."""
        await self._io.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
