"""The shape of Generate's replies, seen through upstream's stubs."""

import itertools

import pytest

from sglang_ref_server.testing import Rule
from tests.support.servers import serve
from tests.support.upstream import PROMPT, completes, connect, refusal, request

EOS = 258


def only(stub, *prompt, **fields):
    (complete,) = completes(stub.Generate(request(*prompt, **fields)))
    return complete


@pytest.fixture(scope="module")
def greedy(stub):
    return list(only(stub, max_new_tokens=12, ignore_eos=True).output_ids)


@pytest.mark.parametrize(
    ("stream", "n", "logprobs"), list(itertools.product([False, True], [1, 3], [False, True]))
)
@pytest.mark.shows("Generate", "stream", "n", "max_new_tokens", "GenerateRequest.sampling_params")
def test_every_mode_gives_one_whole_complete_per_index(stub, greedy, stream, n, logprobs):
    message = request(max_new_tokens=4, ignore_eos=True, stream=stream, n=n)
    message.return_logprob = logprobs
    responses = list(stub.Generate(message))
    assert {response.request_id for response in responses} == {message.request_id}
    assert [complete.index for complete in completes(responses)] == list(range(n))
    for complete in completes(responses):
        assert complete.output_ids == greedy[:4]
        assert (complete.prompt_tokens, complete.completion_tokens) == (len(PROMPT), 4)
        assert (complete.finish_reason, complete.WhichOneof("matched_stop")) == ("length", None)
        assert complete.HasField("output_logprobs") == logprobs
        assert complete.output_logprobs.token_ids == (greedy[:4] if logprobs else [])
        assert not complete.HasField("input_logprobs")
        chunks = [r.chunk for r in responses if r.HasField("chunk")]
        own = [chunk for chunk in chunks if chunk.index == complete.index]
        assert [chunk.token_ids for chunk in own] == [[id_] for id_ in greedy[:4]] * stream
        assert [chunk.completion_tokens for chunk in own] == [1, 2, 3, 4] * stream
        if stream:
            streamed = [value for chunk in own for value in chunk.output_logprobs.token_logprobs]
            assert streamed == complete.output_logprobs.token_logprobs


def test_unstreamed_samples_arrive_in_index_order_however_they_finish(stub):
    fields = {"n": 8, "temperature": 1, "seed": 1, "stop_token_ids": range(0, 256, 4)}
    samples = completes(stub.Generate(request(**fields)))
    lengths = [sample.completion_tokens for sample in samples]
    assert [sample.index for sample in samples] == list(range(8))
    assert lengths != sorted(lengths)
    streamed = completes(stub.Generate(request(stream=True, **fields)))
    assert [sample.completion_tokens for sample in streamed] == sorted(lengths)


@pytest.mark.parametrize(
    ("interval", "sizes"), [(0, [1] * 9), (1, [1] * 9), (3, [1, 3, 3, 2]), (50, [1, 8])]
)
@pytest.mark.shows("stream_interval")
def test_stream_interval_sets_the_chunk_sizes(stub, interval, sizes):
    message = request(max_new_tokens=9, ignore_eos=True, stream=True, stream_interval=interval)
    assert [len(r.chunk.token_ids) for r in stub.Generate(message)][:-1] == sizes


def test_zero_values_mean_the_defaults(stub):
    fields = {"temperature": 1, "seed": 5, "max_new_tokens": 20, "ignore_eos": True}
    explicit = only(stub, top_p=1, top_k=-1, repetition_penalty=1, n=1, **fields)
    assert only(stub, **fields).output_ids == explicit.output_ids


def test_a_temperature_below_the_threshold_is_greedy(stub, greedy):
    complete = only(stub, temperature=1e-7, max_new_tokens=12, return_logprob=True)
    assert complete.output_ids == greedy
    assert max(complete.output_logprobs.token_logprobs) < -1e-3


