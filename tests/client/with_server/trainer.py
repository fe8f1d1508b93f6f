"""A trainer's process: rank 0 of a gloo group, which doubles one weight and transposes another."""

import asyncio
import contextlib
import sys
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from sglang_scheduler import AdminClient, AsyncAdminClient
from tests.support.blocking import Blocking
from tests.support.stores import master_port

NORM, SQUARE = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"


def as_tensor(weight):
    return torch.frombuffer(weight.data, dtype=getattr(torch, weight.dtype)).view(weight.shape)


def train(admin, port, version):
    join = partial(
        dist.init_process_group,
        "gloo",
        f"tcp://127.0.0.1:{port}",
        rank=0,
        world_size=2,
        timeout=timedelta(seconds=60),
    )
    admin.init_weights_group("127.0.0.1", port, join=join)
    tensors = {
        NORM: as_tensor(admin.get_weight(NORM)).requires_grad_() * 2,
        SQUARE: as_tensor(admin.get_weight(SQUARE)).T,
    }
    broadcast = partial(dist.broadcast, src=0)
    print(admin.update_weights_from_group(tensors, broadcast=broadcast, version=version))
    admin.destroy_weights_group()
    dist.destroy_process_group()


if __name__ == "__main__":
    blocking_address, asyncio_address = sys.argv[1:]
    with AdminClient(blocking_address) as admin, master_port() as port:
        train(admin, port, "blocking")
    with (
        contextlib.closing(asyncio.new_event_loop()) as loop,
        Blocking(AsyncAdminClient(asyncio_address), loop) as admin,
        master_port() as port,
    ):
        train(admin, port, "asyncio")
