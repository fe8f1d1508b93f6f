"""Recorded calls for these tests, with upstream's own stubs where it has some."""

from smg_grpc_proto import sglang_scheduler_pb2 as pb

from sglang_scheduler._recording.call import Call

SERVICE = "/sglang.grpc.scheduler.SglangScheduler"
GENERATE, ABORT, HEALTH = (f"{SERVICE}/{name}" for name in ("Generate", "Abort", "HealthCheck"))
CHECK = "/grpc.health.v1.Health/Check"
NATIVE = "/sglang.api.v1.SglangService"
OLD_ID = "recorded-id"


def request(request_id=OLD_ID, prompt=(1, 2, 3), **sampling):
    tokenized = {"input_ids": prompt}
    return pb.GenerateRequest(request_id=request_id, tokenized=tokenized, sampling_params=sampling)


def chunk(token, request_id=OLD_ID):
    return pb.GenerateResponse(request_id=request_id, chunk={"token_ids": [token]})


def complete(token, request_id=OLD_ID, reason="length"):
    fields = {"output_ids": [token], "finish_reason": reason}
    return pb.GenerateResponse(request_id=request_id, complete=fields)


def data(*messages):
    return [each.SerializeToString(deterministic=True) for each in messages]


def call(sent, *replies, method=GENERATE, **fields):
    return Call(method, data(sent), data(*replies), **fields)
