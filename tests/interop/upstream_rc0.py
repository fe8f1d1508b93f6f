"""Runs the stubs and the servicer of sglang 0.5.3rc0, from the folder that is its first argument.

It is a process of its own, because those stubs take the names that smg-grpc-proto's have.
"""

import asyncio
import importlib.abc
import importlib.machinery
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_reflection.v1alpha import reflection

REAL = (
    *("grpc.sglang_scheduler_pb2", "grpc.sglang_scheduler_pb2_grpc", "entrypoints.grpc_server"),
    *("managers.io_struct", "sampling.sampling_params"),
)


class Release(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Loads the modules in `REAL` from the release, and mocks the rest of it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def find_spec(self, name, path, target=None):
        if name.removeprefix("sglang.srt.") in REAL:
            beside = self.folder.joinpath(*name.split(".")[:-1])
            return importlib.machinery.PathFinder.find_spec(name, [str(beside)])
        is_ours = name.partition(".")[0] == "sglang"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module):
        if module.__name__ != "sglang.srt.grpc":  # Its members are the real stubs.
            module.__getattr__ = lambda name: MagicMock(name=name)
        module.get_exception_traceback = lambda: "Traceback"


class Manager:
    """A sample first spells out the parameters that reached the engine, and then counts from 100.

    With "wait" in its id, it goes no further than its first token until it is aborted.
    """

    gracefully_exit = False

    def __init__(self):
        self.rid_to_state = {}

    def auto_create_handle_loop(self):
        pass

    async def generate_request(self, obj, request_id, grpc_context=None):
        params, queue = obj.sampling_params, asyncio.Queue()
        self.rid_to_state[request_id] = queue
        ids = [*obj.input_ids, params.top_k, params.min_new_tokens, int(params.ignore_eos)]
        ids = [*ids, *range(100, 120)][: params.max_new_tokens]
        stops = params.stop_token_ids or ()
        ids = ids[: next((at + 1 for at, each in enumerate(ids) if each in stops), None)]
        for at, token_id in enumerate(ids[: 1 if "wait" in request_id else None], 1):
            # The real manager prints the reason, so it never equals the word that is looked for.
            meta = {"finish_reason": str({"type": "length"})}
            queue.put_nowait(
                {"token_ids": [token_id], "finished": at == len(ids), "meta_info": meta}
            )
        return queue

    async def abort_request(self, request_id):
        if queue := self.rid_to_state.pop(request_id, None):
            queue.put_nowait({"error": "Request aborted", "abort": True})
        return queue is not None


def mend(servicer):
    """Put right the keyword and the float that make every Generate of the release fail."""
    request = servicer.TokenizedGenerateReqInput
    chunk = servicer.sglang_scheduler_pb2.GenerateStreamChunk
    servicer.TokenizedGenerateReqInput = lambda lora_path=None, **k: request(lora_id=lora_path, **k)
    servicer.sglang_scheduler_pb2.GenerateStreamChunk = lambda queue_time, **k: chunk(**k)


async def serve(rpc, state):
    """Print the port of the servicer, which is "mended" or "as-released"."""
    servicer = importlib.import_module("sglang.srt.entrypoints.grpc_server")
    if state == "mended":
        mend(servicer)
    server = grpc.aio.server()
    service = servicer.SGLangSchedulerServicer(Manager(), None, {})
    rpc.add_SglangSchedulerServicer_to_server(service, server)
    services = ["sglang.grpc.scheduler.SglangScheduler", reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


def call(pb, rpc, address, calls):
    """Print the replies to each request, which is given under its RPC's name."""
    answers = {}
    with grpc.insecure_channel(address) as channel:
        for name, fields in json.loads(calls).items():
            request = ParseDict(fields, getattr(pb, f"{name}Request")())
            reply = getattr(rpc.SglangSchedulerStub(channel), name)(request, timeout=60)
            replies = reply if name == "Generate" else [reply]
            answers[name] = [MessageToDict(r, preserving_proto_field_name=True) for r in replies]
    print(json.dumps(answers))


def main(folder, job, *arguments):
    sys.meta_path.insert(0, Release(folder))
    pb = importlib.import_module("sglang.srt.grpc.sglang_scheduler_pb2")
    rpc = importlib.import_module("sglang.srt.grpc.sglang_scheduler_pb2_grpc")
    if job == "schema":
        print(pb.DESCRIPTOR.serialized_pb.hex())
    elif job == "call":
        call(pb, rpc, *arguments)
    else:
        asyncio.run(serve(rpc, *arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
