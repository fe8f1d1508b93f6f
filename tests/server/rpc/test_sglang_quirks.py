"""The habits that --exact-quirks adds to SGLang's stand-ins, as seen on the wire."""

import contextlib
import dataclasses
import math
from functools import cache

import grpc
import pytest

from sglang_ref_server.rpc.smg.sglang import dialects
from tests.server.rpc.revisions import OLD, RC2, SMG, revision
from tests.support import upstream
from tests.support.servers import engine_held, eventually
from tests.support.upstream import PROMPT, completes, refusal

A, EOS, OUTSIDE = ord("a"), 258, 10**6
SAMPLED = {"temperature": 1, "top_k": -1, "top_p": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def of():
    flags = {"model_path": "sim", "exact_quirks": True, "context_length": 256}
    with contextlib.ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(revision(name, **flags)))


def ids(call):
    return list(completes(call)[0].output_ids)


@pytest.mark.parametrize("name", [SMG, OLD, RC2])
@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 1.5, "min_p": -1},
        {"frequency_penalty": 3, "presence_penalty": -3, "repetition_penalty": 5},
        {"min_new_tokens": 9},
        {"top_k": 1, "min_p": 2},
        {"top_k": -5, "top_p": -1},
        {"stop_token_ids": [OUTSIDE]},
        {"request_id": ""},
    ],
    ids=str,
)
def test_values_are_not_checked(of, name, fields):
    assert len(ids(of(name).generate(**SAMPLED | fields))) == 4


def test_unchecked_values_have_the_effect_that_the_arithmetic_gives(of):
    generate, last = of(SMG).generate, of(SMG).server.deployment.metadata.vocab_size - 1
    assert ids(generate(logit_bias={"-1": 99}, ignore_eos=True)) == [last] * 4
    reversed_ = SAMPLED | {"temperature": -1, "logit_bias": {str(A): -99}}
    assert ids(generate(**reversed_)) == [A] * 4


@pytest.mark.parametrize("zero", ["top_k", "top_p"])
def test_an_old_zero_leaves_only_the_best_token(of, zero):
    fields = SAMPLED | {"temperature": 50, "max_new_tokens": 20}
    best = ids(of(OLD).generate(**fields | {"top_k": 1}))
    assert ids(of(OLD).generate(**fields | {zero: 0})) == best != ids(of(OLD).generate(**fields))


@pytest.mark.parametrize("name", [SMG, OLD])
@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("input_ids", {"prompt": []}),
        ("input_ids", {"prompt": [A, OUTSIDE]}),
        ("logit_bias", {"logit_bias": {str(OUTSIDE): 1}}),
        ("logit_bias", {"logit_bias": {"a": 1}}),
        ("logit_bias", {"logit_bias": {"1": math.inf}}),
        ("stop_token_ids", {"stop_token_ids": [OUTSIDE], "min_new_tokens": 1}),
        ("top_logprobs_num", {"return_logprob": True, "top_logprobs_num": OUTSIDE}),
        ("min_p", {"min_p": 1.5}),
        ("top_p", {"top_p": -1}),
        ("temperature", {"temperature": math.nan}),
    ],
)
def test_what_kills_the_engine_is_unavailable_and_logged(of, caplog, name, field, fields):
    assert field in refusal(of(name).generate(**SAMPLED | fields), grpc.StatusCode.UNAVAILABLE)
    assert "the real engine dies" in caplog.text and field in caplog.text
    assert ids(of(name).generate())


def test_named_logprobs_outside_the_vocabulary_kill_only_the_engine_that_reads_them(of):
    fields = {"return_logprob": True, "token_ids_logprob": [OUTSIDE]}
    refusal(of(SMG).generate(**fields), grpc.StatusCode.UNAVAILABLE)
    assert ids(of(OLD).generate(**fields))


@pytest.mark.parametrize("name", [SMG, OLD])
def test_an_adapter_is_ignored_without_lora(of, caplog, name):
    assert ids(of(name).generate(lora_id="x")) == ids(of(name).generate())
    assert "ignoring lora_id 'x'" in caplog.text
    calls = (of(name).generate([4] * 48, lora_id=each) for each in ("", "x", "x"))
    assert [completes(call)[0].cached_tokens for call in calls] == [0, 0, 32]


