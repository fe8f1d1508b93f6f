"""The bad neighbour: abandons slow work, sends bursts, and takes the server's memory away."""

import asyncio
import contextlib
import itertools
import json
import random
import re
import resource
import struct
import time
from collections.abc import Iterator
from pathlib import Path

import grpc

from sglang_scheduler.proto.admin import admin_pb2 as admin
from sglang_scheduler.proto.admin import admin_pb2_grpc
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from .replies import HANG_S, Code
from .traffic import Traffic
from .upheavals import INPUTS, LAYER, LORA, OUTPUTS, noise

BURST = 2000  # With the steady callers, this many still fit the queue.
SPARE_BYTES = 256 << 20
_GAVE_UP = (Code.CANCELLED, Code.DEADLINE_EXCEEDED)


def slow_constraint(number: int) -> dict[str, str]:
    """Return a legal constraint that takes over 20 s to compile, and that no cache has."""
    if number % 2:
        return {"regex": f"{number}" + r"\pL" * 300_000}
    patterns = {f"^p{number}_{i}x.*$": {"type": "integer"} for i in range(15_000)}
    return {"json_schema": json.dumps({"type": "object", "patternProperties": patterns})}


@contextlib.contextmanager
def capped(pid: int) -> Iterator[None]:
    """Let the process have only a little more memory than it has now."""
    (held_kb,) = re.findall(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    soft, hard = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (int(held_kb) * 1024 + SPARE_BYTES, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_DATA, (soft, hard))


class Abuse:
    """Does one harmful thing at a time, on the callers' event loop. None may harm the callers."""

    def __init__(self, pid: int, traffic: Traffic, seed: int) -> None:
        self._pid, self._traffic = pid, traffic
        self._chance, self._numbers = random.Random(seed), itertools.count()

    async def keep_going(self, stop: asyncio.Event, every_s: float) -> None:
        acts = {"abandoned grammars": self._abandon_grammars, "bursts": self._burst}
        acts |= {"abandoned uploads": self._abandon_upload} if self._traffic.has_weights else {}
        acts |= {"memory caps": self._cap_memory} if hasattr(resource, "prlimit") else {}
        for name, act in itertools.cycle(acts.items()):
            await asyncio.sleep(every_s)
            if stop.is_set():
                return
            await act()
            self._traffic.counts[name] += 1

    async def _generate(self, timeout_s: float, **params: object) -> grpc.StatusCode:
        await self._traffic.is_open.wait()
        request = pb.GenerateRequest(
            request_id=f"abuse {next(self._numbers)}",
            tokenized={"input_ids": [1, 2]},
            sampling_params={"max_new_tokens": 1, **params},
        )
        call = self._traffic.stub.Generate(request, timeout=timeout_s)
        with contextlib.suppress(grpc.RpcError):
            async for _ in call:
                pass
        return await call.code()

    async def _upload(self, rpc: str, pieces: Iterator[object], timeout_s: float) -> Code:
        """grpc.aio would report INTERNAL, whatever the status, if a call ended during a write."""
        with grpc.insecure_channel(self._traffic.address) as channel:
            call = getattr(admin_pb2_grpc.AdminStub(channel), rpc).future(pieces, timeout_s)
            code: Code = await asyncio.to_thread(call.code)
        return code

    def _expect(self, act: str, codes: list[grpc.StatusCode], *allowed: grpc.StatusCode) -> None:
        if wrong := set(codes).difference(allowed):
            self._traffic.faults.append(f"{act} ended in {sorted(code.name for code in wrong)}")

    async def _abandon_grammars(self) -> None:
        calls = [
            self._generate(self._chance.uniform(0.1, 1), **slow_constraint(next(self._numbers)))
            for _ in range(5)
        ]
        # An abort of everything, before a flush, ends a call with OK.
        self._expect("a slow grammar", await asyncio.gather(*calls), Code.OK, *_GAVE_UP)

    async def _burst(self) -> None:
        codes = await asyncio.gather(*(self._generate(HANG_S) for _ in range(BURST)))
        self._expect("a burst", codes, Code.OK)

    async def _abandon_upload(self) -> None:
        """If these weights were ever swapped in, the callers' samples would differ."""
        data = noise("abandoned", {f"{LAYER}.weight": (OUTPUTS, INPUTS)})

        piece = admin.UpdateWeightsRequest(data=data[: self._chance.randint(1, len(data))])

        def pieces() -> Iterator[object]:
            yield piece
            time.sleep(1)

        code = await self._upload("UpdateWeights", pieces(), self._chance.uniform(0.05, 0.5))
        self._expect("an abandoned upload", [code], *_GAVE_UP)

    async def _cap_memory(self) -> None:
        with self._traffic.short_of_memory(), capped(self._pid):
            await asyncio.sleep(0.5)
            if self._traffic.has_weights:
                code = await self._upload("LoadAdapter", iter([_huge_adapter()]), HANG_S)
                self._expect("too large an upload", [code], Code.RESOURCE_EXHAUSTED)
            code = await self._generate(1, **slow_constraint(next(self._numbers)))
            self._expect("a capped grammar", [code], Code.OK, Code.RESOURCE_EXHAUSTED, *_GAVE_UP)


def _huge_adapter() -> admin.LoadAdapterRequest:
    """Return the start of an upload whose one tensor is far larger than the spare memory."""
    size = 8 * SPARE_BYTES
    tensor = {"dtype": "F32", "shape": [size // 4 // INPUTS, INPUTS], "data_offsets": [0, size]}
    header = json.dumps({f"{LAYER}.lora_A.weight": tensor}).encode()
    data = struct.pack("<Q", len(header)) + header + bytes(1024)
    return admin.LoadAdapterRequest(data=data, name="huge", config_json=json.dumps(LORA))
