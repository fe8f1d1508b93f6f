"""Each field of a GenerateRequest is honoured, or refused by name."""

import base64
import json
import re

import pytest
from grpc import StatusCode

from sglang_ref_server.worker import limits
from tests.support import upstream
from tests.support.foreign import write_vision
from tests.support.pictures import picture, png
from tests.support.servers import serve
from tests.support.sglang_api import (
    PROMPT,
    answer,
    batch,
    error,
    frames,
    many,
    pb,
    request,
    served,
    status,
)

TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "tag"}}
# Each of these must act as it does in SglangScheduler, whose tests have outside oracles.
SAMPLING = {
    "temperature": 3.0,
    "top_k": 2,
    "top_p": 0.3,
    "min_p": 0.6,
    "logit_bias": {"65": 30},
    "frequency_penalty": 2.0,
    "presence_penalty": -2.0,
    "repetition_penalty": 0.2,
}
CONSTRAINTS = {
    "regex": ("x{3}", "xxx"),
    "json_schema": ('{"const": 12}', "12"),
    "ebnf": ('root ::= "ab" "c"', "abc"),
    "structural_tag": (json.dumps(TAG), "tag"),
    "choice": (["a.b"], "a.b"),
}
REFUSED = {
    **dict.fromkeys(("return_hidden_states", "return_sampling_mask"), True),
    **dict.fromkeys(("routed_experts_start_len", "max_thinking_tokens"), 1),
    **{key: {"item": {"source": "data:,"}} for key in ("video_data", "audio_data", "image_data")},
    "encoder_handoff": "{}",
    **dict.fromkeys(("n", "beam_width"), 2),
    "decode_tp_size": {"value": 2},
    "images_config": {"image_mode": "x"},
    "stop_regex": "a",
    "watermark": {"enabled": True},
    "custom_logit_processor": {"value": "unknown"},
    "priority": 2**40,
}
HINTS = {
    **dict.fromkeys(("routing_key", "session_id"), "k"),
    **{key: {"value": "127.0.0.1"} for key in ("bootstrap_host", "bootstrap_pair_key")},
    **{key: {"value": 1} for key in ("bootstrap_port", "bootstrap_room")},
    "custom_labels": {"a": "b"},
    "custom_params": '{"a": 1}',
    "spaces_between_special_tokens": True,
    "kv_hints": {"message_id": "m"},
    "mm_hashes": {"items": ["h"]},
    "modalities": {"items": [{"value": "image"}]},
}
MALFORMED = {
    "lora_path": {"value": "unknown"},
    "routed_dp_rank": 1,
    "disagg_prefill_dp_rank": 1,
    "text": "beside the ids",
    "rid": many("a"),
    "return_logprob": many(True, True),
}
# The other tests of this folder show these.
SHOWN = """input_ids stream sampling_params logprob_start_len top_logprobs_num token_ids_logprob
    return_text_in_logprobs return_prompt_token_ids extra_key cache_salt require_reasoning
    max_new_tokens min_new_tokens use_remaining_context stop stop_token_ids ignore_eos no_stop_trim
    skip_special_tokens stream_interval sampling_seed session_params"""


def field_of(message):
    return message.partition(": ")[0].removeprefix("sampling_params.")


def test_no_field_is_left_out():
    fields = (*pb.GenerateRequest.DESCRIPTOR.fields, *pb.SamplingParams.DESCRIPTOR.fields)
    tested = {*SAMPLING, *CONSTRAINTS, *REFUSED, *HINTS, *MALFORMED, *SHOWN.split()}
    assert {field.name for field in fields} == tested


def test_sampling_is_that_of_the_other_service(sim):
    base = {"temperature": 1.5, "max_new_tokens": 60, "ignore_eos": True}
    with serve("sim") as other, upstream.connect(other.address) as stub:
        outputs = []
        for given in (base, *(base | {name: value} for name, value in SAMPLING.items())):
            (complete,) = upstream.completes(stub.Generate(upstream.request(seed=5, **given)))
            assert answer(sim, sampling_seed=5, **given).output_ids.ids[:] == complete.output_ids[:]
            outputs.append(tuple(complete.output_ids))
    assert outputs[0] not in outputs[1:]


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_constraint_shapes_the_text(sim, name):
    value, text = CONSTRAINTS[name]
    assert answer(sim, max_new_tokens=20, **{name: value}).text.strip() == text


