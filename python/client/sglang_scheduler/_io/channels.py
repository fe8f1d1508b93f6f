"""Opens the kind of channel that an endpoint needs. The connections use either kind alike."""

from typing import Any

import grpc

from sglang_scheduler._transport import Endpoint


def blocking(endpoint: Endpoint) -> Any:
    if endpoint.http is None:
        return endpoint.open(grpc)
    from sglang_scheduler._io.http.sync import Channel

    return Channel(endpoint.http)


def on_this_loop(endpoint: Endpoint) -> Any:
    if endpoint.http is None:
        return endpoint.open(grpc.aio)
    from sglang_scheduler._io.http.aio import Channel

    return Channel(endpoint.http)
