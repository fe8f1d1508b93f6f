"""A worker with its admin service, on raw stubs."""

import contextlib
from types import SimpleNamespace

import grpc
from safetensors.torch import save

from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.proto.admin import admin_pb2_grpc

from .foreign import trained as trained
from .servers import eventually, serve
from .upstream import completes, request, rpc

PROMPT = list(range(40, 80))
SCORED = {"max_new_tokens": 12, "ignore_eos": True, "return_logprob": True}


def pieces(data, version="", size=50_001):
    for start in range(0, len(data), size):
        yield pb.UpdateWeightsRequest(data=data[start : start + size])
    yield pb.UpdateWeightsRequest(is_last=True, version=version)


def as_bytes(tensors):
    return save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})


@contextlib.contextmanager
def worker(model="tiny", **flags):
    with (
        serve(model, **{"enable_admin": True, "skip_tokenizer_init": True, **flags}) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        admin, stub = admin_pb2_grpc.AdminStub(channel), rpc.SglangSchedulerStub(channel)

        def start(prompt=PROMPT, **fields):
            return stub.Generate(request(prompt, **SCORED | fields), timeout=120)

        def answer(prompt=PROMPT, **fields):
            return completes(start(prompt, **fields))[0]

        def update(tensors, version=""):
            return admin.UpdateWeights(pieces(as_bytes(tensors), version)).version

        def state():
            return admin.GetState(pb.GetStateRequest())

        def midway(prompts, mode="in_place", **fields):
            """Starts requests, and pauses once each has some of its tokens."""
            admin.Pause(pb.PauseRequest(mode="in_place"))
            calls = [start(prompt, **{"max_new_tokens": 300, **fields}) for prompt in prompts]
            eventually(lambda: state().waiting == len(calls))
            steps = state().steps
            admin.SetState(pb.Settings(step_delay_s=0.02))
            admin.Resume(pb.ResumeRequest())
            eventually(lambda: state().steps > steps + 4)
            admin.Pause(pb.PauseRequest(mode=mode))
            admin.SetState(pb.Settings(step_delay_s=0))
            return calls

        def resume():
            admin.Resume(pb.ResumeRequest())

        yield SimpleNamespace(**locals())


def fresh_answer(model, prompt=PROMPT, flags=(), **fields):
    with worker(model, **dict(flags)) as fresh:
        return fresh.answer(prompt, **fields)


def versions(call):
    return dict(call.trailing_metadata())["weight-versions"]