def test_the_other_options_reach_the_engine(sim):
    eos = {str(sim.deployment.metadata.eos_token_ids[0]): 99}
    assert len(answer(sim, logit_bias=eos, min_new_tokens=2).output_ids.ids) == 3
    spaced = frames(sim.stub.Generate(request(stream=True, stream_interval=2, ignore_eos=True)))
    assert [frame.meta_info.completion_tokens for frame in spaced] == [1, 3, 4]
    assert answer(sim, require_reasoning=True, ignore_eos=True).meta_info.reasoning_tokens == 4


def test_the_cache_is_shared_only_within_a_salt_and_a_key(sim):
    keys = [{}, {"cache_salt": "a"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "a"}]
    cached = [answer(sim, **each).meta_info.cached_tokens for each in keys * 2]
    assert cached == [0] * 4 + [len(PROMPT) - 1] * 4


def test_a_processor_gets_its_arguments():
    with served(logit_processor=(f"force={__name__}:force",)) as server:
        asked = {"custom_logit_processor": {"value": "force"}, "custom_params": '{"token": 122}'}
        assert answer(server, **asked).text == "zzzz"


def force(logits, _, arguments):
    logits[arguments["token"]] = 1e4


@pytest.mark.parametrize("name", REFUSED)
def test_what_we_cannot_do_is_refused_with_or_without_quirks(sim, exact, name):
    for server in (sim, exact):
        assert field_of(error(server.stub.Generate(request(**{name: REFUSED[name]})))) == name


@pytest.mark.parametrize("name", HINTS)
def test_a_hint_passes_and_is_logged_once(sim, exact, caplog, name):
    for server in (sim, sim, exact):
        assert answer(server, **{name: HINTS[name]}).text == answer(sim).text
    assert len(re.findall(rf"ignoring \S*{name},", caplog.text)) == 2


def test_a_long_list_of_blanks_is_refused_without_a_search(sim):
    message = request(None, **batch([1], [2]), video_data=many(*[{}] * 5000))
    refusals = [
        (item.error.index, field_of(item.error.error.message))
        for item in sim.stub.Generate(message)
    ]
    assert refusals == [(0, "video_data"), (1, "video_data")]
    blanks = request(image_data=many(*[{}] * (limits.IMAGES + 1)))
    assert error(sim.stub.Generate(blanks)).startswith("image_data: has 65 entries")


def test_defaults_that_are_spelled_out_are_no_refusal(sim):
    blanks = {"return_hidden_states": False, "lora_path": {}, "watermark": {"enabled": False}}
    blanks |= {"n": 1, "routed_dp_rank": 0, "bootstrap_host": {}, "custom_params": "{}"}
    assert answer(sim, top_k=2**30, **blanks).text == answer(sim).text


@pytest.mark.parametrize(
    "fields",
    [
        *({name: 0} for name in ("top_k", "top_p", "repetition_penalty", "n")),
        *({name: -1} for name in ("temperature", "max_new_tokens", "stream_interval")),
        {"regex": "("},
        {"custom_params": "[]"},
        {"stop": ""},
    ],
    ids=str,
)
def test_a_bad_value_is_an_error_item_that_names_it(sim, fields):
    assert [field_of(error(sim.stub.Generate(request(**fields))))] == list(fields)


