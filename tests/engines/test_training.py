"""One training loop, which is given nothing but an address: a real engine's, or our server's."""

import socket
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from sglang_ref_server.testing import Server
from sglang_scheduler import AdminClient, SchedulerClient, ServerError
from tests.engines.answers import PROMPT_IDS
from tests.engines.services import ADMIN_KEY, HTTP
from tests.support.oracle import TOLERANCE
from tests.support.stores import master_port

GROUP = "policy"


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])


def named_group(port):
    """Rank 0 of a group with the keys that SGLang's trainers give theirs."""
    store = dist.TCPStore("127.0.0.1", port)
    for prefix in (GROUP, f"{GROUP}/", "cpu/"):
        store = dist.PrefixStore(prefix, store)
    return dist.ProcessGroupGloo(store, 0, 2, timedelta(minutes=5))


def scores(model, token_ids):
    logits = model(torch.tensor([PROMPT_IDS + token_ids])).logits[0, len(PROMPT_IDS) - 1 : -1]
    return logits.log_softmax(dim=1)[range(len(token_ids)), token_ids]


def rollout(client, model, version):
    """Return the sampled tokens and their logprobs, which must be the trainer's own."""
    options = {"temperature": 1, "top_p": 1, "ignore_eos": True, "logprobs": True}
    result = client.generate(PROMPT_IDS, max_new_tokens=8, **options)
    (sample,) = result.completions
    logprobs = [each.logprob for each in sample.logprobs]
    assert result.weight_versions == [version] and len(logprobs) == 8
    assert logprobs == pytest.approx(scores(model, sample.token_ids).tolist(), abs=TOLERANCE)
    return sample.token_ids, logprobs


def train(address, folder):
    model, untrained = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for _ in range(2)
    )
    groups = []
    with (
        SchedulerClient(address, tokenizer=folder) as client,
        AdminClient(address, api_key=ADMIN_KEY) as admin,
        master_port() as port,
    ):
        admin.init_weights_group(
            "127.0.0.1",
            port,
            join=lambda: groups.append(named_group(port)),
            group_name=GROUP,
            backend="gloo",
        )
        try:
            token_ids, _ = rollout(client, model, admin.set_weight_version("step-0"))

            (-scores(model, token_ids).mean()).backward()
            torch.optim.Adam(model.parameters(), lr=1e-4).step()
            admin.pause("retract")
            version = admin.update_weights_from_group(
                {name: weight.detach() for name, weight in model.named_parameters()},
                broadcast=lambda tensor: groups[0].broadcast(tensor, 0).wait(),
                group_name=GROUP,
                version="step-1",
            )
            admin.resume()

            token_ids, logprobs = rollout(client, model, version)
            stale = scores(untrained, token_ids).tolist()
            assert logprobs != pytest.approx(stale, abs=20 * TOLERANCE)
        finally:  # Other tests share the engine.
            admin.resume()
            admin.destroy_weights_group(GROUP)
            admin.update_weights_from_folder(folder, version="default")
        rollout(client, untrained, "default")


@pytest.mark.services(HTTP, "sglang-1.0.1")
def test_a_loop_trains_the_real_engine(engine, smollm):
    train(engine.address, smollm)


@pytest.mark.parametrize("transport", ["http_url", "address"])
def test_the_same_loop_trains_our_server(transport, smollm):
    flags = {
        "device": "cpu",
        "dtype": "float32",
        "admin_api_key": ADMIN_KEY,
        "allowed_path": Path(smollm).parents[1],  # The hub's files are links into this folder.
    }
    with Server(smollm, protocol="sglang-api-v1", http_port=0, **flags) as server:
        train(getattr(server, transport), smollm)


@pytest.mark.services(HTTP, "sglang-1.0.1")
def test_a_failed_update_is_an_error_and_leaves_the_engine_ready_for_the_next(engine, smollm):
    with AdminClient(engine.address, api_key=ADMIN_KEY) as admin:
        for _ in range(2):
            with pytest.raises(ServerError, match="Group nobody"):
                admin.update_weights_from_group({"a": torch.ones(1)}, group_name="nobody")
        assert admin.update_weights_from_folder(smollm) == "default"
        admin.abort_all()


@pytest.mark.services("vllm-0.35.0-native")
def test_vllm_is_paused_and_names_its_weights(engine):
    with AdminClient(engine.address) as admin, SchedulerClient(engine.address) as client:
        for mode in ("abort", "retract", "in_place"):
            admin.pause(mode)
            admin.resume()
            assert client.generate(PROMPT_IDS, max_new_tokens=1).completions[0].token_ids
        assert admin.set_weight_version("default") == "default"
