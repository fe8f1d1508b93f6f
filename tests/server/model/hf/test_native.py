"""Models on transformers compute on the C kernels, and answer as they do on torch."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_next.modeling_qwen3_next import (
    Qwen3NextRMSNorm,
    torch_recurrent_gated_delta_rule,
)

from sglang_ref_server.config import ServerConfig
from sglang_ref_server.engine.runner import Capacity, Span
from sglang_ref_server.kv_origin import kv_origin
from sglang_ref_server.model.hf.build import select_loader
from sglang_ref_server.model.hf.causal import CausalModel
from sglang_ref_server.model.hf.native import experts, norms
from sglang_ref_server.model.hf.native.packed import PackedWeight
from sglang_ref_server.model.hf.weight_store import ModuleWeightStore, detach_from_checkpoint
from sglang_ref_server.model.ops import native
from sglang_ref_server.model.transfer import as_raw, as_tensor
from sglang_ref_server.model.updates.hot_swap import HotSwapper
from tests.support import zoo
from tests.support.answers import ask
from tests.support.oracle import Oracle
from tests.support.servers import serve

pytestmark = pytest.mark.thorough

GPT2 = zoo.IDS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
IDS = torch.arange(5, 25)[None]


@pytest.fixture(scope="module")
def ops():
    return native.NativeOps(native.instruction_sets()[0], 2)


def packed_names(model):
    return {name for name, each in model.state_dict(keep_vars=True).items() if is_packed(each)}


def is_packed(weight):
    return isinstance(weight, PackedWeight)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("gpt2", ["lm_head.weight", "transformer.wte.weight", "transformer.h.0.mlp.c_fc.weight"]),
        ("qwen3_next", ["model.layers.0.mlp.experts.down_proj"]),
        ("gpt_oss", ["model.layers.0.mlp.experts.gate_up_proj"]),
        ("llama4_text", ["model.layers.0.feed_forward.experts.gate_up_proj"]),
    ],
)
def test_layers_experts_and_heads_are_packed(kind, names, ops):
    model = zoo.build(kind, **GPT2 if kind == "gpt2" else {})
    expected = model(IDS).logits
    CausalModel(model, ops)
    assert packed_names(model) >= set(names)
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
    assert not any(each.was_unpacked for each in filter(is_packed, model.parameters()))


def test_an_image_tower_stays_on_torch(ops):
    CausalModel(model := zoo.build("qwen3_5"), ops)
    assert packed_names(model) and not any("visual" in name for name in packed_names(model))


@pytest.mark.parametrize(
    "product",
    [lambda x, w: torch.einsum("bti,io->bto", x, w), lambda x, w: x @ w.view(w.shape)],
    ids=["whole", "view"],
)
def test_a_weight_that_model_code_reads_stays_on_torch(product, ops):
    model = zoo.build("gpt2", **GPT2)
    layer = model.transformer.h[1].mlp.c_proj
    layer.forward = lambda x: product(x, layer.weight) + layer.bias
    expected = model(IDS).logits
    CausalModel(model, ops)
    assert not is_packed(layer.weight) and is_packed(model.transformer.h[0].mlp.c_proj.weight)
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", [lambda _, x, *__: x * 0, None], ids=["differs", "raises"])
def test_a_wrong_substitution_is_undone(fault, ops, monkeypatch, caplog):
    monkeypatch.setattr(experts, "forward", lambda *arguments: fault(*arguments))
    model = zoo.build("qwen3_next")
    expected = model(IDS).logits
    CausalModel(model, ops)
    assert not packed_names(model) and "so torch runs it" in caplog.text
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_keep_their_files_16_bits_unless_torch_is_asked_for(dtype, tmp_path):
    folder, sizes = zoo.write(zoo.build("gpt2", **GPT2).to(dtype), tmp_path), {}
    for name in ("native-portable", "torch"):
        with serve(folder, ops=name, threads=1) as server:
            assert server.deployment.backend["ops"] == "transformers"
            sizes[name] = server.deployment.capacity.weight_bytes
            Oracle(folder).check(ask(server, [3, 4, 5], 4))
    assert 0.5 < sizes["native-portable"] / sizes["torch"] < 0.6


def test_experts_that_state_no_layout_are_never_packed(ops, monkeypatch):
    """Their code reads one expert at a time, and each read would unpack them all."""
    monkeypatch.setattr(experts, "is_fused", lambda _: False)
    monkeypatch.setattr(PackedWeight, "unpack", None)
    CausalModel(model := zoo.build("qwen3_next"), ops)
    assert packed_names(model) and not any(".experts." in name for name in packed_names(model))


def test_the_kernels_sample_from_a_head_that_cuts_its_logits(ops):
    model = zoo.build("gpt2", **GPT2)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits[..., :300])
    logits = CausalModel(model, ops).logits(torch.randn(3, 32))
    assert torch.equal(ops.top(logits, 1)[:, 0], logits.argmax(1))


def test_kv_on_disk_is_not_shared_between_ops(tmp_path):
    folder, origins = zoo.write(zoo.build("gpt2", **GPT2), tmp_path), set()
    names = ["torch", *(f"native-{each}" for each in native.instruction_sets())]
    for name in names:
        config = ServerConfig(model_path=str(folder), device="cpu", ops=name, threads=1)
        loader = select_loader(folder, config, lambda _: None)
        origins.add(kv_origin(loader.load(folder, folder), {}))
    assert len(origins) == len(names)


@pytest.mark.parametrize("dtype", ["auto", "float32", "float16"])
def test_the_size_of_16_bit_weights_is_foreseen(dtype, tmp_path):
    folder = zoo.write(zoo.build("gpt2", **GPT2).bfloat16(), tmp_path)
    config = ServerConfig(model_path=str(folder), device="cpu", dtype=dtype, threads=1)
    loader = select_loader(folder, config, lambda _: None)
    foreseen = loader.forecast().weight_bytes
    assert foreseen == loader.load(folder, folder).runner.capacity.weight_bytes


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_next", "gpt_oss"])
def test_packed_weights_are_updated_read_and_released(kind, ops, tmp_path):
    """16-bit weights are replaced by wider ones, in buckets that split the layers' experts."""
    old, new = (zoo.build(kind, seed, **GPT2 if kind == "gpt2" else {}) for seed in (0, 1))
    old.bfloat16().save_pretrained(tmp_path / "old")
    new.save_pretrained(tmp_path / "new")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "old", dtype=torch.float32)
    detach_from_checkpoint(model.requires_grad_(False))
    store = ModuleWeightStore(model, tmp_path / "old", None, CausalModel(model, ops))
    weights = HotSwapper(store, torch.device("cpu"), None)
    files = load_file(tmp_path / "new" / "model.safetensors")
    for start in range(3):
        staged = weights.stage({n: as_raw(files[n].clone()) for n in sorted(files)[start::3]})
        swap = weights.prepare_swap(staged, with_checksum=True)
        swap.commit()
        assert swap.checksum == weights.checksum()
    weights.release_weights()
    assert packed_names(model)
    assert not any(each.matrices for each in filter(is_packed, model.parameters()))
    weights.restore_weights()
    for name, tensor in files.items():
        assert torch.equal(as_tensor(weights.read(name)), tensor), name
    torch.testing.assert_close(model(IDS).logits, new(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("instructions", native.instruction_sets())
@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (13, 75)])
def test_the_delta_rule_is_that_of_transformers(instructions, key_dim, value_dim):
    torch.manual_seed(0)
    (query, key), value = torch.randn(2, 3, 9, 2, key_dim), torch.randn(3, 9, 4, value_dim)
    g, beta, state = (
        -torch.rand(3, 9, 4),
        torch.rand(3, 9, 4),
        torch.randn(3, 4, key_dim, value_dim),
    )
    shared = (each.repeat_interleave(2, dim=2) for each in (query, key))
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = torch_recurrent_gated_delta_rule(
        *shared, value, g=g, beta=beta, initial_state=state.clone(), **options
    )
    out = native.NativeOps(instructions, 2).delta_rule(state, query, key, value, g.exp(), beta)
    torch.testing.assert_close((out, state), expected)