def test_detokenizer_hints_leave_the_ids_alone(stub, greedy):
    hints = ("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim")
    assert only(stub, max_new_tokens=12, **dict.fromkeys(hints, True)).output_ids == greedy


def test_unseeded_requests_differ_but_follow_the_servers_random_seed():
    def outputs(seed):
        with serve(random_seed=seed) as server, connect(server.address) as stub:
            fields = {"temperature": 1, "max_new_tokens": 16, "ignore_eos": True}
            return [list(only(stub, **fields).output_ids) for _ in range(2)]

    first = outputs(3)
    assert first[0] != first[1]
    assert first == outputs(3) != outputs(4)


class TestStopping:
    @pytest.fixture
    def stub(self, sglang_server):
        with connect(sglang_server.address) as stub:
            yield stub

    @pytest.fixture
    def forced(self, sglang_server):
        """Makes the model say these bytes or ids, and returns a limit that just allows them."""

        def force(token_ids):
            sglang_server.script(Rule(tokens=list(token_ids)))
            return {"max_new_tokens": len(token_ids)}

        return force

    def test_eos_stays_in_the_output_and_outranks_the_limit(self, stub, forced):
        complete = only(stub, return_logprob=True, **forced([97, EOS]))
        assert complete.output_ids == complete.output_logprobs.token_ids == [97, EOS]
        assert (complete.finish_reason, complete.matched_token_id) == ("stop", EOS)

    @pytest.mark.shows("stop_token_ids")
    def test_stop_token_zero_is_reported(self, stub, forced):
        complete = only(stub, stop_token_ids=[0], **forced([97, 0, 98]))
        assert complete.output_ids == [97, 0]
        assert complete.WhichOneof("matched_stop") == "matched_token_id"

    @pytest.mark.shows("ignore_eos")
    def test_ignore_eos_disables_stop_ids_but_not_strings(self, stub, forced):
        fields = {"ignore_eos": True, "stop_token_ids": [97], **forced([EOS, *b"abc"])}
        assert only(stub, **fields).finish_reason == "length"
        assert only(stub, stop=["b"], **fields).output_ids == [EOS, *b"ab"]

    @pytest.mark.parametrize(
        ("stops", "output", "matched"),
        [
            (["bΔ"], "abΔ", "bΔ"),
            (["Δc", "c"], "abΔc", "Δc"),
            (["c", "Δc"], "abΔc", "c"),
            (["d", "b"], "ab", "b"),
            (["Δx", "world", "da"], "abΔcd", ""),  # The prompt ends in "world".
        ],
    )
    @pytest.mark.shows("stop")
    def test_strings_match_across_tokens_and_only_in_the_output(
        self, stub, forced, stops, output, matched
    ):
        complete = only(stub, stop=stops, **forced("abΔcd".encode()))
        assert bytes(list(complete.output_ids)).decode() == output
        assert complete.matched_stop_str == matched

    def test_a_string_outranks_a_stop_token(self, stub, forced):
        complete = only(stub, stop=["<|im_end|>"], **forced([97, EOS]))
        assert complete.matched_stop_str == "<|im_end|>"

    def test_chunks_wait_while_the_text_could_become_a_stop_string(self, stub, forced):
        responses = stub.Generate(request(stream=True, stop=["bcx"], **forced(b"abcde")))
        assert [bytes(list(r.chunk.token_ids)) for r in responses][:-1] == [b"a", b"bcd", b"e"]


@pytest.mark.shows("min_new_tokens")
def test_min_new_tokens_holds_back_eos_but_not_strings(stub):
    fields = {"min_new_tokens": 2, "logit_bias": {str(EOS): 100, "97": 50}}
    assert only(stub, **fields).output_ids == [*b"aa", EOS]
    assert only(stub, stop=["a"], **fields).output_ids == [*b"a"]


