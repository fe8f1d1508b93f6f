"""What the checks need from a protocol."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue, Int32Value, StringValue
from grpc import StatusCode

from sglang_scheduler._conformance.adapters.dialect import Dialect
from sglang_scheduler._conformance.calls import Call, Channel, Rpc, only_message
from sglang_scheduler._conformance.replies import (
    Answer,
    Embedding,
    Load,
    ModelInfo,
    Reply,
    ServerInfo,
    TokenizerBundle,
)
from sglang_scheduler._conformance.requests import Request
from sglang_scheduler._conformance.verdicts import Skipped

_TAG_OF_FIELD_2047 = b"\xfa\x7f"


class Adapter(abc.ABC):
    """Speaks one protocol for the checks. It belongs to the thread that runs them.

    It builds the protocol's requests from the checker's values, and copies the answers into the
    checker's values without judging them. A method may make several calls. Where a protocol has no
    such operation, its adapter keeps the default, which skips the check.
    """

    dialect: ClassVar[Dialect]

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @abc.abstractmethod
    def probe(self) -> Call[Any]:
        """Start a harmless call, whose status shows whether the server can be reached."""

    @abc.abstractmethod
    def generate(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        """Start a request that uses nothing in `dialect.lacks`."""

    @abc.abstractmethod
    def abort(self, request_id: str) -> bool | None:
        """Abort a request. Returns whether it was found, or None if the protocol does not say."""

    @abc.abstractmethod
    def model_info(self) -> ModelInfo: ...

    def embed(self, ids: Sequence[int]) -> Call[list[Embedding]]:
        """Start to embed one input. The result has an entry for each layout of the reply."""
        raise self.dialect.lacking("call that embeds")

    def health(self) -> Answer:
        raise self.dialect.lacking("health check of its own")

    def server_info(self) -> ServerInfo:
        raise self.dialect.lacking("call that describes the server's state")

    def loads(self) -> list[Load]:
        raise self.dialect.lacking("call that reports loads")

    def flush_cache(self) -> Answer:
        raise self.dialect.lacking("call that flushes the cache")

    def tokenizer_bundle(self) -> TokenizerBundle:
        raise self.dialect.lacking("call that sends the tokenizer")

    def detokenize(self, ids: Sequence[int]) -> str:
        raise self.dialect.lacking("call that turns ids into text")

    def takes_seed(self) -> bool:
        """Whether this server honours `Request.seed`."""
        return "seed" not in self.dialect.lacks

    def truncates_prompts(self) -> bool:
        """Whether this server was set up to cut a long prompt, and not to refuse it."""
        return False

    def has_tokenizer(self) -> bool:
        """Whether the engine loaded one. It is asked only of a server that checks no requests."""
        return True

    def standard_health(self, service: str) -> int:
        """Ask grpc.health.v1, which is the same beside every protocol, for a service's status."""
        # The wrappers have the bytes of grpc.health.v1's messages, which the base install lacks.
        request = StringValue(value=service)
        call = self._start_unary("grpc.health.v1.Health", "Check", request, Int32Value)
        if call.drain().code is StatusCode.UNIMPLEMENTED:
            raise Skipped("the server does not implement grpc.health.v1")
        return int(call.result().value)

    def _start_unary(
        self, service: str, method: str, request: Message, reply_type: type[Message]
    ) -> Call[Any]:
        """Start a call whose result is its one message, untranslated."""
        take = functools.partial(only_message, method)
        return self._channel.start(Rpc(service, method, request, reply_type, take))


def pad(message: Message, size: int) -> None:
    """Add filler under a field number that no schema has, which a reader passes over."""
    if size:
        length_and_filler = BytesValue(value=b"x" * size).SerializeToString()[1:]
        message.MergeFromString(_TAG_OF_FIELD_2047 + length_and_filler)
