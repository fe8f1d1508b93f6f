"""What the client asks of a protocol. Nothing here knows a message, a field or an RPC's name."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sglang_scheduler import info
from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler._wire.rpc import Query, Rpc, StreamRpc
from sglang_scheduler.errors import ServerError, UnsupportedError
from sglang_scheduler.types import Prompt

TokenText: TypeAlias = Callable[[int], str | None]


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerTraits:
    """How one server differs from others of its protocol, by its own account."""

    extensions: frozenset[str] = frozenset()
    matches_stops: bool = True
    reads_text: bool = True
    """Where this is false, the server takes only ids, whatever its dialect says."""
    takes_tag_formats: bool = True
    """Where this is false, the server has another grammar back end than its dialect assumes."""
    lacks: Mapping[str, str] = field(default_factory=dict)
    """This has the reason for each option that the server's settings rule out."""
    adapter_ids: Mapping[str, str] | None = None
    """The id for each name that `lora_id` may give. It is None if the server checks for itself."""


class Codec(abc.ABC):
    """Translates between plain values and one protocol's messages.

    A codec does no I/O: each method describes a call, which either kind of client then makes. It
    keeps no state, so threads share it. Only `generate` is required, and every other call is
    refused by name until a subclass defines it.
    """

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    @abc.abstractmethod
    def generate(
        self, request: Request, prompt: Prompt, token_text: TokenText
    ) -> StreamRpc[Update]:
        """Describe the call for a request that has passed `check`.

        Its `n` is 1 unless the dialect draws several samples in one call.

        `prompt` stands for `request.prompt`, and is text or ids as the dialect takes them.
        `token_text` spells a token for its logprob, or gives None if the client does not decode.
        """

    def sends_text(self, request: Request) -> bool:
        """Return whether this request's updates carry text, so that no tokenizer need decode.

        A chat's text must keep its reasoning and tool markers, even where they are special tokens.
        """
        return False

    def check(self, request: Request) -> None:
        """Refuse, by name, an option that the protocol cannot honour."""
        self.dialect.check(request)

    def extensions_for(self, request: Request) -> dict[str, str]:
        """Map each option that some servers would ignore to the extension that a server needs."""
        return {}

    def options_in_doubt(self, request: Request) -> Iterable[str]:
        """Name the request's other options that only a server's traits can clear."""
        return ()

    def second_try(self, request: Request, refusal: ServerError) -> Request | None:
        """Return what to send instead, if a stream opens with a refusal that can be got round."""
        return None

    def leftovers(self, request: Request) -> Sequence[Rpc[bool]]:
        """Describe the calls that free whatever work would outlive this request's cancellation."""
        return ()

    def traits(self, server: info.ServerInfo) -> ServerTraits:
        """Read a server's traits from the answer to `server_info`."""
        return ServerTraits(extensions=frozenset(map(str, server.extensions)))

    def lacks(self, what: str) -> UnsupportedError:
        return self.dialect.refusal(what)

    def embed(self, prompt: Prompt, segments: Sequence[int] = ()) -> Rpc[list[float]]:
        """`prompt` is text or ids as for `generate`. A pair of ids has their segments."""
        raise self.lacks("embed")

    def score_pair(self, query: str, document: str) -> Rpc[list[float]]:
        """Describe a cross-encoder's call, for a dialect that takes text."""
        raise self.lacks("rerank")

    def abort(self, request_id: str) -> Rpc[bool]:
        raise self.lacks("abort")

    def health(self) -> Rpc[info.Health]:
        raise self.lacks("health")

    def model_info(self) -> Query[info.ModelInfo]:
        raise self.lacks("model_info")

    def server_info(self) -> Query[info.ServerInfo]:
        raise self.lacks("server_info")

    def loads(self, dp_rank: int | None, include: Sequence[str]) -> Rpc[list[info.Load]]:
        raise self.lacks("loads")

    def flush_cache(self, wait_s: float, timeout_s: float | None) -> Rpc[bool]:
        raise self.lacks("flush_cache")

    def start_profile(self, options: info.ProfileOptions) -> Rpc[str]:
        raise self.lacks("start_profile")

    def stop_profile(self) -> Rpc[str]:
        raise self.lacks("stop_profile")

    def load_lora(
        self, lora_id: str, path: str, name: str | None, pinned: bool
    ) -> Query[list[str]]:
        raise self.lacks("load_lora")

    def unload_lora(self, lora_id: str, name: str | None) -> Query[list[str]]:
        raise self.lacks("unload_lora")

    def list_loras(self) -> Rpc[list[info.LoraAdapter]]:
        raise self.lacks("list_loras")

    def open_session(self, session_id: str, idle_timeout_s: float | None) -> Rpc[None]:
        """A codec that has this must send a request's `turn`. A second try would be refused."""
        raise self.lacks("sessions")

    def close_session(self, session_id: str) -> Rpc[None]:
        raise self.lacks("sessions")

    def tokenizer_archive(self) -> Rpc[bytes]:
        """Describe the call for a ZIP archive that `Tokenizer.from_archive` can read."""
        raise self.lacks("a request for its tokenizer")

    def kv_events(self, after: int) -> StreamRpc[info.KvBatch]:
        raise self.lacks("kv_events")
