"""`vllm.Inference`. The expected layouts and statuses are those that vLLM 0.35.0 gave."""

import json
import shutil

import pytest

from sglang_ref_server.worker import limits
from sglang_scheduler.script import Rule
from tests.support.oracle import TOLERANCE, Oracle, largest_error
from tests.support.servers import eventually
from tests.support.upstream import PROMPT, sized
from tests.support.vllm_native import failure, ids_of, pb, request, served

EOS = 258
A, B, C = b"abc"
FINISH = pb.FinishInfo
IMAGE = {"modality": "MODALITY_IMAGE"}
UNSERVED = {
    "watermarking": {"watermarking": True},
    "stopping.thinking_token_budget": {"thinking_token_budget": 2},
}
HINTS = {
    "session_id": {"session_id": "s"},
    "kv_hints": {"kv_hints": {"message_id": "m"}},
    "media_io_kwargs": {"media_io_kwargs": {"video": {"fps": 1}}},
    "kv.ec_transfer_params": {"ec_transfer_params": {"a": 1}},
    "kv.kv_transfer_params": {"kv_transfer_params": {"do_remote_decode": True}},
    "response.output_candidates": {"output_candidates": {"top_n": 2}},
    "response.prompt_candidates": {"prompt_candidates": {"top_n": 2}},
    "engine_reasoning_gate.chat_template_kwargs": {
        "engine_reasoning_gate": {"chat_template_kwargs": {"thinking": True}}
    },
}


def texts(stream):
    return [each.outputs.text for each in stream][1:]


def test_a_stream_opens_with_the_prompt_and_then_has_only_deltas(sim):
    whole = sim.generate("Hello world", prompt_token_ids=True)
    first, *deltas = sim.stream(prompt_token_ids=True, stream_interval=3)
    assert first == pb.GenerateResponse(prompt_info={"num_prompt_tokens": 11, "token_ids": PROMPT})
    assert whole.prompt_info == first.prompt_info
    assert not any(each.HasField("prompt_info") for each in deltas)
    assert [each.outputs.num_tokens for each in deltas] == [1, 3, 2]
    assert [each.outputs.HasField("finish_info") for each in deltas] == [False, False, True]
    assert ids_of(deltas) == whole.outputs.token_ids
    assert "".join(each.outputs.text for each in deltas) == bytes(ids_of(deltas)).decode()
    spans = {"spans": [{"version": "default", "end": 6}]}
    ending = {"num_output_tokens": 6, "num_cached_tokens": 0, "weight_versions": spans}
    assert deltas[-1].outputs.finish_info == whole.outputs.finish_info
    assert whole.outputs.finish_info == FINISH(finish_reason="LENGTH", **ending)
    bare = sim.generate(output_token_ids=False, output_text=False).outputs
    assert (bare.num_tokens, bare.token_ids, bare.text) == (6, [], "")


@pytest.mark.parametrize("prompt", [PROMPT, "Hello world"])
def test_the_prompt_is_told_before_anything_is_computed(sim, prompt):
    sim.control.PauseGeneration()
    stream = sim.stream(prompt)
    assert next(stream) == pb.GenerateResponse(prompt_info={"num_prompt_tokens": 11})
    sim.control.ResumeGeneration()
    assert [each.outputs.num_tokens for each in stream] == [1] * 6


@pytest.mark.parametrize(
    ("fields", "reason", "text"),
    [
        ({}, ("eos_token_id", EOS), "abc"),
        ({"stop_token_ids": [EOS]}, ("eos_token_id", EOS), "abc"),
        ({"stop_token_ids": [EOS], "ignore_eos": True}, ("stop_token_id", EOS), "abc"),
        ({"stop_token_ids": [B]}, ("stop_token_id", B), "a"),
        ({"stop_token_ids": [B], "include_stop_strings": True}, ("stop_token_id", B), "ab"),
        ({"stop_strings": ["bc"]}, ("stop_string", "bc"), "a"),
        ({"stop_strings": ["bc"], "include_stop_strings": True}, ("stop_string", "bc"), "abc"),
        (
            {"include_stop_strings": True, "skip_special_tokens": False},
            ("eos_token_id", EOS),
            "abc<|im_end|>",
        ),
    ],
)
def test_each_stop_has_its_own_field_and_is_trimmed_from_the_text(sim, fields, reason, text):
    sim.admin.script(Rule(text="abc"))
    outputs = sim.generate(**fields).outputs
    name = outputs.finish_info.WhichOneof("stop_reason")
    assert (name, getattr(outputs.finish_info, name)) == reason
    assert (outputs.text, outputs.finish_info.finish_reason) == (text, FINISH.STOP)


