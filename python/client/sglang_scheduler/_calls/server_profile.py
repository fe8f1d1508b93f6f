"""What a client must learn from a server before it generates, and the call that it then makes."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

from grpc import StatusCode

from sglang_scheduler._calls.detect import detect
from sglang_scheduler._calls.steps import Once, Routine
from sglang_scheduler._input.request import Request
from sglang_scheduler._output.client_stops import ClientStops
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire import dialects, status
from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.registry import codec_for
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ServerError, TokenizerError, UnsupportedError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._chat import Chat
from sglang_scheduler.text._parser import opens_thinking

_T = TypeVar("_T")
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
    request: Request
    tokenizer: Tokenizer | None
    client_stops: ClientStops | None
    dialect: dialects.Dialect


class ServerProfile:
    """Remembers a server's protocol, tokenizer and extensions. They are learnt `Once`."""

    def __init__(self, tokenizer: TokenizerSource, protocol: str | None) -> None:
        if not isinstance(tokenizer, Tokenizer | str | os.PathLike | None):
            raise TypeError(
                "tokenizer must be a folder, a file, a hub name or a "
                f"sglang_scheduler.text.Tokenizer, got {type(tokenizer).__name__}"
            )
        self._codec = None if protocol is None else codec_for(dialects.named(protocol))
        self._outage: ServerError | None = None
        self._source = tokenizer
        self._tokenizer: Tokenizer | None = None
        self._can_encode = False
        self._extensions: frozenset[str] | None = None
        self._matches_stops = True

    def codec(self) -> Routine[Codec]:
        return self._codec or (yield Once(self._detect(self._outage)))

    def protocol(self) -> Routine[str]:
        return (yield from self.codec()).dialect.name

    def ask(self, make: Callable[[Codec], Rpc[_T]]) -> Routine[_T]:
        answer: _T = yield make((yield from self.codec()))
        return answer

    def prepare(self, request: Request) -> Routine[GenerateCall]:
        codec = yield from self.codec()
        yield from self._check(codec, request)
        request, ids = yield from self._encode(request)
        if request.opens_thinking:  # The chat template may have added require_reasoning.
            codec.check(request)
        if not ids:
            raise ValueError("prompt must have at least one token")
        if request.prompt_logprobs_from >= len(ids) and not request.images:
            raise ValueError(f"prompt_logprobs_from must be below the prompt's length, {len(ids)}")
        max_stops = (codec.dialect.max_stops or len(request.stop)) if self._matches_stops else 0
        needs_client_stops = len(request.stop) > max_stops
        sent, tokenizer, client_stops = request, None, None
        if request.decode or needs_client_stops:
            loaded: Tokenizer = self._tokenizer or (yield Once(self.tokenizer()))
            loaded.decoder()  # One that cannot decode fails before the server does any work.
            tokenizer = loaded if request.decode else None
            if needs_client_stops:
                if request.hidden_states:
                    raise UnsupportedError("this server cannot combine stop with hidden_states")
                sent = dataclasses.replace(request, stop=(), stream=True)
                client_stops = ClientStops(request, loaded)
        payload = codec.generate_payload(sent, ids)
        reader = codec.reader(sent, ids, tokenizer.token_text if tokenizer else lambda _: None)
        return GenerateCall(
            codec.generate_path,
            payload,
            reader.read,
            request,
            tokenizer,
            client_stops,
            codec.dialect,
        )

    def _detect(self, earlier_outage: ServerError | None) -> Routine[Codec]:
        if self._codec is None:
            # Those who waited for a try share its failure, or each would retry in its turn.
            if (outage := self._outage) is not None and outage is not earlier_outage:
                raise ServerError(outage.code, outage.message)
            try:
                self._codec = codec_for((yield from detect()))
            except ServerError as error:
                if error.code is StatusCode.UNAVAILABLE:
                    self._outage = ServerError(error.code, error.message)
                raise
        return self._codec

    def _check(self, codec: Codec, request: Request) -> Routine[None]:
        codec.check(request)
        needed = codec.extensions_for(request)
        if (needed or request.stop) and self._extensions is None:
            yield Once(self._learn_extensions(codec))
        for option, extension in needed.items():
            if extension not in (self._extensions or ()):
                raise UnsupportedError(
                    f"this server (protocol {codec.dialect.name}) cannot honour {option}: "
                    f"GetServerInfo does not list the extension {extension!r}"
                )

    def _encode(self, request: Request) -> Routine[tuple[Request, Sequence[int]]]:
        if isinstance(prompt := request.prompt, tuple):
            return request, prompt
        tokenizer = self._tokenizer if self._can_encode else (yield Once(self.encoder()))
        assert tokenizer is not None
        if not isinstance(prompt, Chat):
            return request, (yield partial(tokenizer.encode, prompt))
        text = yield partial(prompt.render, tokenizer)
        if opens_thinking(text):
            # The server need only know if it is to hold back a constraint.
            tell = request.require_reasoning or request.is_constrained
            request = dataclasses.replace(request, opens_thinking=True, require_reasoning=tell)
        return request, (yield partial(tokenizer.encode, text, add_special_tokens=False))

    def _learn_extensions(self, codec: Codec) -> Routine[None]:
        if self._extensions is not None:
            return
        try:
            info = yield codec.server_info()
        except (ServerError, UnsupportedError) as error:
            if not status.means_no_such_rpc(error):
                raise
            self._extensions = frozenset()
        else:
            self._matches_stops = not info.server_args.get("skip_tokenizer_init")
            self._extensions = frozenset(map(str, info.extensions))

    def encoder(self) -> Routine[Tokenizer]:
        tokenizer = yield from self.tokenizer()
        if not self._can_encode:
            yield partial(tokenizer.encode, "")  # Builds the encoder once, not once a thread.
            self._can_encode = True
        return tokenizer

    def tokenizer(self) -> Routine[Tokenizer]:
        if self._tokenizer is None:
            if isinstance(self._source, Tokenizer):
                self._tokenizer = self._source
            elif self._source is not None:
                self._tokenizer = yield partial(Tokenizer.load, self._source)
            else:
                codec = yield from self._detect(self._outage)  # This routine has the turn.
                self._tokenizer = yield from _servers_tokenizer(codec)
        return self._tokenizer


def _servers_tokenizer(codec: Codec) -> Routine[Tokenizer]:
    causes = []
    for rpc_name, routine in (("GetTokenizer", _from_archive), ("GetModelInfo", _from_path)):
        try:
            return (yield from routine(codec))
        except (ServerError, TokenizerError, UnsupportedError) as error:
            if isinstance(error, ServerError) and error.code not in _NOT_OFFERED:
                raise
            causes.append(f"{rpc_name}: {error}")
    raise TokenizerError(
        f"the server provides no tokenizer ({'; '.join(causes)}). "
        "Give the client tokenizer=, or send token ids"
    )


def _from_archive(codec: Codec) -> Routine[Tokenizer]:
    archive = yield codec.tokenizer_archive()
    tokenizer: Tokenizer = yield partial(Tokenizer.from_archive, archive)
    return tokenizer


def _from_path(codec: Codec) -> Routine[Tokenizer]:
    info = yield codec.model_info()
    if not info.tokenizer_path:
        raise TokenizerError("tokenizer_path is empty")
    tokenizer: Tokenizer = yield partial(Tokenizer.load, info.tokenizer_path)
    return tokenizer
