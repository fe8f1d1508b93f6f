"""The start-up probe, on models that are given the faults that families have had."""

import math

import pytest
import torch

from sglang_ref_server.config import StartupError
from sglang_ref_server.engine.runner import Capacity, Span
from sglang_ref_server.model.hf.causal import CausalModel
from tests.support import zoo
from tests.support.answers import ask_together, request
from tests.support.oracle import largest_error
from tests.support.servers import serve
from tests.support.zoo_checks import text_prompts

pytestmark = pytest.mark.thorough


def with_fault(kind, fault, **settings):
    """`fault` sees the cache and the other arguments of each cached pass, and may change them."""
    model = zoo.build(kind, **settings)

    def hook(_, __, arguments):
        cache = arguments.get("cache", arguments.get("past_key_values"))
        if cache is not None and "position_ids" in arguments:
            fault(cache, arguments)

    model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True)
    return model


def scale_state(cache, factor):
    for state in cache.layers[0].recurrent_states.values():
        if state is not None:
            state *= factor


@torch.inference_mode()
def error_of_a_batch(model, causal):
    """Run two sequences in pieces of other sizes than the probe's, against single passes."""
    causal.allocate(Capacity(page_count=2, page_size=64, state_slots=2))
    ids = torch.randint(256, (2, 64), generator=torch.Generator().manual_seed(0))
    whole, starts, errors = model(input_ids=ids).logits, [0, 0], []
    for counts in ((40, 4), (6, 6), (1, 1), (2, 7)):
        spans = [
            Span(ids[row, start : start + count].tolist(), start, [row], [], state_slot=row)
            for row, (start, count) in enumerate(zip(starts, counts, strict=True))
        ]
        expected = torch.cat([whole[span.state_slot, span.start : span.end] for span in spans])
        errors.append((causal.logits(causal.forward(spans)) - expected).abs().max())
        starts = [span.end for span in spans]
    return max(errors)


@pytest.mark.parametrize("kind", ["qwen3_next", "gemma4_text", "deepseek_v32"])
def test_samples_of_unequal_lengths_decode_in_one_pass(kind):
    sizes = []
    causal = CausalModel(with_fault(kind, lambda _, given: sizes.append(len(given["input_ids"]))))
    causal.allocate(Capacity(page_count=3, page_size=64, state_slots=3))
    lengths = dict(enumerate((1, 40, 9)))
    with torch.inference_mode():
        causal.forward([Span([7] * n, 0, [row], [], state_slot=row) for row, n in lengths.items()])
        sizes.clear()
        causal.forward([Span([7], n, [row], [], state_slot=row) for row, n in lengths.items()])
    assert sizes == [3]


def forgets_unless_decoding(cache, arguments):
    if arguments["input_ids"].shape[1] > 1:
        scale_state(cache, 0.5)


def test_a_model_that_goes_on_rightly_only_by_single_tokens_is_run_so(caplog):
    model = with_fault("qwen3_next", forgets_unless_decoding)
    assert error_of_a_batch(model, CausalModel(model)) < 1e-4
    assert "one token at a time" in caplog.text


def test_the_first_mamba_is_right_though_it_takes_no_mask_for_the_past():
    model = zoo.build("mamba", **zoo.IDS, hidden_size=32, num_hidden_layers=2)
    assert error_of_a_batch(model, CausalModel(model)) < 1e-4


def test_rounding_in_16_bits_does_not_hide_that():
    model = with_fault("mamba2", forgets_unless_decoding).to(torch.bfloat16)
    assert CausalModel(model).batching.token_by_token
    assert not CausalModel(zoo.build("mamba2").to(torch.bfloat16)).batching.token_by_token


def test_a_model_that_counts_padding_as_positions_is_not_padded():
    model = with_fault("qwen3", lambda _, arguments: arguments.pop("position_ids"))
    causal = CausalModel(model)
    assert error_of_a_batch(model, causal) < 1e-4
    assert causal.batching.most_spans > 1


def test_a_temperature_that_counts_padding_past_the_probes_length_is_right():
    model = zoo.build("llama4_text", floor_scale=40, attn_scale=1.0)
    assert error_of_a_batch(model, CausalModel(model)) < 1e-4


def test_an_indexer_with_ties_answers_as_generate_does_however_it_is_run(tmp_path, caplog):
    model = zoo.build("deepseek_v32", index_n_heads=2)
    long, other = (prompt.ids for prompt in text_prompts(41, 23))
    prompts = [long, other, long[:36]]
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    expected = []
    for ids in prompts:
        made = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, **options)
        expected.append(torch.cat(made.logits).log_softmax(1).max(1))
    flags = {"page_size": 2, "chunked_prefill_size": 7, "max_total_tokens": 116}
    with serve(zoo.write(model, tmp_path), threads=1, **flags) as server:
        for n in (1, 3):
            answers = ask_together(server, [request(ids, 12, n=n) for ids in prompts])
            for index, answer in enumerate(answers):
                assert answer.ids == expected[index // n].indices.tolist()
                assert largest_error(answer.logprobs, expected[index // n].values) < 1e-4
        assert server.worker.engine.load.preemptions
    assert "indexer has ties" in caplog.text


def test_the_probe_stays_within_a_short_models_positions():
    model = zoo.build("gpt2", **zoo.IDS, n_embd=32, n_head=2, n_layer=1, n_positions=16)
    assert CausalModel(model).token_bytes == 2 * 32 * 4


def drifts_past_the_window(_, arguments):
    arguments["position_ids"] = arguments["position_ids"].clamp(max=100)


@pytest.mark.parametrize(
    ("kind", "fault", "settings"),
    [
        ("qwen3_next", lambda cache, _: scale_state(cache, 0.9), {}),
        ("gpt_oss", drifts_past_the_window, {"sliding_window": 100}),
    ],
    ids=["state fades", "past the window"],
)
def test_a_model_whose_cached_answer_differs_is_refused(kind, fault, settings):
    with pytest.raises(StartupError, match="answers differently from a cache"):
        CausalModel(with_fault(kind, fault, **settings))


def test_a_model_whose_cached_answer_is_no_number_is_refused():
    with pytest.raises(StartupError, match="not finite"):
        CausalModel(with_fault("qwen3_next", lambda cache, _: scale_state(cache, math.nan)))


def test_a_model_that_keeps_state_outside_the_cache_is_refused():
    model = zoo.build("recurrent_gemma", **zoo.HEADS, lru_width=64)
    with pytest.raises(StartupError, match="RecurrentGemmaForCausalLM"):
        CausalModel(model)


def test_a_model_that_changes_the_keys_that_it_is_given_is_refused():
    def doubles_values_in_place(cache, _):
        update = cache.update

        def spoiling(*arguments, **options):
            keys, values = update(*arguments, **options)
            right = values.clone()
            values *= 2  # A lone span's adjacent pages are handed over without a copy.
            return keys, right

        cache.update = spoiling

    with pytest.raises(StartupError, match="answers differently from a cache"):
        CausalModel(with_fault("qwen3", doubles_values_in_place))
