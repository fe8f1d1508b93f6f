"""The text of a sample: stops, special tokens and characters that span tokens."""

import random

import pytest

from tests.support.fake_scheduler import DELTA, EOS, HELLO_WORLD, RGB, A, B, complete, sample


@pytest.fixture
def deltas(server, client):
    """Streams `ids` and returns each delta's text, having checked them against `generate`."""

    def deltas(ids, matched=None, *, reason=None, step=1, **options):
        field = "matched_stop_str" if isinstance(matched, str) else "matched_token_id"
        reason = reason or ("length" if matched is None else "stop")
        server.play(*sample(ids, reason, step=step, **{field: matched}))
        with client.stream("Hello world", logprobs=True, **options) as events:
            *streamed, completion = events
        server.play(complete(ids, reason, **{field: matched}))
        assert client.generate("Hello world", logprobs=True, **options).completions == [completion]
        assert [entry.token_id for entry in completion.logprobs] == completion.token_ids == ids
        assert completion.matched_stop == matched
        assert "".join(delta.text for delta in streamed) == completion.text
        return [delta.text for delta in streamed]

    return deltas


def test_text_follows_the_ids(deltas):
    assert deltas(RGB[1:]) == [" green", " blue", " gray"]


def test_decode_decides_whether_there_is_text(server, client):
    server.play(complete([A]))
    assert client.generate(HELLO_WORLD, decode=True).completions[0].text == "a"
    assert client.generate("Hello", decode=False).completions[0].text is None


@pytest.mark.parametrize("step", [1, 2, 3])
def test_no_delta_holds_part_of_a_stop_string(deltas, step):
    assert "".join(deltas(RGB[:3], " green blue", stop=" green blue", step=step)) == "red"


def test_a_stop_string_may_begin_and_end_inside_tokens(deltas):
    assert deltas(RGB[:3], "een bl", stop="een bl") == ["red", " gr", ""]
    assert deltas(RGB[:3], "een bl", stop="een bl", no_stop_trim=True) == ["red", " gr", "een bl"]


def test_only_a_possible_stop_is_held_back_and_it_is_released_at_the_end(deltas):
    assert deltas(RGB, stop=" grayish") == ["red", " green", " blue", "", " gray"]


@pytest.mark.parametrize("skip", [True, False])
def test_the_stop_token_is_in_the_ids_but_not_the_text(deltas, skip):
    assert deltas([A, EOS], EOS, skip_special_tokens=skip) == ["a", ""]
    assert deltas([A, EOS], reason="stop", skip_special_tokens=skip) == ["a", ""]


def test_an_ordinary_stop_token_is_trimmed_unless_asked_for(deltas):
    assert deltas([A, B], B, stop_token_ids=[B]) == ["a", ""]
    assert deltas([A, B], B, stop_token_ids=[B], no_stop_trim=True) == ["a", "b"]
    assert deltas([A, B], stop_token_ids=[B], ignore_eos=True) == ["a", "b"]


def test_the_token_that_ends_a_grammar_stays(deltas):
    assert deltas([A, B], B) == ["a", "b"]


def test_special_tokens_show_only_on_request(deltas):
    ids, eos = [A, EOS, EOS, B, EOS], "<|endoftext|>"
    shown = {"skip_special_tokens": False}
    assert "".join(deltas(ids)) == "ab"
    assert "".join(deltas(ids, **shown)) == f"a{eos} {eos}b{eos}"
    assert "".join(deltas(ids, **shown, spaces_between_special_tokens=False)) == f"a{eos * 2}b{eos}"


def test_stop_strings_see_the_special_tokens_that_the_text_hides(deltas):
    assert "".join(deltas([A, EOS, B, A], stop="ab")) == "aba"
    assert "".join(deltas([B, A, EOS], "a<|endoftext|>", stop="a<|endoftext|>")) == "b"


def test_a_character_that_spans_tokens_arrives_whole(deltas):
    ids = [A, *DELTA, B]
    assert deltas(ids) == ["a", "", "Δ", "b"]
    assert deltas(ids, stop="Δc") == ["a", "", "", "Δb"]
    assert deltas(ids, "Δb", stop="Δb") == ["a", "", "", ""]


def test_invalid_bytes_flow_and_the_last_fragment_is_flushed(deltas):
    assert deltas([100] * 2000 + [47249]) == ["\ufffd"] * 2000 + ["", "\ufffd"]


def test_a_stop_string_that_never_appears_changes_nothing(deltas, gpt2):
    rng = random.Random(0)
    for _ in range(40):
        ids = rng.choices([A, B, EOS, *DELTA, 100, 47249, *RGB], k=12)
        stops = ["ab!", "Δ<|end!", "<|endoftext|>a!", "\ufffd\ufffd!"]
        assert "".join(deltas(ids, stop=stops, step=rng.randint(1, 4))) == gpt2.decode(ids)


def test_special_tokens_are_spaced_across_the_end_of_the_prompt(server, client):
    server.play(complete([EOS, A]))
    result = client.generate([A, EOS], decode=True, skip_special_tokens=False)
    assert result.completions[0].text == " <|endoftext|>a"
