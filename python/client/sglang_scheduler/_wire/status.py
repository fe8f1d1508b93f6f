"""A server's failure, sent as a gRPC status or inside a message, as one of our exceptions."""

import re

from grpc import StatusCode

from sglang_scheduler.errors import ContextLengthError, ServerError, UnsupportedError

# Only the text tells an overlong prompt from any other refusal.
# Our server, and SGLang from 1.0 on, name the longest prompt that they accept.
_EXACT_WORDINGS = (
    r"the prompt has (?P<length>\d+) tokens, but the limit is (?P<limit>\d+)",
    r"length \((?P<length>\d+) tokens\) exceeds .{,30} \((?P<limit>\d+) tokens\)\. This model's",
)
# The others name a limit that is itself too long for a prompt. The last two wordings are vLLM's.
_ENGINES_WORDINGS = (
    r"Input length \((?P<length>\d+) tokens\) exceeds the maximum allowed length \((?P<limit>\d+)",
    r"input \((?P<length>\d+) tokens\) is longer than the model's context length \((?P<limit>\d+)",
    r"prompt \(length (?P<length>\d+)\).* than the maximum model length of (?P<limit>\d+)",
    r"maximum context length is (?P<limit>\d+) tokens.* (?P<length>\d+) input tokens",
)
# These statuses say nothing about what a server offers, so no guess may be built on them.
NOT_REACHED = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.CANCELLED,
    StatusCode.RESOURCE_EXHAUSTED,
)
# A search of more text could take quadratic time, or find a number that int() refuses.
_SEARCHED_CHARS = 1000
_CODE_OF_HTTP_STATUS = {
    "400": StatusCode.INVALID_ARGUMENT,
    "404": StatusCode.NOT_FOUND,
    "408": StatusCode.DEADLINE_EXCEEDED,
    "429": StatusCode.RESOURCE_EXHAUSTED,
    "503": StatusCode.UNAVAILABLE,
    "504": StatusCode.DEADLINE_EXCEEDED,
}
# These come from an HTTP server or a proxy before it, and never inside a gRPC message.
_CODE_OF_RESPONSE_STATUS = {
    **_CODE_OF_HTTP_STATUS,
    "401": StatusCode.UNAUTHENTICATED,
    "403": StatusCode.PERMISSION_DENIED,
    "405": StatusCode.UNIMPLEMENTED,
    "409": StatusCode.ALREADY_EXISTS,
    "413": StatusCode.RESOURCE_EXHAUSTED,
    "422": StatusCode.INVALID_ARGUMENT,
    "499": StatusCode.CANCELLED,
    "501": StatusCode.UNIMPLEMENTED,
    "502": StatusCode.UNAVAILABLE,
}


def from_status(code: StatusCode, message: str | None) -> ServerError:
    message = message or ""
    for wording in (*_EXACT_WORDINGS, *_ENGINES_WORDINGS):
        if found := re.search(wording, message[:_SEARCHED_CHARS]):
            limit = int(found["limit"]) - (wording not in _EXACT_WORDINGS)
            return ContextLengthError(code, message, int(found["length"]), limit)
    return ServerError(code, message)


def means_no_such_rpc(error: Exception) -> bool:
    is_unimplemented = isinstance(error, ServerError) and error.code is StatusCode.UNIMPLEMENTED
    return is_unimplemented or isinstance(error, UnsupportedError)


def code_of_http_status(http_status: str) -> StatusCode:
    return _CODE_OF_RESPONSE_STATUS.get(http_status, StatusCode.INTERNAL)


def from_http_status(http_status: str, message: str) -> ServerError:
    return from_status(_CODE_OF_HTTP_STATUS.get(http_status, StatusCode.INTERNAL), message)
