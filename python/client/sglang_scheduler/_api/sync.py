"""The blocking client."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from sglang_scheduler._api.sessions import Sessions
from sglang_scheduler._calls import tasks
from sglang_scheduler._calls.server_profile import ServerProfile, TokenizerSource
from sglang_scheduler._checks import check_text
from sglang_scheduler._input.request import parse_chat, parse_request
from sglang_scheduler._io.sync import Connection, Stream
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


class SchedulerClient:
    """A connection to one worker, which threads may share. It connects on first use.

    `target` is `HOST:PORT` or `grpc://HOST:PORT`, or `http://HOST:PORT` for SGLang's HTTP API.
    `grpcs://` and `https://` turn TLS on. `tokenizer` is a folder, a tokenizer.json, a hub name or
    a `Tokenizer`; by default the server's is fetched once text is needed. `api_key` and `metadata`
    go with every call. A call that is UNAVAILABLE before its first reply is tried `max_retries`
    more times. `protocol` is a name such as "sglang" or "vllm-native", and the error for an unknown
    one lists them all; by default it is detected. `vocab_size` is the model's, for a server that
    neither checks token ids nor tells its size.
    """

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
        self._io = Connection(endpoint, self._profile)

    @property
    def sessions(self) -> Sessions:
        """Opens dialogues whose history the server keeps."""
        return Sessions(self._io)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> GenerateResult:
        """Continue a text or a sequence of token ids, and return every sample whole."""
        return self._io.generate(parse_request(prompt, options, stream=False))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Like `generate`, but yield each sample's `Delta`s as they come, then its `Completion`."""
        return self._io.start(parse_request(prompt, options, stream=True))

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerateResult:
        """Answer OpenAI-shaped messages, rendered by the model's own chat template."""
        return self._io.generate(parse_chat(messages, options, stream=False))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        """Like `chat`, but as `stream` does."""
        return self._io.start(parse_chat(messages, options, stream=True))

    def generate_many(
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
        return self._io.run(tasks.generate_many(prompts, options, concurrency, progress), None)

    def score(
        self,
        context: Prompt,
        continuation: Prompt,
        *,
        lora_id: str | None = None,
        timeout_s: float | None = None,
    ) -> Score:
        """Return how likely the model finds a continuation after a context."""
        options = {"lora_id": lora_id, "timeout_s": timeout_s}
        return self._io.run(tasks.score(self._profile, context, continuation, options), timeout_s)

    @overload
    def embed(
        self, inputs: Prompt, *, dimensions: int | None = None, timeout_s: float | None = None
    ) -> list[float]: ...
    @overload
    def embed(
        self, inputs: Many, *, dimensions: int | None = None, timeout_s: float | None = None
    ) -> list[list[float]]: ...
    def embed(
        self, inputs: Any, *, dimensions: int | None = None, timeout_s: float | None = None
    ) -> Any:
        """Return one input's vector, or each one's. `dimensions` cuts it, and keeps its norm."""
        return self._io.run(tasks.embed(self._profile, inputs, dimensions), timeout_s)

    @overload
    def classify(self, inputs: Prompt, *, timeout_s: float | None = None) -> Classification: ...
    @overload
    def classify(self, inputs: Many, *, timeout_s: float | None = None) -> list[Classification]: ...
    def classify(self, inputs: Any, *, timeout_s: float | None = None) -> Any:
        """Return a classifier's label for one input, or for each."""
        return self._io.run(tasks.classify(self._profile, inputs), timeout_s)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        timeout_s: float | None = None,
    ) -> list[Ranked]:
        """Return the documents by a cross-encoder's score, best first."""
        return self._io.run(tasks.rerank(self._profile, query, documents, top_n), timeout_s)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return a text's token ids, by the client's tokenizer."""
        routine = tasks.tokenize(self._profile, text, add_special_tokens=add_special_tokens)
        return self._io.run(routine, None)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Return the text of token ids, by the client's tokenizer."""
        routine = tasks.detokenize(
            self._profile, token_ids, skip_special_tokens=skip_special_tokens
        )
        return self._io.run(routine, None)

    def tokenizer(self, *, timeout_s: float | None = None) -> Tokenizer:
        """Return the tokenizer that this client uses, loading it if need be."""
        return self._io.once(self._profile.tokenizer(), Deadline(timeout_s))

    def abort(self, request_id: str, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> bool:
        """End a request, and return whether the server says that it knew it.

        SGLang's own servers also end every request whose id starts with `request_id`.
        """
        return self._io.abort(check_text("request_id", request_id), timeout_s)

    def protocol(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> str:
        """Return the protocol's name: the one that was stated, or else the one that is detected."""
        return self._io.run(self._profile.protocol(), timeout_s)

    def wait_until_ready(self, *, timeout_s: float | None = 300.0) -> None:
        """Return once the server is up and healthy."""
        self._io.run(tasks.wait_until_ready(self._profile, timeout_s), timeout_s)

    def health(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> Health:
        """Ask whether the engine works. A server that is out of reach raises `ServerError`."""
        return self._io.ask(lambda codec: codec.health(), timeout_s)

    def model_info(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> ModelInfo:
        return self._io.ask(lambda codec: codec.model_info(), timeout_s)

    def server_info(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> ServerInfo:
        return self._io.ask(lambda codec: codec.server_info(), timeout_s)

    def loads(
        self,
        *,
        dp_rank: int | None = None,
        include: Sequence[str] = (),
        timeout_s: float | None = QUERY_TIMEOUT_S,
    ) -> list[Load]:
        """Return the load of each data-parallel rank, or of `dp_rank` alone."""
        return self._io.ask(lambda codec: codec.loads(dp_rank, include), timeout_s)

    def flush_cache(self, *, wait_s: float = 0.0, timeout_s: float | None = None) -> bool:
        """Empty the prefix cache. Return False if requests still run after `wait_s`."""
        return self._io.ask(lambda codec: codec.flush_cache(wait_s, timeout_s), timeout_s)

    def start_profile(
        self, *, timeout_s: float | None = QUERY_TIMEOUT_S, **options: Unpack[ProfileOptions]
    ) -> str:
        return self._io.ask(lambda codec: codec.start_profile(options), timeout_s)

    def stop_profile(self, *, timeout_s: float | None = None) -> str:
        """Return the server's message, which names the traces."""
        return self._io.ask(lambda codec: codec.stop_profile(), timeout_s)

    def load_lora(
        self,
        lora_id: str,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        pinned: bool = False,
        timeout_s: float | None = None,
    ) -> list[str]:
        """Load a folder on the server, and return the ids of all loaded adapters."""
        return self._io.ask(
            lambda codec: codec.load_lora(lora_id, os.fspath(path), name, pinned), timeout_s
        )

    def unload_lora(
        self, lora_id: str, *, name: str | None = None, timeout_s: float | None = QUERY_TIMEOUT_S
    ) -> list[str]:
        """Unload an adapter, and return the ids of those that remain."""
        return self._io.ask(lambda codec: codec.unload_lora(lora_id, name), timeout_s)

    def list_loras(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> list[LoraAdapter]:
        return self._io.ask(lambda codec: codec.list_loras(), timeout_s)

    def kv_events(
        self, *, after: int = 0, timeout_s: float | None = None
    ) -> Generator[KvBatch, None, None]:
        """Follow the prefix cache, from the start or after a batch. Close it to stop."""
        return self._io.follow(lambda codec: codec.kv_events(after), timeout_s)

    def close(self) -> None:
        """Disconnect. Calls in progress, and any later ones, fail with CANCELLED."""
        self._io.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
