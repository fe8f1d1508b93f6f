"""Routed experts beside the choices of transformers' own routers."""

from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_ref_server.config import StartupError
from sglang_scheduler import AdminClient, SchedulerClient
from tests.support import zoo
from tests.support.servers import serve
from tests.support.workers import bare_worker, in_event_loop, start
from tests.support.zoo_checks import Reference, text_prompts

pytestmark = pytest.mark.thorough
OTHERS = {"mixtral": zoo.HEADS | {"num_local_experts": 4}, "jetmoe": zoo.BASE | {"kv_channels": 16}}
_ALIKE = ("gpt_oss", "glm4_moe", "llama4", "mixtral", "granitemoehybrid", "nemotron_h")
KINDS = [
    *("qwen3_moe", "qwen3_next", "deepseek_v3", "llama4_text"),
    *(pytest.param(kind, marks=pytest.mark.slow) for kind in _ALIKE),
]


def folder_of(kind, tmp_path):
    return (
        zoo.write(zoo.build(kind, **OTHERS[kind]), tmp_path) if kind in OTHERS else zoo.folder(kind)
    )


@torch.inference_mode()
def choices(model, tokens):
    """Return each sparse layer's [tokens, top_k], from its router's output in a single pass."""
    found, hooks = {}, []
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Router"):
            layer = next(int(part) for part in name.split(".") if part.isdigit())

            def note(_, __, output, layer=layer):
                ids = [each for each in output if not each.is_floating_point()]
                found[layer] = ids[0] if ids else output[0].nonzero()[:, 1].view(len(tokens), -1)

            hooks.append(module.register_forward_hook(note))
    model(input_ids=torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def check(model, prompt, output, rows):
    tokens, wanted = (prompt + output)[:-1], None
    for layer, ids in choices(model, tokens).items():
        if wanted is None:
            layers = model.config.get_text_config().num_hidden_layers
            wanted = torch.zeros(len(tokens), layers, ids.shape[1], dtype=torch.int64)
        wanted[:, layer] = ids
    assert len(wanted.unique(dim=0)) > 3
    found = torch.tensor(rows).view(wanted.shape)
    assert torch.equal(found.sort().values, wanted.sort().values)


@pytest.mark.parametrize("kind", KINDS)
def test_the_experts_are_those_that_transformers_chooses(kind, tmp_path):
    folder = folder_of(kind, tmp_path)
    model, prompts = Reference(folder).model, [each.ids for each in text_prompts(35, 6, 19)]
    flags = {"threads": 1, "page_size": 4, "chunked_prefill_size": 16, "max_total_tokens": 80}
    flags |= {"enable_return_routed_experts": True, "enable_admin": True}
    flags |= {"expert_distribution_recorder_mode": "stat"}
    with (
        serve(folder, expert_distribution_recorder_dir=str(tmp_path), **flags) as server,
        SchedulerClient(server.address) as client,
        AdminClient(server.address) as admin,
    ):

        def ask(prompt, n=2):
            result = client.generate(
                prompt, n=n, seed=0, max_new_tokens=6, ignore_eos=True, routed_experts=True
            )
            return prompt, result

        admin.start_expert_record()
        results = [ask(prompts[0], n=1)]
        counts = torch.load(admin.dump_expert_record(), weights_only=True)["logical_count"].sum(0)
        results.append(ask(prompts[0]))
        assert results[1][1].usage.cached_tokens >= 16
        with ThreadPoolExecutor() as pool:
            results += pool.map(ask, prompts)
    for prompt, result in results:
        for completion in result.completions:
            check(model, prompt, completion.token_ids, completion.routed_experts)
    tokens = prompts[0] + results[0][1].completions[0].token_ids[:-1]
    for layer, ids in choices(model, tokens).items():
        counts[layer] -= ids.flatten().bincount(minlength=counts.shape[1])
    assert not counts.any()


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_next"])
@in_event_loop
async def test_preemption_changes_no_row(kind):
    folder = zoo.folder(kind)
    model, prompts = Reference(folder).model, [each.ids for each in text_prompts(9, 6, 11)]
    flags = {"threads": 1, "page_size": 4, "chunked_prefill_size": 16, "max_total_tokens": 64}
    async with bare_worker(str(folder), enable_return_routed_experts=True, **flags) as worker:
        options = {"routed_experts": True, "max_new_tokens": 24}
        tasks = [start(worker, f"r{at}", each, **options) for at, each in enumerate(prompts)]
        ends = [(await task)[-1] for task in tasks]
    assert any(end.update.preemptions for end in ends)
    for prompt, end in zip(prompts, ends, strict=True):
        rows = array("i", b"".join(end.update.finish.experts))
        check(model, prompt, [token.token_id for token in end.output], rows)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("qwen3", "needs a mixture of experts"),
        ("phi3", "needs a mixture of experts"),
        ("jetmoe", "the routing of JetMoeForCausalLM cannot be read"),
    ],
)
def test_a_model_without_readable_routing_is_refused(kind, words, tmp_path):
    refusal = pytest.raises(StartupError, match=f"--enable-return-routed-experts.*{words}")
    with refusal, serve(folder_of(kind, tmp_path), enable_return_routed_experts=True):
        pass