def test_text_waits_for_a_stop_string_by_its_spelling_or_by_its_length(sim, exact):
    for worker in (sim, exact):
        worker.admin.script(Rule(text="abcde"))
    assert texts(sim.stream(stop_strings=["cdx"])) == ["a", "b", "", "", "cde", ""]
    assert texts(exact.stream(stop_strings=["cdx"])) == ["", "", "a", "b", "c", "de"]
    too_early = exact.stream(stop_strings=["ab"], min_new_tokens=3)
    assert texts(too_early) == ["", "a", "b", "c", "d", "e"]
    assert texts(exact.stream(stop_strings=["bcd"], include_stop_strings=True)) == list("abcd")


def test_logprobs_ranks_and_candidates_are_those_of_transformers():
    with served("tiny", context_length=64) as worker:
        oracle = Oracle(worker.server.deployment.tokenizer_folder)
        steering = {"temperature": 0.5, "seed": 3, "allowed_token_ids": [A, B]}
        wanted = {"output_logprobs": True, "prompt_logprobs": True}
        top = {"output_candidates": {"top_n": 3}, "prompt_candidates": {"top_n": 3}}
        answer = worker.generate(**steering, **wanted, **top)
        named = worker.generate(**wanted, output_candidates={"token_ids": {"ids": [20, 10]}})
        banned = worker.generate(bad_words_token_ids=[{"ids": named.outputs.token_ids[:1]}])
    prompt, outputs = answer.prompt_info, answer.outputs
    assert set(outputs.token_ids) <= {A, B}
    tokens = [*PROMPT, *outputs.token_ids]
    rows, scores = oracle.logprobs(tokens)[:-1], oracle.scores(tokens)
    assert (prompt.logprobs[0], prompt.ranks[0], prompt.candidate_tokens[0].tokens) == (0, 0, [])
    assert largest_error([*prompt.logprobs[1:], *outputs.logprobs], scores) < TOLERANCE
    assert [*prompt.ranks[1:], *outputs.ranks] == (rows >= scores[:, None]).sum(1).tolist()
    candidates = [*prompt.candidate_tokens[1:], *outputs.candidate_tokens]
    assert [[each.id for each in row.tokens] for row in candidates] == rows.topk(3)[1].tolist()
    assert {tuple(each.rank for each in row.tokens) for row in candidates} == {(1, 2, 3)}
    first, row = named.outputs.candidate_tokens[0].tokens, rows[len(PROMPT) - 1]
    assert [(each.id, each.rank) for each in first] == [(20, 1), (10, 2)]
    assert largest_error([each.logprob for each in first], row[[20, 10]]) < TOLERANCE
    assert banned.outputs.token_ids[0] == row.topk(2)[1][1]


def test_a_rank_on_sim_is_the_place_among_the_candidates(sim):
    wanted = {"output_logprobs": True, "output_candidates": {"top_n": 20}}
    row = sim.generate(**wanted).outputs.candidate_tokens[0].tokens
    assert sim.generate(allowed_token_ids=[row[4].id], **wanted).outputs.ranks[0] == 5


def test_a_banned_sequence_counts_only_within_the_output(sim):
    bias = {"logit_bias": {A: 100, B: 50}}
    banned = [{"ids": [A, A, A]}, {"ids": [PROMPT[-1], A]}]
    assert sim.generate(**bias, bad_words_token_ids=banned).outputs.text == "aabaab"


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "17"},
        {"choice": {"choices": ["17"]}},
        {"json": '{"const": 17}'},
        {"grammar": 'root ::= "17"'},
        {"grammar": 'start: "17"'},
    ],
)
def test_a_constraint_may_be_in_either_place(sim, constraint):
    assert sim.generate(**constraint).outputs.text == "17"
    assert sim.generate(structured_output=constraint).outputs.text == "17"


def test_a_constraint_waits_for_the_end_of_reasoning_unless_exact(sim, exact):
    fields = {"regex": "17", "engine_reasoning_gate": {"reasoning_ended": False}}
    assert sim.generate(**fields).outputs.text == sim.generate(json_object=False).outputs.text
    assert exact.generate(**fields).outputs.text == "17"