@pytest.mark.parametrize("instructions", native.instruction_sets())
@pytest.mark.parametrize(("heads", "key_dim", "value_dim"), [(3, 64, 64), (9, 13, 75)])
def test_one_tokens_attention_is_that_of_torch_in_any_batch(
    instructions, heads, key_dim, value_dim
):
    torch.manual_seed(0)
    query, seen = torch.randn(4, heads, 1, key_dim), torch.rand(4, 1, 1, 37) < 0.7
    key, value = (torch.randn(4, 37, 3, dim).transpose(1, 2) for dim in (key_dim, value_dim))
    seen[3] = False
    attend = native.NativeOps(instructions, 2).attend_one
    for mask in (None, seen):
        expected = F.scaled_dot_product_attention(
            query, key, value, mask, scale=0.3, enable_gqa=True
        )
        out = attend(query, key, value, mask, 0.3)
        torch.testing.assert_close(out, expected.transpose(1, 2))
    assert torch.equal(attend(query[:1], key[:1], value[:1], seen[:1], 0.3), out[:1])
    key[0, 0, 5, 0] = torch.nan
    assert attend(query, key, value, None, 0.3)[0, 0, 0].isnan().all()


@pytest.mark.parametrize("instructions", native.instruction_sets())
@pytest.mark.parametrize(("channels", "width", "has_bias"), [(64, 4, False), (21, 3, True)])
def test_one_tokens_convolution_is_that_of_torch(instructions, channels, width, has_bias):
    torch.manual_seed(0)
    state, x = torch.randn(3, channels, width), torch.randn(3, channels, 1)
    weight, bias = torch.randn(channels, 1, width), torch.randn(channels) if has_bias else None
    shifted = torch.cat([state[..., 1:], x], -1)
    out = native.NativeOps(instructions, 2).convolve(state, x, weight, bias)
    torch.testing.assert_close(out, F.silu(F.conv1d(shifted, weight, bias, groups=channels)))
    assert torch.equal(state, shifted)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_next", "qwen3_5"])
