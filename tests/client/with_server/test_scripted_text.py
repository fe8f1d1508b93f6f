"""Stops and broken characters through a real server and client, on GPT-2's tokens."""

import pytest

from sglang_ref_server.testing import Rule, Server
from sglang_scheduler import Completion, IncompleteStreamError
from tests.support import gpt2_stand_in
from tests.support.fake_scheduler import DELTA, EOS, HELLO_WORLD, RGB, A, B
from tests.support.upstream import connect, refusal, request

INVALID_BYTE, HALF_AN_EMOJI = 100, 47249


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = gpt2_stand_in.write(tmp_path_factory.mktemp("gpt2"))
    # GPT-2's own leaves EOS to the model's configuration.
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


@pytest.fixture(scope="module")
def server(gpt2):
    with Server(tokenizer_path=gpt2) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture
def say(server, client):
    """Each delta's text and the completion, which is the same without streaming."""

    def say(tokens, **options):
        server.script(Rule(tokens=tokens))
        options = {"max_new_tokens": len(tokens), **options}
        *deltas, completion = client.stream("Hello world", **options)
        assert client.generate("Hello world", **options).completions == [completion]
        assert "".join(delta.text for delta in deltas) == completion.text
        return [delta.text for delta in deltas if delta.text], completion

    return say


@pytest.mark.parametrize("interval", [1, 2, 3])
def test_a_stop_string_never_leaks_whatever_the_interval(say, interval):
    texts, completion = say(RGB, stop=" green blue", stream_interval=interval)
    assert (texts, completion.token_ids, completion.finish_reason) == (["red"], RGB[:3], "stop")


def test_only_the_possible_start_of_a_stop_waits_for_the_end(say):
    texts, completion = say(RGB, stop=" grayish")
    assert (texts, completion.finish_reason) == (["red", " green", " blue", " gray"], "length")


def test_the_stop_token_is_counted_and_scored_but_not_shown(server, client):
    server.script(Rule(tokens=[A, EOS]))
    result = client.generate("Hello world", logprobs=True)
    (completion,) = result.completions
    assert completion.token_ids == [each.token_id for each in completion.logprobs] == [A, EOS]
    assert (completion.text, completion.matched_stop) == ("a", EOS)
    assert result.usage.completion_tokens == 2


@pytest.mark.parametrize(("stop", "text"), [("Δc", "aΔb"), ("Δb", "a")])
def test_a_stop_string_may_hold_a_character_that_spans_tokens(say, stop, text):
    assert say([A, *DELTA, B], stop=stop)[1].text == text


@pytest.mark.slow
def test_invalid_bytes_flow_past_both_stop_matchers_and_the_last_fragment_is_flushed(say):
    texts, completion = say([INVALID_BYTE] * 2000 + [HALF_AN_EMOJI], stop="never")
    assert (texts, completion.finish_reason) == (["\ufffd"] * 2001, "length")


def test_a_later_sample_may_finish_first(server, client):
    server.script(Rule(tokens=[RGB, [A, EOS]], stall_after_tokens=5))
    with client.stream("Hello world", n=2, max_new_tokens=4) as events:
        assert next(each for each in events if isinstance(each, Completion)).index == 1
        server.journal.wait_for(1, "stalled")
        server.release_stalls()
        assert [each.token_ids for each in events.result().completions] == [RGB, [A, EOS]]


def test_a_stream_cut_after_one_sample_is_no_success(server, client):
    server.script(Rule(tokens=[[EOS], RGB], cut_after_tokens=3))
    with pytest.raises(IncompleteStreamError) as cut:
        client.stream("Hello world", n=2).result()
    found = [(each.text, each.finish_reason) for each in cut.value.partial.completions]
    assert found == [("", "stop"), ("red green", None)]


def test_a_server_without_a_tokenizer_refuses_stops_so_the_client_matches_them(gpt2):
    with Server(tokenizer_path=gpt2, skip_tokenizer_init=True) as server:
        server.script(Rule(tokens=RGB, stall_after_tokens=3))
        client = server.client(tokenizer=gpt2)
        (completion,) = client.generate("Hello world", stop="een bl").completions
        assert (completion.text, completion.finish_reason) == ("red gr", "stop")
        assert [call.outcome for call in server.journal.wait_for(1)] == ["cancelled"]
        with connect(server.address) as stub:
            message = refusal(stub.Generate(request(HELLO_WORLD, stop=["een bl"])))
        assert message.startswith("sampling_params.stop: needs a tokenizer")


def test_a_stop_string_may_begin_with_a_character_that_the_prompt_began(server, client):
    server.script(Rule(tokens=[DELTA[1], A, B]))
    (sample,) = client.generate([A, DELTA[0]], decode=True, stop="Δa").completions
    assert (sample.token_ids, sample.matched_stop, sample.text) == ([DELTA[1], A], "Δa", "")