def test_a_request_without_a_prompt_is_refused_and_the_old_error_has_a_traceback(of):
    assert "tokenized" in refusal(of(SMG).generate(tokenized=None))
    (reply,) = of(OLD).generate(tokenized=None)
    assert reply.error.details.startswith("Traceback (most recent call last):")
    assert reply.error.message in reply.error.details


def test_an_empty_chunk_precedes_a_complete_without_tokens(of):
    chunk, complete = of(SMG).generate(max_new_tokens=0, stream=True)
    assert chunk.HasField("chunk") and not chunk.chunk.token_ids
    assert complete.complete.finish_reason == "length"


def test_embed_on_a_generating_model_fails_or_hangs(of, caplog):
    request = of(SMG).pb.EmbedRequest(request_id="e", tokenized={"input_ids": PROMPT})
    assert of(SMG).stub.Embed.future(request).code() is grpc.StatusCode.INTERNAL
    with revision(OLD, model_path="sim", exact_quirks=True) as own:
        call = own.stub.Embed.future(own.pb.EmbedRequest(tokenized={"input_ids": PROMPT}))
        eventually(lambda: "Embed hangs" in caplog.text)
        assert ids(own.generate()) and not call.done()
        own.server.begin_drain()
        assert call.code() is grpc.StatusCode.UNAVAILABLE


def test_old_loads_time_out(monkeypatch):
    impatient = dataclasses.replace(dialects._EXACT_DIALECTS[OLD], loads_time_out_s=0)
    monkeypatch.setitem(dialects._EXACT_DIALECTS, OLD, impatient)
    with revision(OLD, model_path="sim", exact_quirks=True) as own:
        loads = upstream.rpc.SglangSchedulerStub(own.channel).GetLoads
        call = loads.future(upstream.pb.GetLoadsRequest())
        assert call.code() is grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize("name", [SMG, OLD])
def test_with_ignore_eos_a_constraint_ends_one_token_late(of, name):
    assert ids(of(name).generate(regex="a", max_new_tokens=9)) == [A, EOS]
    free = {"ignore_eos": True, "logit_bias": {"7": 99}, "max_new_tokens": 9}
    (late,) = completes(of(name).generate(regex="a", **free))
    assert (late.output_ids, late.finish_reason, late.matched_token_id) == ([A, EOS, 7], "stop", 7)


def test_several_samples_find_their_new_prompt_cached(of):
    def cached(token, **fields):
        return [each.cached_tokens for each in completes(of(SMG).generate([token] * 48, **fields))]

    assert (cached(1), cached(2, n=2)) == ([0], [32, 32])
    assert cached(3, n=2, return_logprob=True, logprob_start_len=16) == [16, 16]


def test_rc2_ignores_fails_or_dies_of_what_later_releases_serve(of):
    rc2 = of(RC2)
    assert ids(rc2.generate(logit_bias={"7": 99})) == ids(rc2.generate()) != [7] * 4
    assert len(list(rc2.generate(stream=True, stream_interval=9, ignore_eos=True))) == 4
    assert [each.index for each in completes(rc2.generate(n=2, stream=True))] == [0, 0]
    assert "stop" in refusal(rc2.generate(stop=["a"]), grpc.StatusCode.UNAVAILABLE)
    reply = rc2.stub.Embed(rc2.pb.EmbedRequest(request_id="e", tokenized={"input_ids": PROMPT}))
    assert "broken" in reply.error.message


def test_rc2_aborts_only_a_lone_sample_and_with_an_error(of):
    rc2 = of(RC2)
    with engine_held(rc2.server):
        lone, pair = rc2.generate(request_id="lone"), rc2.generate(request_id="pair", n=2)
        eventually(lambda: rc2.server.worker.engine.open_requests == 2)
        requests = (rc2.pb.AbortRequest(request_id=name) for name in ("lone", "pair", "unknown"))
        assert [rc2.stub.Abort(each).success for each in requests] == [True, False, False]
    assert [each.error.http_status_code for each in lone] == ["499"]
    assert "abort" not in [each.finish_reason for each in completes(pair)]