class TestPromptLogprobs:
    FIELDS = (("return_logprob", True), ("top_logprobs_num", 2), ("max_new_tokens", 2))

    def scores(self, stub, prompt=PROMPT, **fields):
        return only(stub, prompt, **dict(self.FIELDS, **fields))

    @pytest.mark.parametrize("start", [0, 1, 5, len(PROMPT) - 1])
    @pytest.mark.shows("logprob_start_len")
    def test_the_entry_at_the_start_has_no_value(self, stub, start):
        whole = self.scores(stub, logprob_start_len=0).input_logprobs
        part = self.scores(stub, logprob_start_len=start).input_logprobs
        rest = len(PROMPT) - start - 1
        assert part.token_ids == PROMPT[start:]
        assert [entry.HasField("value") for entry in part.token_logprobs] == [False] + [True] * rest
        assert [len(row.values) for row in part.top_logprobs] == [0] + [2] * rest
        assert [entry.value for entry in part.token_logprobs[1:]] == pytest.approx(
            [entry.value for entry in whole.token_logprobs[start + 1 :]], abs=1e-4
        )

    @pytest.mark.parametrize("start", [-1, len(PROMPT)])
    def test_none_are_sent_for_minus_one_or_the_end(self, stub, start):
        assert not self.scores(stub, logprob_start_len=start).HasField("input_logprobs")

    @pytest.mark.shows("return_logprob")
    def test_none_of_any_kind_are_sent_without_return_logprob(self, stub):
        complete = self.scores(stub, logprob_start_len=0, return_logprob=False)
        assert not complete.HasField("input_logprobs") and not complete.HasField("output_logprobs")

    def test_they_come_once_in_each_samples_first_message(self, stub):
        message = request(n=2, stream=True, logprob_start_len=0, **dict(self.FIELDS))
        parts = [getattr(r, r.WhichOneof("response")) for r in stub.Generate(message)]
        for index in range(2):
            own = [part.HasField("input_logprobs") for part in parts if part.index == index]
            assert own == [True, False, False]

    def test_the_cache_is_used_only_up_to_the_start(self, stub):
        prompt = list(range(100, 170))
        self.scores(stub, prompt)
        cached = [self.scores(stub, prompt, logprob_start_len=s).cached_tokens for s in (0, 40, -1)]
        assert cached == [0, 32, 64]

    @pytest.mark.parametrize("stream", [False, True])
    def test_zero_new_tokens_only_scores(self, stub, stream):
        fields = {"logprob_start_len": 0, "token_ids_logprob": [7, 3], "return_logprob": True}
        (response,) = stub.Generate(request(max_new_tokens=0, stream=stream, **fields))
        complete = response.complete
        assert (complete.output_ids, complete.finish_reason) == ([], "length")
        assert len(complete.input_logprobs.token_logprobs) == len(PROMPT)
        (row,) = complete.output_logprobs.token_ids_logprobs
        (expected,) = only(stub, max_new_tokens=1, **fields).output_logprobs.token_ids_logprobs
        assert (row.token_ids, row.values) == ([7, 3], expected.values)


@pytest.mark.parametrize(
    "limit", [{"context_length": 16}, {"max_total_tokens": 19, "page_size": 4}], ids=str
)
def test_prompt_plus_output_never_passes_the_context_or_the_pool(limit):
    with serve(**limit) as server, connect(server.address) as stub:
        for length, wanted, got in [
            (12, 3, 3),
            (12, 4, 4),
            (12, 5, 4),
            (15, None, 1),
            (1, None, 15),
        ]:
            samples = stub.Generate(
                request([7] * length, max_new_tokens=wanted, ignore_eos=True, n=2)
            )
            endings = [(c.completion_tokens, c.finish_reason) for c in completes(samples)]
            assert endings == [(got, "length")] * 2
        for length, stream in itertools.product([16, 17], [False, True]):
            assert refusal(stub.Generate(request([7] * length, stream=stream))) == (
                f"tokenized.input_ids: the prompt has {length} tokens, but the limit is 15"
            )