def test_seeds_truncation_and_the_missing_limit():
    with served(context_length=40) as worker:

        def draw(seed):
            return list(
                worker.generate(temperature=2, seed=seed, min_new_tokens=6).outputs.token_ids
            )

        assert draw(-7) == draw(-7) and draw(-1) != draw(-1)
        for prompt in ("Hello world", PROMPT):
            cut = worker.generate(prompt, truncate_prompt_tokens=5, prompt_token_ids=True)
            assert bytes(cut.prompt_info.token_ids) == b"world"
        assert worker.generate(max_new_tokens=0, ignore_eos=True).outputs.num_tokens == 29


def test_unset_values_come_from_the_generation_config(sim, tmp_path):
    folder = shutil.copytree(sim.server.deployment.tokenizer_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "temperature": 2}))
    free = {"temperature": None, "seed": 1, "max_new_tokens": 30}
    with served(tokenizer_path=str(folder)) as worker:
        assert (
            worker.generate(**free).outputs.text == worker.generate(max_new_tokens=30).outputs.text
        )
        hot = worker.generate(**free, top_k=0).outputs.text
        assert hot == worker.generate(**free | {"temperature": 2}, top_k=0).outputs.text
        assert hot != worker.generate(**free | {"temperature": 1}, top_k=0).outputs.text


def test_the_cache_is_filled_by_all_and_read_unless_bypassed_or_salted(sim):
    def cached(**fields):
        return sim.generate([A] * 40, **fields).outputs.finish_info.num_cached_tokens

    bypass = {"bypass_prefix_cache": True}
    assert [cached(**bypass), cached(), cached(**bypass), cached(cache_salt="s")] == [0, 32, 0, 0]


def test_the_lowest_priority_goes_first():
    with served(max_running_requests=1, enable_admin=True) as worker:
        worker.control.PauseGeneration()
        late = worker.stream([A] * 40, priority=1)
        eventually(lambda: worker.server.worker.load().waiting == 1)
        early = worker.stream([A] * 40, priority=-(2**31))
        eventually(lambda: worker.server.worker.load().waiting == 2)
        worker.control.ResumeGeneration()
        cached = [list(each)[-1].outputs.finish_info.num_cached_tokens for each in (early, late)]
    assert cached == [0, 32]


def test_a_decode_worker_follows_the_directions_of_a_prefill_worker(sim):
    prompt = [A, B, C] * 12
    with (
        served(disaggregation_mode="prefill", disaggregation_bootstrap_port=0) as prefill,
        served(disaggregation_mode="decode", disaggregation_peers=("127.0.0.1",)) as decode,
    ):
        first = prefill.generate(
            prompt, max_new_tokens=1, kv_transfer_params={"do_remote_decode": True}
        )
        found = decode.generate(
            prompt, kv_transfer_params=first.outputs.finish_info.kv_transfer_params
        )
        assert decode.server.worker.engine.load.computed_tokens == 6
    assert found.outputs.token_ids == sim.generate(prompt).outputs.token_ids


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("text", {"prompt": ""}),
        ("token_ids", {"prompt": [1000]}),
        ("temperature", {"temperature": 3}),
        ("sampling.num_sequences", {"num_sequences": 2}),
        ("sampling.top_p", {"top_p": 0}),
        ("stream_interval", {"stream_interval": 0}),
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 10**6}),
        ("decoding.allowed_token_ids", {"allowed_token_ids": [1000]}),
        ("decoding.bad_words_token_ids", {"bad_words_token_ids": [{}]}),
        ("decoding.bad_words_token_ids", {"bad_words_token_ids": [{"ids": [1000]}]}),
        ("decoding.structured_output", {"regex": "a", "structured_output": {"regex": "a"}}),
        ("decoding.structured_output.regex", {"structured_output": {"regex": "("}}),
        ("stopping.stop_strings", {"stop_strings": ["a"], "output_text": False}),
        ("stopping.thinking_token_budget", {"thinking_token_budget": -2}),
        (
            "response.output_candidates",
            {"output_logprobs": True, "output_candidates": {"all": True}},
        ),
        (
            "response.prompt_candidates.token_ids",
            {"prompt_logprobs": True, "prompt_candidates": {"token_ids": {"ids": [1]}}},
        ),
        ("kv.cache_salt", {"cache_salt": "a/b"}),
        ("media_io_kwargs", {"media_io_kwargs": {"image": {}}}),
        ("media", {"prompt": "text", "media": [IMAGE | {"raw_bytes": b"x"}]}),
        ("media[0].source", {"media": [IMAGE]}),
        ("media[0].features", {"media": [IMAGE | {"features": {"kwargs": b"x"}}]}),
        ("media[0].modality", {"media": [{"modality": "MODALITY_VIDEO", "raw_bytes": b"x"}]}),
    ],
)
def test_bad_input_is_refused_by_name(sim, exact, field, fields):
    for worker in (sim, exact):
        assert failure(worker.generate, **fields).startswith(f"INVALID_ARGUMENT {field}: ")