def test_a_decode_step_leaves_torch_no_attention_convolution_or_rms_norm(kind, ops, monkeypatch):
    causal = CausalModel(zoo.build(kind, **GPT2 if kind == "gpt2" else {}), ops)
    causal.allocate(Capacity(page_count=2, page_size=4, state_slots=1))
    with torch.inference_mode():
        expected = causal.forward([Span([3, 4, 5], 0, [1], [], state_slot=0)])[-1:]
        causal.forward([Span([3, 4], 0, [0], [], state_slot=0)])
        for owner, name in ((F, "scaled_dot_product_attention"), (F, "conv1d"), (torch, "rsqrt")):
            monkeypatch.setattr(owner, name, None)
        found = causal.forward([Span([5], 2, [0], [], state_slot=0)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_norm_of_an_unknown_form_keeps_its_own_code(ops):
    class Squaring(Qwen3NextRMSNorm):
        def forward(self, x):
            return self._norm(x) * (1 + self.weight**2)  # It agrees while the weight is 0.

    assert norms.forward_on_kernels(Qwen3NextRMSNorm(8), ops)
    assert not norms.forward_on_kernels(Squaring(8), ops)


@pytest.mark.parametrize("add", [torch.Tensor.add, torch.Tensor.add_])
def test_a_step_after_the_head_is_kept_though_it_changes_nothing_yet(add, ops):
    model, bias, hidden = zoo.build("gpt2", **GPT2), torch.zeros(()), torch.randn(3, 32)

    def add_bias(_, __, output):
        output.logits = add(output.logits, bias)

    model.register_forward_hook(add_bias)
    causal = CausalModel(model, ops)
    before = causal.logits(hidden)
    bias += 1
    assert torch.equal(causal.logits(hidden), before + 1)


def test_a_matrix_may_be_freed_while_it_is_read_ahead(ops):
    """So large a matrix has memory of its own, and a late read of that would end the process."""
    x, small = torch.ones(1, 1024), ops.embedding(torch.ones(64, 1024))
    weight = torch.ones(17_000, 1024)
    for _ in range(3):
        large = ops.embedding(weight)
        ops.embedding(weight)  # The arena moves on to other memory.
        for matrix in (small, large, small):
            assert matrix.apply(x, None).eq(1024).all()
        gone = weakref.ref(large)
        del large
        assert gone() is None
