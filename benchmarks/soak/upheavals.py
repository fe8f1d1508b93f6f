"""The operator: changes weights, adapters and the cache under the callers' feet."""

import asyncio
import itertools
import json
import zlib

import grpc
import numpy as np
from safetensors.numpy import save

from sglang_scheduler.proto.admin import admin_pb2 as admin
from sglang_scheduler.proto.admin import admin_pb2_grpc
from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from .traffic import ADAPTERS, Traffic

# This layer feeds the KV, so a page that outlives its weights changes later outputs.
LAYER = "model.layers.0.self_attn.v_proj"
OUTPUTS, INPUTS, RANK = 32, 64, 4
LORA = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"]}


def noise(name: str, shapes: dict[str, tuple[int, int]]) -> bytes:
    chance = np.random.default_rng(zlib.crc32(name.encode()))
    return save({key: chance.normal(0, 0.2, shape).astype("f") for key, shape in shapes.items()})


class Upheavals:
    """Makes one administrative change at a time, on the event loop of the callers."""

    def __init__(self, channel: grpc.aio.Channel, traffic: Traffic) -> None:
        self.admin = admin_pb2_grpc.AdminStub(channel)
        self._traffic = traffic
        self._updates = itertools.count()

    async def prepare(self) -> None:
        """Records the solo runs, on both sets of weights."""
        for name in ADAPTERS if self._traffic.has_weights else ():
            await self._load(name)
        for _ in range(2):
            await self._traffic.run_alone(await self._update_weights())

    async def keep_going(self, stop: asyncio.Event, every_s: float) -> None:
        acts = {"weight updates": self._update_weights, "pauses": self._pause}
        acts |= {"adapter changes": self._change_adapters} if self._traffic.has_weights else {}
        for name, act in itertools.cycle([*acts.items(), *acts.items(), ("flushes", self._flush)]):
            await asyncio.sleep(every_s)
            if stop.is_set():
                return
            await act()
            self._traffic.counts[name] += 1

    async def _update_weights(self) -> str:
        number = next(self._updates)
        weights = "ab"[number % 2]
        version = f"{weights}{number}"
        if self._traffic.has_weights:
            data = noise(weights, {f"{LAYER}.weight": (OUTPUTS, INPUTS)})
            piece = admin.UpdateWeightsRequest(data=data, is_last=True, version=version)
            await self.admin.UpdateWeights(iter([piece]))
        else:
            await self.admin.SetWeightVersion(admin.SetWeightVersionRequest(version=version))
        self._traffic.weight_version = version
        return weights

    async def _load(self, name: str) -> None:
        shapes = {"lora_A": (RANK, INPUTS), "lora_B": (OUTPUTS, RANK)}
        data = noise(name, {f"{LAYER}.{half}.weight": shape for half, shape in shapes.items()})
        piece = admin.LoadAdapterRequest(
            data=data, is_last=True, name=name, config_json=json.dumps(LORA)
        )
        await self.admin.LoadAdapter(iter([piece]))

    async def _change_adapters(self) -> None:
        await self._traffic.stub.UnloadLoRAAdapter(pb.UnloadLoRAAdapterRequest(lora_id="fickle"))
        await asyncio.sleep(0.1)
        for name in ADAPTERS:
            await self._load(name)

    async def _pause(self) -> None:
        mode = ("retract", "in_place")[self._traffic.counts["pauses"] % 2]
        await self.admin.Pause(admin.PauseRequest(mode=mode))
        await asyncio.sleep(0.05)
        await self.admin.Resume(admin.ResumeRequest())

    async def _flush(self) -> None:
        """Keep the callers back and flush the cache, which needs an idle server."""
        self._traffic.is_open.clear()
        await self.admin.AbortAll(admin.AbortAllRequest())
        reply = await self._traffic.stub.FlushCache(common_pb2.FlushCacheRequest(timeout_s=60))
        if not reply.success:
            self._traffic.faults.append(f"a flush failed: {reply.message}")
        self._traffic.is_open.set()
