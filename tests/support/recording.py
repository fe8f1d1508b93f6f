"""The recording format, and the means to make and to play a recording. It knows no protocol.

tests/recordings/README.md describes the format.
"""

import base64
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

FORMAT, VERSION = "sglang-scheduler-recording", 1
DEADLINE_S = 120  # Only a call that hangs takes this long.


@dataclass
class Call:
    """One RPC. A unary request or reply is a stream of one, as it is on the wire."""

    method: str
    requests: list[bytes]
    replies: list[bytes] = field(default_factory=list)
    status: str = "OK"
    details: str = ""
    trailers: list[tuple[str, str | bytes]] = field(default_factory=list)
    case: str = ""


def write(path, calls, **about):
    lines = [{"format": FORMAT, "version": VERSION, **about}, *map(_to_json, calls)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")


def read(path):
    header, *lines = map(json.loads, path.read_text("utf-8").splitlines())
    if header.get("format") != FORMAT:
        raise ValueError(f"{path.name} is not a recording")
    if header.get("version") != VERSION:
        raise ValueError(f"{path.name} has version {header.get('version')}, not {VERSION}")
    return list(map(_from_json, lines))


def _to_json(call):
    def text(data):
        return base64.b64encode(data).decode()

    return {
        "case": call.case,
        "method": call.method,
        "status": call.status,
        "details": call.details,
        "trailers": [[k, text(v) if k.endswith("-bin") else v] for k, v in call.trailers],
        "requests": list(map(text, call.requests)),
        "replies": list(map(text, call.replies)),
    }


def _from_json(line):
    data = base64.b64decode
    return Call(
        case=line.get("case", ""),
        method=line["method"],
        status=line["status"],
        details=line["details"],
        trailers=[(k, data(v) if k.endswith("-bin") else v) for k, v in line["trailers"]],
        requests=list(map(data, line["requests"])),
        replies=list(map(data, line["replies"])),
    )


def send(channel, method, requests):
    """Makes a call, and returns it once it has ended."""
    call = Call(method, list(requests))
    stream = channel.stream_stream(method)(iter(requests), timeout=DEADLINE_S)
    with contextlib.suppress(grpc.RpcError):
        for reply in stream:
            call.replies.append(reply)
    call.status, call.details = stream.code().name, stream.details() or ""
    call.trailers = list(map(tuple, stream.trailing_metadata() or ()))
    return call


@contextlib.contextmanager
def serving(answer):
    """Yields the address of a server that plays the `Call` from `answer(method, requests)`."""
    server = grpc.server(ThreadPoolExecutor(4), handlers=[_Player(answer)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


class _Player(grpc.GenericRpcHandler):
    def __init__(self, answer):
        self._answer = answer

    def service(self, handler_call_details):
        def play(requests, context):
            call = self._answer(handler_call_details.method, list(requests))
            yield from call.replies
            context.set_trailing_metadata(call.trailers)
            context.set_code(grpc.StatusCode[call.status])
            context.set_details(call.details)

        return grpc.stream_stream_rpc_method_handler(play)
