"""Checks a request against what one server has said about itself."""

import dataclasses

from sglang_scheduler._input.request import Request
from sglang_scheduler._wire.codec import Codec, ServerTraits
from sglang_scheduler.errors import UnsupportedError


def are_needed(codec: Codec, request: Request) -> bool:
    """Return whether the server must be asked before this request can be sent."""
    is_text = isinstance(request.prompt, str) and codec.dialect.takes_text
    return bool(
        is_text
        or request.stop
        or codec.extensions_for(request)
        or any(codec.options_in_doubt(request))
    )


def fitted(codec: Codec, request: Request, traits: ServerTraits) -> Request:
    """Refuse an option that the traits rule out, and turn an adapter's name into its id."""

    def refusal(option: str, reason: str) -> UnsupportedError:
        server = f"this server (protocol {codec.dialect.name})"
        return UnsupportedError(f"{server} cannot honour {option}: {reason}")

    for option, extension in codec.extensions_for(request).items():
        if extension not in traits.extensions:
            raise refusal(option, f"GetServerInfo does not offer {extension!r}")
    for option in codec.options_in_doubt(request):
        if option in traits.lacks:
            raise refusal(option, traits.lacks[option])
    if request.lora_id is None or traits.adapter_ids is None:
        return request
    if request.lora_id not in traits.adapter_ids:
        raise refusal("lora_id", f"its --lora-paths has no adapter {request.lora_id!r}")
    return dataclasses.replace(request, lora_id=traits.adapter_ids[request.lora_id])
