"""Checks of the connection itself."""

import threading

import grpc

from sglang_scheduler._conformance.requests import Request
from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import Skipped, expect

_PINGS = 5  # gRPC hangs up at the third ping that comes too soon.


def check_large_request_is_read(target: Target) -> None:
    """gRPC's default limit of 4 MiB is too small for images and long prompts."""
    target.start(Request(tokens=1, padding_bytes=5 << 20)).expect_success()


def check_keepalive_pings_are_allowed(target: Target) -> None:
    target.need_field("keepalive_pings")
    if not target.settings.slow:
        raise Skipped("it needs --slow")
    interval_s = target.settings.ping_interval_s
    options = (
        ("grpc.keepalive_time_ms", round(interval_s * 1000)),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    )
    ready, dropped = threading.Event(), threading.Event()

    def watch(state: grpc.ChannelConnectivity) -> None:
        if state is grpc.ChannelConnectivity.READY:
            ready.set()
        elif ready.is_set():
            dropped.set()

    with target.endpoint.open(grpc, options) as channel:
        channel.subscribe(watch, try_to_connect=True)
        connected = ready.wait(target.settings.timeout_s)
        is_kept = connected and not dropped.wait(_PINGS * interval_s)
        channel.unsubscribe(watch)
    expect(is_kept, f"a quiet connection, pinged every {interval_s:g} s", "open", "closed")
