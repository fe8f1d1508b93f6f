"""Gets the tokenizer that a server uses, from its files or else by its path."""

from functools import partial

from grpc import StatusCode

from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._wire.codec import Codec
from sglang_scheduler.errors import ServerError, TokenizerError, UnsupportedError
from sglang_scheduler.text import Tokenizer

# With these a server says that it has no tokenizer to give, rather than being out of reach.
# Upstream's GetTokenizer answers INTERNAL if it was started with a hub name.
_NOT_OFFERED = (
    StatusCode.UNIMPLEMENTED,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.NOT_FOUND,
    StatusCode.INTERNAL,
)


def servers_tokenizer(codec: Codec) -> Routine[Tokenizer]:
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
