"""Soaks sim and tiny at once, and exits with status 1 on any fault."""

import argparse
import asyncio
import random
import statistics
import time

import aiohttp
import grpc

from benchmarks.sim import resident_mb
from sglang_ref_server.testing import Server
from sglang_scheduler.proto.admin import admin_pb2 as admin
from sglang_scheduler.proto.sglang import common_pb2

from .abuse import Abuse
from .http_calls import HttpCalls
from .traffic import Traffic
from .upheavals import Upheavals

# Each model gets a number of streams, and a KV pool that is too small for them.
LOADS = {"sim": (512, 1280), "tiny": (32, 768)}
MOST_GROWTH = 1.05
# A shorter run is still filling the journal and the allocator's arenas.
SETTLED_AFTER_S = 300


async def leftovers(traffic: Traffic, upheavals: Upheavals) -> list[str]:
    """List what the server still keeps once its callers have gone."""
    await traffic.stub.FlushCache(common_pb2.FlushCacheRequest(timeout_s=30))
    state = await upheavals.admin.GetState(admin.GetStateRequest())
    names = ("running", "waiting", "preparing", "used_pages", "cached_pages")
    faults = [f"{name} is {count} when idle" for name in names if (count := getattr(state, name))]
    arrived = (await upheavals.admin.ReadJournal(admin.ReadJournalRequest())).calls[-1].number
    try:
        await upheavals.admin.ReadJournal(admin.ReadJournalRequest(ended=arrived), timeout=30)
    except grpc.RpcError:
        faults.append(f"not all of the {arrived} calls that arrived have ended")
    return faults


async def soak(model: str, server: Server, seconds: float, seed: int) -> list[str]:
    streams, stop, sizes_mb = LOADS[model][0], asyncio.Event(), []
    options = [("grpc.max_receive_message_length", -1)]
    async with (
        grpc.aio.insecure_channel(server.address, options) as channel,
        aiohttp.ClientSession(server.http_url, connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        traffic = Traffic(server.address, channel, HttpCalls(session), has_weights=model != "sim")
        upheavals = Upheavals(channel, traffic)
        await upheavals.prepare()
        if model == "sim":  # At full speed sim outruns its callers, and its pool never fills.
            await upheavals.admin.SetState(admin.Settings(step_delay_s=0.02))
        traffic.is_open.set()
        work = asyncio.gather(
            upheavals.keep_going(stop, every_s=min(3, seconds / 12)),
            Abuse(server.pid, traffic, seed).keep_going(stop, min(5, seconds / 24)),
            *(traffic.keep_calling(random.Random(f"{seed} {i}"), stop) for i in range(streams)),
        )
        deadline, fullest = time.monotonic() + seconds, 0.0
        while time.monotonic() < deadline and not work.done():
            await asyncio.wait([work], timeout=seconds / 100)
            sizes_mb.append(await asyncio.to_thread(resident_mb, server.pid))
            state = await upheavals.admin.GetState(admin.GetStateRequest())
            fullest = max(fullest, state.used_pages / state.total_pages)
        stop.set()
        await work
        faults = traffic.faults + await leftovers(traffic, upheavals)

    fifth = max(1, len(sizes_mb) // 5)
    early, late = map(statistics.median, (sizes_mb[-3 * fifth :][:fifth], sizes_mb[-fifth:]))
    if seconds >= SETTLED_AFTER_S and late > early * MOST_GROWTH:
        faults.append(f"memory grew from {early:.0f} to {late:.0f} MB")
    if not traffic.counts["samples compared with solo runs"]:
        faults.append("no sample finished")
    print(f"{model}: {streams} streams for {seconds:g} s")
    for name, count in sorted(traffic.counts.items()):
        print(f"  {name:36}{count:12,}")
    print(f"  {'most of the pool in use':36}{fullest:12.0%}")
    print(f"  {'MB resident, middle and last fifth':36}{early:12.1f}{late:8.1f}")
    return [f"{model}: {fault}" for fault in faults]


async def soak_all(servers: dict[str, Server], seconds: float, seed: int) -> list[str]:
    results = await asyncio.gather(*(soak(*each, seconds, seed) for each in servers.items()))
    return [fault for faults in results for fault in faults]


def start(model: str) -> Server:
    flags = {"context_length": 256, "page_size": 4, "chunked_prefill_size": 128, "http_port": 0}
    flags |= {"threads": 1} if model == "tiny" else {}
    return Server(model, device="cpu", max_total_tokens=LOADS[model][1], **flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with start("sim") as sim, start("tiny") as tiny:
        servers = {"sim": sim, "tiny": tiny}
        faults = asyncio.run(soak_all(servers, options.seconds, options.seed))
        for model, server in servers.items():
            if (place := server.log.find("Traceback")) >= 0:
                faults.append(f"{model} logged: {server.log[place : place + 2000]}")
    if options.seconds < SETTLED_AFTER_S:
        print(f"Memory is judged only in runs of {SETTLED_AFTER_S} s or more.")
    print(f"{len(faults)} faults", *faults[:20], sep="\n")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
