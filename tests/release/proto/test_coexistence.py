"""Our stubs beside upstream's. Descriptor pools are per process, so each case gets its own."""

import os
import subprocess
import sys

import pytest

OURS = """
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as ours
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as ours_grpc

import sglang_scheduler.proto.admin.admin_pb2_grpc
import sglang_scheduler.proto.handoff.handoff_pb2_grpc
import sglang_scheduler.proto.sglang_0_5_3rc0.sglang_scheduler_pb2_grpc
import sglang_scheduler.proto.sglang_0_5_3rc2.sglang_scheduler_pb2_grpc
import sglang_scheduler.proto.sglang_0_5_6.sglang_scheduler_pb2_grpc
import sglang_scheduler.proto.sglang_api_v1.sglang_api_v1_pb2_grpc
import sglang_scheduler.proto.sglang_smg.sglang_scheduler_pb2_grpc
import sglang_scheduler.proto.vllm_native.vllm_native_pb2_grpc
from sglang_scheduler.proto.vllm import vllm_engine_pb2 as ours_vllm
"""

UPSTREAM = """
from smg_grpc_proto.generated import sglang_scheduler_pb2 as theirs
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as theirs_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as theirs_vllm
"""

# No package has plain stubs of the native services, so this registers their names as those would.
PLAIN_NATIVE = """
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, struct_pb2

import sglang_scheduler.proto

for schema in ("sglang_api_v1", "vllm_native"):
    data = Path(*sglang_scheduler.proto.__path__, schema, "descriptors.binpb").read_bytes()
    file = descriptor_pb2.FileDescriptorSet.FromString(data).file[-1]
    descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
descriptor_pool.Default().FindMessageTypeByName("sglang.api.v1.GenerateRequest")
descriptor_pool.Default().FindMessageTypeByName("vllm.GenerateRequest")
"""

CALL_EACH_OTHER = """
import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.internal import api_implementation
from google.protobuf.struct_pb2 import Struct

print(api_implementation.Type())


def call(client, client_grpc, served, served_grpc):
    class Worker(served_grpc.SglangSchedulerServicer):
        def Generate(self, request, context):
            seed = int(request.sampling_params.custom_params["sampling_seed"])
            yield served.GenerateResponse(complete={"output_ids": [seed]})

    server = grpc.server(ThreadPoolExecutor(1))
    served_grpc.add_SglangSchedulerServicer_to_server(Worker(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()

    params = Struct()
    params["sampling_seed"] = 7
    request = client.GenerateRequest()
    request.sampling_params.custom_params.CopyFrom(params)
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        [response] = client_grpc.SglangSchedulerStub(channel).Generate(request)
    server.stop(None).wait()
    return response


print(*call(theirs, theirs_grpc, ours, ours_grpc).complete.output_ids)
response = call(ours, ours_grpc, theirs, theirs_grpc)
print(*pickle.loads(pickle.dumps(response)).complete.output_ids)
seeded = ours_vllm.SamplingParams(seed=7).SerializeToString()
print(theirs_vllm.SamplingParams.FromString(seeded).seed)
"""


@pytest.mark.parametrize("runtime", ["upb", "python"])
@pytest.mark.parametrize(
    "imports",
    [(OURS, UPSTREAM, PLAIN_NATIVE), (PLAIN_NATIVE, UPSTREAM, OURS)],
    ids=["ours first", "upstream first"],
)
def test_both_sets_of_stubs_load_and_call_each_other(runtime, imports):
    process = subprocess.run(
        [sys.executable, "-c", "\n".join([*imports, CALL_EACH_OTHER])],
        env={**os.environ, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": runtime},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == [runtime, "7", "7", "7"]
