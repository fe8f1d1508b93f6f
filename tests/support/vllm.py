"""Calls to the vLLM service, made with upstream's published stubs."""

import contextlib
import uuid

import grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as rpc

from .upstream import PROMPT, completes


@contextlib.contextmanager
def connect(address):
    with grpc.insecure_channel(address) as channel:
        yield rpc.VllmEngineStub(channel)


def request(prompt=PROMPT, **fields):
    """Greedy and short, unless `fields` of either message say otherwise."""
    fields = {"temperature": 0, "max_tokens": 6, "request_id": uuid.uuid4().hex, **fields}
    fields |= {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
    sampling = pb.SamplingParams.DESCRIPTOR.fields_by_name
    return pb.GenerateRequest(
        sampling_params={name: value for name, value in fields.items() if name in sampling},
        **{name: value for name, value in fields.items() if name not in sampling},
    )


def generate(stub, prompt=PROMPT, **fields):
    (complete,) = completes(stub.Generate(request(prompt, **fields)))
    return complete
