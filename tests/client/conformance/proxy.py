"""A proxy that breaks a real server in one chosen way, and the words to say how."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2
from sglang_scheduler.proto.vllm_native import vllm_native_pb2

ROOMY = [("grpc.max_receive_message_length", -1)]
_SERVICES = {
    name: service
    for stubs in (pb, sglang_api_v1_pb2, vllm_native_pb2)
    for name, service in stubs.DESCRIPTOR.services_by_name.items()
}


class Refusal(Exception):
    """Ends the call with a status: `Refusal(code, details)`."""


def _types(service, method):
    if method == "Check":
        return health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse
    described = _SERVICES[service].methods_by_name[method]
    return map(message_factory.GetMessageClass, (described.input_type, described.output_type))


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, channel, proxy):
        self._channel, self._proxy = channel, proxy

    def service(self, details):
        if "Reflection" in details.method:
            return None
        return grpc.unary_stream_rpc_method_handler(functools.partial(self._serve, details.method))

    def _serve(self, path, payload, context):
        service, method = path.rpartition(".")[2].split("/")
        request_type, reply_type = _types(service, method)
        request = request_type.FromString(payload)

        def forward():
            stream = self._channel.unary_stream(path)(request.SerializeToString())
            if not context.add_callback(stream.cancel):
                stream.cancel()
            try:
                yield from map(reply_type.FromString, stream)
            except grpc.RpcError as error:
                raise Refusal(error.code(), error.details()) from None

        call = SimpleNamespace(
            method=method,
            request=request,
            params=getattr(request, "sampling_params", None),
            forward=forward,
            at_end=lambda function: context.add_callback(function) or function(),
            time_remaining=context.time_remaining,
            memory=self._proxy.memory,
            metadata=dict(context.invocation_metadata()),
        )
        try:
            for reply in self._proxy.tampering(call):
                yield reply if isinstance(reply, bytes) else reply.SerializeToString()
        except Refusal as refusal:
            context.abort(*refusal.args)


def honest(call):
    return call.forward()


@contextlib.contextmanager
def proxy(address, tampering=honest, options=ROOMY):
    """A tampering takes a call and gives its replies. `call.memory` lasts between calls."""
    state = SimpleNamespace(tampering=tampering, memory={})
    with grpc.insecure_channel(address, ROOMY) as channel, ThreadPoolExecutor(16) as threads:
        server = grpc.server(threads, [_Handler(channel, state)], options=options)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def on(method, tampering, when=lambda call: True):
    return lambda call: (tampering if call.method == method and when(call) else honest)(call)


def replies(method, edit, when=lambda call: True):
    """`edit` changes each reply in place."""

    def tampering(call):
        for reply in call.forward():
            edit(reply)
            yield reply

    return on(method, tampering, when)


def completes(edit, when=lambda call: True):
    return replies("Generate", lambda r: r.HasField("complete") and edit(r.complete), when)


def chunks(edit, when=lambda call: True):
    return replies("Generate", lambda r: r.HasField("chunk") and edit(r.chunk), when)


def requests(edit, when=lambda call: True, method="Generate"):
    """`edit` changes the request in place."""

    def tampering(call):
        edit(call.request)
        return call.forward()

    return on(method, tampering, when)


def params(edit, when=lambda call: True):
    return requests(lambda request: edit(request.sampling_params), when)


def ignores(field):
    return params(lambda each: each.ClearField(field))


def stream(edit, when=lambda call: True):
    """`edit` turns the whole list of replies into another."""
    return on("Generate", lambda call: edit(list(call.forward())), when)


def refusals(code=None, details=None):
    """Changes the status or the text of Generate's refusals."""

    def tampering(call):
        try:
            yield from call.forward()
        except Refusal as refusal:
            raise Refusal(code or refusal.args[0], details or refusal.args[1]) from None

    return on("Generate", tampering)


def refuses(code, details):
    def tampering(call):
        raise Refusal(code, details)

    return tampering


def again(key=lambda call: call.method):
    """A `when` that holds from the second call with one key on."""

    def when(call):
        seen = key(call) in call.memory
        call.memory[key(call)] = True
        return seen

    return when


def put(**fields):
    """An edit that sets fields. A function gets the old value."""

    def edit(message):
        for name, value in fields.items():
            old = getattr(message, name)
            is_list = hasattr(old, "extend")
            new = value(list(old) if is_list else old) if callable(value) else value
            if is_list:
                del old[:]
                old.extend(new)
            else:
                setattr(message, name, new)

    return edit


def at(path, edit):
    """An edit of the message at a dotted path, or of each one if a list is there."""

    def apply(message):
        found = functools.reduce(getattr, path.split("."), message)
        for each in found if hasattr(found, "extend") else [found]:
            edit(each)

    return apply


def each(function):
    return lambda values: [function(value) for value in values]
