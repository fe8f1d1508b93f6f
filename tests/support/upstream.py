"""Calls made with upstream's published stubs, so that none of our client code is involved."""

import contextlib
import uuid

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as rpc

__all__ = ["common", "completes", "connect", "pb", "refusal", "request"]

PROMPT = list(b"Hello world")


@contextlib.contextmanager
def connect(address, options=()):
    options = [("grpc.max_receive_message_length", -1), *options]
    with grpc.insecure_channel(address, options) as channel:
        yield rpc.SglangSchedulerStub(channel)


def request(prompt=PROMPT, **fields):
    """A GenerateRequest. Fields of SamplingParams and `seed` may be given directly."""
    if "seed" in fields:
        fields["custom_params"] = {
            **fields.get("custom_params", {}),
            "sampling_seed": fields.pop("seed"),
        }
    sampling = pb.SamplingParams.DESCRIPTOR.fields_by_name
    return pb.GenerateRequest(
        **{
            "request_id": uuid.uuid4().hex,
            "tokenized": {"input_ids": prompt},
            "logprob_start_len": -1,
            "sampling_params": {name: value for name, value in fields.items() if name in sampling},
            **{name: value for name, value in fields.items() if name not in sampling},
        }
    )


def completes(responses):
    return [response.complete for response in responses if response.HasField("complete")]


def refusal(call, code=grpc.StatusCode.INVALID_ARGUMENT):
    """The message of a stream that fails with `code` before it sends anything."""
    with pytest.raises(grpc.RpcError) as failure:
        next(call)
    assert failure.value.code() == code, failure.value.details()
    return failure.value.details()


def sized(make, size):
    """The message that `make` gives for some padding, with exactly `size` bytes."""
    length = size
    while excess := (message := make("x" * length)).ByteSize() - size:
        length -= excess
    return message
