"""A trainer's process, which reaches the worker only through AReaL's own SGLang client.

It writes what AReaL made of its rollouts to rollouts.json.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from areal.api import ModelAllocation, ModelRequest, ParamSpec, RolloutWorkflow, WeightUpdateMeta
from areal.api.cli_args import GenerationHyperparameters, NameResolveConfig
from areal.engine.core.distributed import init_custom_process_group
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.utils import name_resolve, names
from safetensors.torch import load_file

from sglang_scheduler import AdminClient
from tests.support.servers import eventually
from tests.support.stores import master_port

RUN = {"experiment_name": "test", "trial_name": "test"}


class OneTurn(RolloutWorkflow):
    async def arun_episode(self, engine, data):
        settings = GenerationHyperparameters(
            max_new_tokens=data["length"], greedy=True, ignore_eos=True
        )
        reply = await engine.agenerate(ModelRequest(input_ids=data["prompt"], gconfig=settings))
        start, length = len(data["prompt"]), len(reply.output_tokens)
        columns = {
            "input_ids": data["prompt"] + reply.output_tokens,
            "attention_mask": [1] * (start + length),
            "loss_mask": [0] * start + [1] * length,
            "logprobs": [0.0] * start + reply.output_logprobs,
            "versions": [-1] * start + reply.output_versions,
        }
        return {name: torch.tensor([values]) for name, values in columns.items()}


def broadcast_weights(engine, folder):
    state = load_file(folder / "model.safetensors")
    with master_port() as port:
        meta = WeightUpdateMeta(
            type="xccl",
            gen_allocation=ModelAllocation.from_str("sglang:d1"),
            nccl_master_address="127.0.0.1",
            nccl_master_port=port,
            nccl_group_name="update_weight_group",
        )
        joined = engine.init_weights_update_group(meta)
        group = init_custom_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", None, 2, 0, group_name=meta.nccl_group_name
        )
        joined.result()
        for bucket in (sorted(state)[:3], sorted(state)[3:]):
            specs = [ParamSpec(name, tuple(state[name].shape), "float32") for name in bucket]
            updated = engine.update_weights_from_distributed(meta, specs)
            for name in bucket:
                dist.broadcast(state[name], 0, group=group)
            updated.result()


def load_weights(engine, folder):
    name_resolve.add(names.update_weights_from_disk(*RUN.values(), 1), str(time.time()))
    meta = WeightUpdateMeta(type="disk", path=str(folder), clear_checkpoint_after_load=False)
    engine.update_weights_from_disk(meta).result()


def train(engine, observer, folder):
    """`observer` only slows the worker and watches it, so that the pause falls in mid-rollout."""
    prompts = [{"prompt": list(range(start, start + 9)), "length": 6} for start in (40, 60)]
    first = engine.rollout_batch(prompts, OneTurn())

    observer.set_state(step_delay_s=0.2)
    steps = observer.state().steps
    engine.submit({"prompt": list(range(70, 80)), "length": 200}, OneTurn())
    eventually(lambda: observer.state().steps > steps + 2)
    engine.pause_generation()
    eventually(lambda: observer.state().waiting)  # AReaL has asked for the rest of its tokens.
    observer.set_state(step_delay_s=0)
    broadcast_weights(engine, folder / "1")
    engine.set_version(1)
    engine.continue_generation()
    interrupted = engine.wait(1, timeout=120)

    engine.pause_generation()
    load_weights(engine, folder / "2")
    engine.set_version(2)
    engine.offload()
    engine.onload()
    engine.continue_generation()
    # `compute_logp` is left out, as it cannot read the null that starts SGLang's prompt logprobs.
    last = engine.rollout_batch(prompts, OneTurn())
    return [{k: v[0].tolist() for k, v in each.items()} for each in (*first, *interrupted, *last)]


def main(http_address, grpc_address, folder):
    name_resolve.reconfigure(NameResolveConfig(nfs_record_root=str(folder / "names")))
    engine = RemoteSGLangEngine.from_pretrained(
        max_concurrent_rollouts=4,
        max_head_offpolicyness=8,
        request_retries=1,
        fileroot=str(folder),
        **RUN,
    )
    engine.initialize(addr=http_address)
    try:
        with AdminClient(grpc_address) as observer:
            (folder / "rollouts.json").write_text(json.dumps(train(engine, observer, folder)))
    finally:
        engine.destroy()


if __name__ == "__main__":
    main(*sys.argv[1:3], Path(sys.argv[3]))
