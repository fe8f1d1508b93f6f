"""What a client must learn from a server before it generates, without the I/O.

A plan is a generator. It yields each step that blocks, and a client sends back the step's result
or throws in its error: so one body of logic serves threads and asyncio alike.
"""

import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from grpc import StatusCode

from sglang_scheduler._request import Request
from sglang_scheduler._update import Update
from sglang_scheduler._wire import sglang
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler._wire.sglang_stream import StreamReader
from sglang_scheduler.errors import ServerError, TokenizerError, UnsupportedError
from sglang_scheduler.text import Tokenizer

_T = TypeVar("_T")
Plan: TypeAlias = Generator[Rpc[Any] | Callable[[], Any], Any, _T]
"""A step is a call to the server, or a function that is too slow for an event loop."""
TokenizerSource: TypeAlias = Tokenizer | str | os.PathLike[str] | None

# How servers say that they have nothing to give, as opposed to being out of reach. Upstream's
# GetTokenizer answers INTERNAL if it was started with a hub name.
_NOT_OFFERED = (
    StatusCode.UNIMPLEMENTED,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.NOT_FOUND,
    StatusCode.INTERNAL,
)


@dataclass(frozen=True, slots=True)
class GenerateCall:
    """A Generate call that is ready to send, and the means to read its replies."""

    path: str
    payload: bytes
    read: Callable[[bytes], Update | None]
    tokenizer: Tokenizer | None


class Session:
    """Remembers one server's tokenizer and extensions. Run one learning plan at a time."""

    def __init__(self, tokenizer: TokenizerSource) -> None:
        if not isinstance(tokenizer, Tokenizer | str | os.PathLike | None):
            raise TypeError(
                "tokenizer must be a folder, a file, a hub name or a "
                f"sglang_scheduler.text.Tokenizer, got {type(tokenizer).__name__}"
            )
        self._source = tokenizer
        self._tokenizer: Tokenizer | None = None
        self._can_encode = False
        self._extensions: frozenset[str] | None = None

    def is_ready_for(self, request: Request) -> bool:
        """Whether `learn` has nothing to do."""
        return next(self.learn(request), None) is None

    def learn(self, request: Request) -> Plan[None]:
        if request.seed is not None and self._extensions is None:
            try:
                self._extensions = yield sglang.extensions()
            except ServerError as error:
                if error.code is not StatusCode.UNIMPLEMENTED:
                    raise
                self._extensions = frozenset()
        if request.decode or isinstance(request.prompt, str):
            tokenizer = yield from self.tokenizer()
            if isinstance(request.prompt, str) and not self._can_encode:
                yield partial(tokenizer.encode, "")  # Builds the encoder once, not once a thread.
                self._can_encode = True

    def prepare(self, request: Request) -> Plan[GenerateCall]:
        """Run `learn` first."""
        if request.seed is not None and sglang.SEED_EXTENSION not in (self._extensions or ()):
            raise UnsupportedError(
                "this server cannot honour seed: the protocol has none, and GetServerInfo does "
                f"not list the extension {sglang.SEED_EXTENSION!r}"
            )
        ids: Sequence[int]
        if isinstance(request.prompt, str):
            ids = yield partial((yield from self.tokenizer()).encode, request.prompt)
        else:
            ids = request.prompt
        if not ids:
            raise ValueError("prompt must have at least one token")
        tokenizer = None
        if request.decode:
            tokenizer = yield from self.tokenizer()
            tokenizer.decoder()  # One that cannot decode fails before the server does any work.
        payload = sglang.generate_payload(request, ids)
        read = StreamReader(request, ids).read
        return GenerateCall(sglang.GENERATE_PATH, payload, read, tokenizer)

    def tokenizer(self) -> Plan[Tokenizer]:
        if self._tokenizer is None:
            if isinstance(self._source, Tokenizer):
                self._tokenizer = self._source
            elif self._source is not None:
                self._tokenizer = yield partial(Tokenizer.load, self._source)
            else:
                self._tokenizer = yield from _servers_tokenizer()
        return self._tokenizer


def _servers_tokenizer() -> Plan[Tokenizer]:
    causes = []
    for rpc_name, plan in (("GetTokenizer", _from_archive()), ("GetModelInfo", _from_path())):
        try:
            return (yield from plan)
        except (ServerError, TokenizerError) as error:
            if isinstance(error, ServerError) and error.code not in _NOT_OFFERED:
                raise
            causes.append(f"{rpc_name}: {error}")
    raise TokenizerError(
        f"the server provides no tokenizer ({'; '.join(causes)}). "
        "Give the client tokenizer=, or send token ids"
    )


def _from_archive() -> Plan[Tokenizer]:
    archive = yield sglang.tokenizer_archive()
    tokenizer: Tokenizer = yield partial(Tokenizer.from_archive, archive)
    return tokenizer


def _from_path() -> Plan[Tokenizer]:
    info = yield sglang.model_info()
    if not info.tokenizer_path:
        raise TokenizerError("tokenizer_path is empty")
    tokenizer: Tokenizer = yield partial(Tokenizer.load, info.tokenizer_path)
    return tokenizer
