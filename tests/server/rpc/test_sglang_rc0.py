"""The stand-in for sglang 0.5.3rc0, as a client with that revision's schema sees it."""

import pytest

from tests.server.rpc.revisions import RC0, revision
from tests.support import upstream
from tests.support.upstream import PROMPT, completes


@pytest.fixture(scope="module")
def rc0():
    with revision(RC0, context_length=256) as served:
        yield served


@pytest.fixture(scope="module")
def greedy(stub):
    return list(completes(stub.Generate(upstream.request(max_new_tokens=4)))[0].output_ids)


def ids(call):
    *chunks, last = call
    return [*(each.chunk.token_id for each in chunks), *last.complete.output_ids]


def test_each_token_but_the_last_has_a_chunk_and_the_limit_is_a_stop(rc0, greedy):
    *first, last = greedy
    bodies = [{"chunk": {"token_id": each, "completion_tokens": 1}} for each in first]
    bodies.append({"complete": {"output_ids": [last], "finish_reason": "STOP"}})
    expected = [rc0.pb.GenerateResponse(request_id="r", **body) for body in bodies]
    assert list(rc0.generate(request_id="r")) == expected


def test_the_fields_with_numbers_of_their_own_are_read(rc0, greedy):
    stops = {"stop_token_ids": greedy[:1]}
    assert ids(rc0.generate(**stops)) == greedy[:1]
    assert ids(rc0.generate(**stops, ignore_eos=True)) == greedy
    assert ids(rc0.generate(**stops, min_new_tokens=1))[0] != greedy[0]
    assert len(ids(rc0.generate(max_new_tokens=0, ignore_eos=True))) == 128


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3},
        {"logit_bias": {"7": 99}},
        {"stream_interval": 9},
        {"structural_tag": "not JSON"},
        {"return_logprob": True},
        {"top_logprobs_num": 2},
        {"disaggregated_params": {"bootstrap_room": 1}},
        {"dp_balance_id": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_the_engine_never_reads_is_ignored_and_logged(rc0, greedy, caplog, fields):
    assert ids(rc0.generate(**fields)) == greedy
    assert f"{next(iter(fields))}, as the real engine" in caplog.text


def test_a_bad_value_is_an_error_message_and_a_long_prompt_an_abort(rc0):
    (reply,) = rc0.generate(top_p=2)
    assert reply.error.http_status_code == "500" and "top_p" in reply.error.message
    (reply,) = rc0.generate([1] * 256)
    assert reply.complete == rc0.pb.GenerateComplete(finish_reason="ABORT")


def test_a_negative_token_is_refused_by_name(rc0):
    (reply,) = rc0.generate(stop_token_ids=[1, -2])
    assert "stop_token_ids: must not be negative, got -2" in reply.error.message
    (reply,) = rc0.generate([1, -2])
    assert "input_ids" in reply.error.message


def test_abort_finds_only_an_open_call():
    with revision(RC0, model_path="sim", sim_decode_ms=100) as rc0:
        call = rc0.generate(request_id="open", max_new_tokens=2000, ignore_eos=True)
        next(call)
        requests = (rc0.pb.AbortRequest(request_id=name) for name in ("unknown", "open"))
        assert [rc0.stub.Abort(each).success for each in requests] == [False, True]
        assert list(call)[-1].complete.finish_reason == rc0.pb.GenerateComplete.ABORT


def test_with_exact_quirks_only_the_health_check_succeeds():
    with revision(RC0, model_path="sim", exact_quirks=True) as rc0:
        (generated,) = rc0.generate()
        prompt = {"tokenized": {"input_ids": PROMPT}}
        embedded = rc0.stub.Embed(rc0.pb.EmbedRequest(request_id="e", **prompt))
        assert rc0.stub.HealthCheck(rc0.pb.HealthCheckRequest(**prompt)).healthy
    assert (generated.error.http_status_code, embedded.error.code) == ("500", "INTERNAL_ERROR")
    assert all(each.error.details.startswith("Traceback") for each in (generated, embedded))
