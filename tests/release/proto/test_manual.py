"""The Python in docs/reference/stubs.md runs."""

import re
from concurrent.futures import ThreadPoolExecutor

import grpc

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as pb_grpc
from tests.support.paths import ROOT

MANUAL = ROOT / "docs/reference/stubs.md"


class Echo(pb_grpc.SglangSchedulerServicer):
    def Generate(self, request, context):
        yield pb.GenerateResponse(complete={"output_ids": request.tokenized.input_ids})


def test_the_example_calls_a_worker(capsys):
    [code] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    server = grpc.server(ThreadPoolExecutor(1))
    pb_grpc.add_SglangSchedulerServicer_to_server(Echo(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert "127.0.0.1:30000" in code
        exec(code.replace("127.0.0.1:30000", f"127.0.0.1:{port}"), {})
    finally:
        server.stop(None).wait()
    assert capsys.readouterr().out == "[1, 2, 3]\n"
