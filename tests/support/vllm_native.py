"""Calls to vLLM's own services."""

import contextlib
from functools import partial
from types import SimpleNamespace

import grpc
import pytest

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from .servers import serve
from .upstream import PROMPT

GROUPS = ("sampling", "decoding", "stopping", "response", "kv")


def request(prompt=PROMPT, **fields):
    """Greedy and short, with ids. Each field goes into the group that has it."""
    fields = {"temperature": 0, "max_new_tokens": 6, "output_token_ids": True, **fields}
    fields |= {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    for group in GROUPS:
        names = pb.GenerateRequest.DESCRIPTOR.fields_by_name[group].message_type.fields_by_name
        fields[group] = {name: fields.pop(name) for name in names if name in fields}
    return pb.GenerateRequest(**fields)


def connect(channel, **options):
    """Its `generate` and `stream` take what `request` does, and `control.Method` takes fields."""
    codec = pb.GenerateRequest.SerializeToString, pb.GenerateResponse.FromString
    options = {"timeout": 60, **options}
    whole = partial(channel.unary_unary("/vllm.Inference/Generate", *codec), **options)
    streamed = partial(channel.unary_stream("/vllm.Inference/GenerateStream", *codec), **options)

    def control(method, **fields):
        kind, reply = getattr(pb, method.input_type.name), getattr(pb, method.output_type.name)
        path = f"/vllm.Control/{method.name}"
        call = channel.unary_unary(path, kind.SerializeToString, reply.FromString)
        return call(kind(**fields), **options)

    methods = pb.DESCRIPTOR.services_by_name["Control"].methods
    return SimpleNamespace(
        channel=channel,
        whole=whole,
        streamed=streamed,
        generate=lambda *prompt, **fields: whole(request(*prompt, **fields)),
        stream=lambda *prompt, **fields: streamed(request(*prompt, **fields)),
        control=SimpleNamespace(**{each.name: partial(control, each) for each in methods}),
    )


@contextlib.contextmanager
def served(model="sim", **flags):
    """Yields what `connect` gives, with the `server` behind it."""
    with (
        serve(model, protocol="vllm-native", **flags) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        worker = connect(channel)
        worker.server = server
        yield worker


def failure(call, *arguments, **fields):
    """The status's name and its text, as one string."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **fields)
    return f"{raised.value.code().name} {raised.value.details()}"


def ids_of(responses):
    return [token for each in responses for token in each.outputs.token_ids]
