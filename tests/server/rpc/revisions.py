"""A stand-in for one revision of SGLang, with a stub of that revision's own schema."""

import contextlib
import importlib
import uuid
from types import SimpleNamespace

import grpc

from tests.support import upstream
from tests.support.servers import serve
from tests.support.upstream import PROMPT

SMG, OLD, RC2, RC0 = "sglang-smg", "sglang-0.5.6", "sglang-0.5.3rc2", "sglang-0.5.3rc0"


@contextlib.contextmanager
def revision(name, **flags):
    package = f"sglang_scheduler.proto.{name.replace('-', '_').replace('.', '_')}"
    pb = upstream.pb if name == SMG else importlib.import_module(f"{package}.sglang_scheduler_pb2")
    rpc = upstream.rpc if name == SMG else importlib.import_module(f"{pb.__name__}_grpc")
    with serve(protocol=name, **flags) as server, grpc.insecure_channel(server.address) as channel:
        stub = rpc.SglangSchedulerStub(channel)

        def generate(prompt=PROMPT, **fields):
            fields = {"top_k": 1, "max_new_tokens": 4, "logprob_start_len": -1, **fields}
            own = pb.SamplingParams.DESCRIPTOR.fields_by_name
            params = {key: fields.pop(key) for key in list(fields) if key in own}
            fields = {"request_id": uuid.uuid4().hex, "tokenized": {"input_ids": prompt}, **fields}
            return stub.Generate(pb.GenerateRequest(sampling_params=params, **fields))

        yield SimpleNamespace(pb=pb, stub=stub, generate=generate, channel=channel, server=server)