@pytest.mark.parametrize(
    ("message", "name"),
    [
        *((request(**{name: value}), name) for name, value in MALFORMED.items()),
        (request(None), "text"),
        (request([]), "input_ids"),
        (request(None, **batch()), "input_ids"),
        (request(None, **batch([1], [2]), rid=many("a", "a")), "rid"),
        (request(None, **batch([1], [2]), image_data=many({})), "image_data"),
        (request(custom_params="{"), "custom_params"),
        (request(regex="a", choice=["a"]), "regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_a_status_and_is_journaled(sim, message, name):
    details = status(sim.stub.Generate, message)
    assert field_of(details).partition(",")[0] == name
    assert [(call.outcome, call.message) for call in sim.admin.journal] == [("error", details)]


def test_only_a_stated_limit_must_fit_the_context(sim):
    def count(length, **fields):
        fields = {"ignore_eos": True, "max_new_tokens": None} | fields
        return answer(sim, [7] * length, **fields).meta_info.completion_tokens

    assert (count(5), count(2042), count(2000, max_new_tokens=48)) == (128, 6, 48)
    assert count(1900, use_remaining_context=True) == 148
    refusal = error(sim.stub.Generate(request([7] * 2000, max_new_tokens=49)))
    assert refusal.startswith("sampling_params.max_new_tokens: Requested token count exceeds")
    refusal = error(sim.stub.Generate(request([7] * 2043, max_new_tokens=1)))
    assert refusal == "input_ids: the prompt has 2043 tokens, but the limit is 2042"


@pytest.mark.slow
def test_the_limits_of_a_batch_a_frame_and_detokenize(sim):
    def prompts(count, **fields):
        return request(None, **batch(*[[1]] * count), **{"max_new_tokens": 0} | fields)

    assert len(frames(sim.stub.Generate(prompts(limits.SAMPLES)))) == 1024
    assert "1025 prompts" in status(sim.stub.Generate, prompts(limits.SAMPLES + 1))
    shared = prompts(limits.SAMPLES, regex="a" * (limits.FIELD_BYTES // limits.SAMPLES))
    assert status(sim.stub.Generate, shared).startswith("sampling_params: has")

    def scored(width, **fields):  # The bias ends the output at its first token.
        fields["logit_bias"] = {str(sim.deployment.metadata.eos_token_ids[0]): 99}
        named = {"return_logprob": True, "token_ids_logprob": {"ids": [1] * (width - 1)}}
        return sim.stub.Generate(request([1], max_new_tokens=1024, **named, **fields))

    for most, fields in (
        (limits.LOGPROBS_PER_FRAME, {"stream": True}),
        (limits.NAMED_LOGPROBS_PER_FRAME, {"return_text_in_logprobs": True}),
    ):
        assert frames(scored(most // 1024, **fields))
        assert f"limit is {most}" in error(scored(most // 1024 + 1, **fields))

    message = pb.DetokenizeRequest(tokens=[97] * limits.DETOKENIZED_IDS)
    assert sim.stub.Detokenize(message).text == "a" * limits.DETOKENIZED_IDS
    message.tokens.append(97)
    assert status(sim.stub.Detokenize, message).startswith("tokens: has 1000001")


@pytest.mark.slow
def test_images_are_read_as_the_other_service_reads_them(tmp_path):
    folder, files = write_vision("llava", tmp_path), [png(picture(seed)) for seed in (1, 2)]
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    text, scored = "Look: <image> So", {"return_logprob": True, "ignore_eos": True}
    with serve(folder) as other, upstream.connect(other.address) as stub:
        ids, expected = other.deployment.tokenizer.encode(text), []
        for url in urls:
            message = upstream.request(
                ids, mm_inputs={"image_urls": [url]}, max_new_tokens=4, **scored
            )
            expected += upstream.completes(stub.Generate(message))[
                0
            ].output_logprobs.token_logprobs[:1]
    slots = [{"item": {"source": urls[0]}}, {"item": {"ref": {"url": urls[1]}}}]
    nested = {"nested": {"items": [{"items": {"items": [slot]}} for slot in slots]}}
    with served(folder) as server:
        found = [
            answer(server, text, image_data=each, **scored) for each in (slots[0], many(slots[1]))
        ]
        for images in (many(*slots), nested):
            message = request(None, text=many(text, text), image_data=images, **scored)
            found += sorted(frames(server.stub.Generate(message)), key=lambda frame: frame.index)
        detailed = {"item": {"ref": {"url": urls[0], "max_pixels": 9}}}
        refusal = error(server.stub.Generate(request(text, image_data=detailed)))
    logprobs = [frame.meta_info.output_token_logprobs.entries[0].logprob for frame in found]
    assert (
        logprobs == pytest.approx(expected * 3, abs=1e-4) and abs(expected[0] - expected[1]) > 1e-3
    )
    assert refusal.startswith("image_data.ref.max_pixels: ")


def test_a_decode_worker_continues_its_peers_prompt(sim):
    with (
        served(disaggregation_mode="prefill", disaggregation_bootstrap_port=0) as prefill,
        served(disaggregation_mode="decode") as decode,
    ):
        info = prefill.stub.GetServerInfo(pb.GetServerInfoRequest())
        port = info.deployment_info.disaggregation_bootstrap_port
        place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 2**62}
        message = request(**{name: {"value": value} for name, value in place.items()})
        first, second = prefill.stub.Generate(message), decode.stub.Generate(message)
        assert frames(second)[0].text == answer(sim).text
        assert len(frames(first)[0].output_ids.ids) == 1
        assert field_of(error(decode.stub.Generate(request()))) == "bootstrap_room"
        decode.begin_drain()
        status(decode.stub.Generate, message, StatusCode.UNAVAILABLE)
