"""Raw calls to `sglang.api.v1`, so that none of our client code is involved."""

import contextlib

import grpc

from sglang_scheduler import AdminClient
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb
from sglang_scheduler.proto.sglang_api_v1.sglang_api_v1_pb2_grpc import SglangServiceStub

from .servers import serve

PROMPT = list(b"Hello world")
ENDLESS = {"ignore_eos": True, "max_new_tokens": None, "use_remaining_context": True}


@contextlib.contextmanager
def served(model="sim", **flags):
    """Yields a server with `.stub`, `.channel` and `.admin`."""
    with (
        serve(model, **{"protocol": "sglang-api-v1", "enable_admin": True} | flags) as server,
        grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as channel,
        AdminClient(server.address) as server.admin,
    ):
        server.channel, server.stub = channel, SglangServiceStub(channel)
        yield server


def many(*items):
    return {"many": {"items": items}}


def batch(*prompts):
    return {"input_ids": many(*({"ids": prompt} for prompt in prompts))}


def request(prompt=PROMPT, **fields):
    """A greedy GenerateRequest. It takes the fields of SamplingParams too, and wraps in `one`."""
    sampling, own = {"temperature": 0, "max_new_tokens": 4}, {}
    if prompt is not None:
        own = (
            {"text": {"one": prompt}}
            if isinstance(prompt, str)
            else {"input_ids": {"one": {"ids": prompt}}}
        )
    for name, value in fields.items():
        is_sampling = name in pb.SamplingParams.DESCRIPTOR.fields_by_name
        kind = (pb.SamplingParams if is_sampling else pb.GenerateRequest).DESCRIPTOR
        wrapper = kind.fields_by_name[name].message_type
        is_bare = not (isinstance(value, dict) and {"one", "many"} & value.keys())
        is_wrapped = wrapper and wrapper.name.endswith("OrList") and is_bare
        (sampling if is_sampling else own)[name] = {"one": value} if is_wrapped else value
    return pb.GenerateRequest(**{"sampling_params": {"one": sampling}} | own)


def frames(call):
    items = list(call)
    assert all(item.HasField("frame") for item in items), items
    return [item.frame for item in items]


def answer(server, *arguments, **fields):
    (frame,) = frames(server.stub.Generate(request(*arguments, **fields)))
    return frame


def error(call, code=400):
    """The message of a call that has one item, which is an error, and then the status OK."""
    (item,) = call
    assert item.error.error.code == code, item
    return item.error.error.message


def status(method, message, code=grpc.StatusCode.INVALID_ARGUMENT):
    """The details of a call that fails with `code`, whether it is a stream or not."""
    call = method.future(message) if hasattr(method, "future") else method(message)
    with contextlib.suppress(grpc.RpcError):
        call.result() if hasattr(method, "future") else list(call)
    assert call.code() is code, call.details()
    return call.details()
