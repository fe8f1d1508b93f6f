"""Raw calls, a server for any RPC, and the recorder, on a thread or as the command."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.proxy import proxying
from sglang_scheduler._recording.recorder import Recorder
from sglang_scheduler._transport import Endpoint

DEADLINE_S = 120  # Only a call that hangs takes this long.


def send(channel, method, requests, **options):
    """Makes a call, and returns it once it has ended."""
    call = Call(method, list(requests))
    stream = channel.stream_stream(method)(iter(requests), **{"timeout": DEADLINE_S, **options})
    with contextlib.suppress(grpc.RpcError):
        for reply in stream:
            call.replies.append(reply)
    call.status, call.details = stream.code().name, stream.details() or ""
    call.trailers = list(map(tuple, stream.trailing_metadata() or ()))
    return call


def untimed(call):
    """The call without what differs from run to run."""
    return Call(
        *(call.method, call.requests, call.replies, call.status, call.details, call.trailers),
        case=call.case,
        abandoned=call.abandoned,
        truncated=call.truncated,
    )


@contextlib.contextmanager
def proxy(target, path, **limits):
    """Yields the address of the recorder's proxy, which runs on a thread."""
    started, leaving = Future(), threading.Event()

    async def main():
        endpoint = Endpoint(target, tls=False, metadata=None, max_retries=0)
        async with proxying("127.0.0.1:0", endpoint, Recorder(path, **limits)) as port:
            started.set_result(port)
            await asyncio.to_thread(leaving.wait)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, main())
        running.add_done_callback(lambda _: started.done() or started.set_result(None))
        try:
            yield f"127.0.0.1:{started.result() or running.result()}"
        finally:
            leaving.set()
            running.result()


@contextlib.contextmanager
def record_command(target, path, *flags, **popen):
    """Yields the process of `sglang-scheduler record`, with `.address`."""
    command = [sys.executable, "-m", "sglang_scheduler.cli", "record", "--target", target]
    command += ["--listen", "0", "--output", path, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Recording on 127.0.0.1:"), line
            process.address = line.split()[-1]
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def handling(handle, credentials=None):
    """Yields the address of a server on which `handle(method, requests, context)` is every RPC."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.stream_stream_rpc_method_handler(
                lambda requests, context: handle(details.method, requests, context)
            )

    options = [("grpc.max_receive_message_length", -1)]
    server = grpc.server(ThreadPoolExecutor(8), handlers=[Handler()], options=options)
    if credentials:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