def test_the_model_the_prompt_and_the_rank_are_checked(sim):
    assert failure(sim.generate, model="other").startswith("NOT_FOUND model: ")
    assert failure(sim.whole, pb.GenerateRequest()).startswith("INVALID_ARGUMENT prompt: ")
    assert sim.whole(request(model="sim"), metadata=[("x-data-parallel-rank", "0")]).outputs.text
    for rank in ("1", "x"):
        refusal = failure(sim.whole, request(), metadata=[("x-data-parallel-rank", rank)])
        assert refusal.startswith("INVALID_ARGUMENT x-data-parallel-rank: ")


@pytest.mark.parametrize("field", UNSERVED)
def test_a_field_without_effect_is_refused_or_if_exact_logged(sim, exact, field, caplog):
    assert failure(sim.generate, **UNSERVED[field]).startswith(f"INVALID_ARGUMENT {field}: ")
    assert exact.generate(**UNSERVED[field]) == exact.generate()
    assert f"ignoring {field}," in caplog.text


@pytest.mark.parametrize("field", HINTS)
def test_a_hint_passes_and_is_logged_once(sim, exact, field, caplog):
    for worker in (sim, sim, exact):
        assert worker.generate(**HINTS[field]) == worker.generate()
    assert caplog.text.count(f"ignoring {field},") == 2


def test_the_hints_of_a_medium_are_logged(sim, caplog):
    failure(sim.generate, media=[IMAGE | {"raw_bytes": b"x", "uuid": "u", "mime_type": "a/b"}])
    assert "ignoring media.uuid," in caplog.text and "ignoring media.mime_type," in caplog.text


def test_the_schema_true_kills_only_the_exact_engine(sim, exact):
    assert sim.generate(json="true").outputs.num_tokens
    assert failure(exact.generate, json="true").startswith("UNAVAILABLE the real engine dies")


def test_the_limits(sim):
    def transfer(size):
        def make(text):
            return request(kv_transfer_params={"a": text}).kv.kv_transfer_params

        return {"kv_transfer_params": sized(make, size)}

    def top(size):
        return {"output_logprobs": True, "output_candidates": {"top_n": size}}

    def banned(size):
        return {"bad_words_token_ids": [{"ids": [A]}, {"ids": [B] * (size - 1)}]}

    for field, limit, fields in (
        ("response.output_candidates", 20, top),
        ("stopping.stop_strings", 4, lambda size: {"stop_strings": ["zzz"] * size}),
        ("stopping.stop_token_ids", 128, lambda size: {"stop_token_ids": range(size)}),
        ("kv.cache_salt", 128, lambda size: {"cache_salt": "é" * size}),
        ("decoding.bad_words_token_ids", limits.BANNED_TOKENS, banned),
    ):
        assert sim.generate(**fields(limit)).outputs.num_tokens
        assert failure(sim.generate, **fields(limit + 1)).startswith(f"INVALID_ARGUMENT {field}: ")
    most = limits.CUSTOM_PARAMS_BYTES
    assert sim.generate(**transfer(most)).outputs.num_tokens
    assert failure(sim.generate, **transfer(most + 1)).endswith(f"the limit is {most}")


def test_the_limits_of_a_reply():
    def scored(tokens):  # The bias ends the output at its first token.
        named = {"output_logprobs": True, "output_candidates": {"token_ids": {"ids": [1] * 15}}}
        return {"max_new_tokens": tokens, "logit_bias": {EOS: 99}, **named}

    most = limits.LOGPROBS_PER_FRAME // 16
    with served(context_length=2 * most, max_total_tokens=2 * most) as worker:
        assert worker.generate(**scored(most)).outputs.num_tokens == 1
        assert ids_of(worker.stream(**scored(most + 1))) == [EOS]
        whole = failure(worker.generate, **scored(most + 1))
        assert whole.startswith("INVALID_ARGUMENT response.output_logprobs, ")
        assert failure(list, worker.stream(**scored(most + 1), stream_interval=most + 1)) == whole
