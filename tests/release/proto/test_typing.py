"""What `mypy --strict` makes of a user's script."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

# A line that must be refused ends in its error code.
SCRIPT = """\
import grpc
import grpc.aio
from typing_extensions import assert_type

from sglang_scheduler import AsyncSchedulerClient, SchedulerClient
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang.sglang_scheduler_pb2_grpc import SglangSchedulerStub


def blocking(channel: grpc.Channel) -> None:
    stub = SglangSchedulerStub(channel)
    assert_type(stub.Abort(pb.AbortRequest()), pb.AbortResponse)
    for response in stub.Generate(pb.GenerateRequest()):
        assert_type(response.chunk.token_ids[0], int)
    stub.Abort(pb.GenerateRequest())  # arg-type
    pb.SamplingParams(temprature=1)  # call-arg


async def concurrent(channel: grpc.aio.Channel) -> None:
    stub = SglangSchedulerStub(channel)
    assert_type(await stub.Abort(pb.AbortRequest()), pb.AbortResponse)
    async for response in stub.Generate(pb.GenerateRequest()):
        assert_type(response, pb.GenerateResponse)
    stub.Abort(pb.AbortRequest()).success  # attr-defined


async def clients(client: SchedulerClient, other: AsyncSchedulerClient) -> None:
    assert_type(client.embed("a"), list[float])
    assert_type(await other.embed(["a"]), list[list[float]])
    client.chat([{"role": "user", "content": "a"}], tool_choice="none", temperature=0)
    client.chat([], tool_choise="none")  # call-arg
    await other.generate("a", max_tokens=1)  # call-arg
"""


@pytest.mark.slow
def test_mypy_infers_sync_and_aio_calls_from_the_channel(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "script.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT / "python/client")},
        capture_output=True,
        text=True,
    )
    expected = [
        (str(number), line.partition("  # ")[2])
        for number, line in enumerate(SCRIPT.splitlines(), start=1)
        if "  # " in line
    ]
    errors = re.findall(r"^script.py:(\d+): error: .*\[([\w-]+)\]$", process.stdout, re.MULTILINE)
    assert errors == expected, process.stdout + process.stderr
