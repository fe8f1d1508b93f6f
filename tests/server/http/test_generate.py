"""/generate on the back end without torch."""

import base64
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_ref_server.testing import Rule
from sglang_ref_server.worker import limits
from sglang_scheduler import AdminClient, SchedulerClient
from tests.support.http import events, opened, post
from tests.support.servers import eventually, serve

PROMPT = list(b"Hello")
SCORED = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2}
LISTS = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")
TIMES = ("id", "e2e_latency", "response_sent_to_client_ts", "cached_tokens")


def body(prompt=PROMPT, params=(), **fields):
    greedy = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True, **dict(params)}
    key = "text" if isinstance(prompt, str) or isinstance(prompt[0], str) else "input_ids"
    return {key: prompt, "sampling_params": greedy, **fields}


def generate(server, *arguments, **fields):
    return post(server, "/generate", body(*arguments, **fields)).ok()


def frames(server, *arguments, **fields):
    return events(server, "/generate", body(*arguments, stream=True, **fields))


def refusal(server, *arguments, **fields):
    reply = post(server, "/generate", body(*arguments, **fields))
    assert reply.status == 400, reply.text
    return reply


def steady(reply):
    """A reply without what differs between two runs of one request."""
    meta = {key: value for key, value in reply["meta_info"].items() if not key.startswith(TIMES)}
    return {**reply, "meta_info": meta}


@pytest.fixture(scope="module")
def flagged():
    flags = {"enable_metrics": True, "metrics_port": 0, "speculative_algorithm": "NGRAM"}
    with serve("sim", http_port=0, incremental_streaming_output=True, **flags) as server:
        yield server


def test_a_reply_has_sglangs_keys_and_the_tokens_of_grpc(sim):
    reply = generate(sim, "Hello", rid="mine", return_prompt_token_ids=True)
    with SchedulerClient(sim.address) as client:
        expected = client.generate(PROMPT, temperature=0, max_new_tokens=4, ignore_eos=True)
    meta = reply.pop("meta_info")
    ids = list(expected.completions[0].token_ids)
    assert reply == {"text": bytes(ids).decode(), "output_ids": ids, "prompt_token_ids": PROMPT}
    assert meta.pop("e2e_latency") > 0 and meta.pop("response_sent_to_client_ts") > 1e9
    assert meta == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 4, "ignored_stop": None},
        "prompt_tokens": 5,
        "completion_tokens": 4,
        "reasoning_tokens": 0,
        "cached_tokens": 0,
        "cached_tokens_details": None,
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": 4}],
        "num_retractions": 0,
        "dp_rank": None,
    }


def test_a_batch_with_samples_is_one_flat_list(sim):
    prompts, params = [[5, 6], [7]], {"n": 2, "temperature": 1.5, "sampling_seed": 3}
    replies = generate(sim, prompts, params, rid="r", return_logprob=[True, False])
    alone = [each["output_ids"] for ids in prompts for each in generate(sim, ids, params)]
    assert [each["output_ids"] for each in replies] == alone and alone[0] != alone[1]
    metas = [each["meta_info"] for each in replies]
    assert [each["id"] for each in metas] == ["r_0_0", "r_0_1", "r_1_0", "r_1_1"]
    assert ["output_token_logprobs" in each for each in metas] == [True, True, False, False]
    last = {each["index"]: each["output_ids"] for each in frames(sim, prompts, params)}
    assert last == dict(enumerate(alone))
    assert post(sim, "/generate", {"text": []}).ok() == []


def test_each_prompt_may_have_its_own_parameters(sim):
    sent = {"text": ["a", "b"], "rid": ["x", "y"], "token_ids_logprob": [[3], []]}
    sent["sampling_params"] = [{"max_new_tokens": count, "ignore_eos": True} for count in (1, 2)]
    metas = [each["meta_info"] for each in post(sim, "/generate", sent | SCORED).ok()]
    assert [(each["id"], each["completion_tokens"], LISTS[2] in each) for each in metas] == [
        ("x", 1, True),
        ("y", 2, False),
    ]
    assert sorted((call.request_id, call.prompt) for call in sim.admin.journal) == [
        ("x", "a"),
        ("y", "b"),
    ]


def test_frames_are_cumulative_and_the_last_is_the_whole_reply(sim):
    fields = {**SCORED, "token_ids_logprob": [9], "return_hidden_states": True}
    whole, streamed = generate(sim, **fields), frames(sim, **fields)
    assert steady(streamed[-1]) == steady(whole)
    for count, frame in enumerate(streamed, 1):
        meta = frame["meta_info"]
        assert (frame["text"], meta["completion_tokens"]) == (whole["text"][:count], count)
        assert (meta["finish_reason"] is None) == (count < 4) == ("e2e_latency" not in meta)
        for key in (*LISTS, "hidden_states"):
            assert meta[key] == whole["meta_info"][key][:count]


def test_incremental_frames_add_up_to_the_reply(flagged):
    fields = {**SCORED, "token_ids_logprob": [9]}
    whole, streamed = generate(flagged, **fields), frames(flagged, **fields)
    assert len(streamed) > 1 and "".join(each["text"] for each in streamed) == whole["text"]
    assert [id_ for each in streamed for id_ in each["output_ids"]] == whole["output_ids"]
    metas, meta = [each["meta_info"] for each in streamed], whole["meta_info"]
    for key in LISTS:
        assert [row for each in metas for row in each[key]] == meta[key]
    assert metas[-1]["input_token_logprobs"] == meta["input_token_logprobs"]
    assert metas[-1]["output_token_logprobs_length"] == 4


def test_metrics_add_times_and_speculation_its_counts(flagged):
    meta = generate(flagged, "aaaaaaaa", {"max_new_tokens": 20, "logit_bias": {"97": 99}})
    meta = meta["meta_info"]
    stamps = ("request_received_ts", "api_server_dispatch_finish_ts", "forward_entry_time")
    times = [meta[key] for key in (*stamps, "prefill_finished_time", "request_finished_ts")]
    assert times == sorted(times)
    phases = ("before_queue", "queue_time", "prefill_latency", "after_prefill")
    assert sum(map(meta.get, phases)) == pytest.approx(meta["first_token_latency"])
    assert 0 < meta["spec_num_correct_drafts"] <= meta["spec_num_proposed_drafts"]
    assert meta["spec_accept_length"] > 1


@pytest.mark.parametrize(
    ("params", "text", "matched"),
    [
        ({"stop": "cd"}, "ab", "cd"),
        ({"stop": ["x", "cd"], "no_stop_trim": True}, "abcd", "cd"),
        ({"stop_token_ids": [99]}, "ab", 99),
    ],
)
def test_a_stop_is_cut_from_the_text_but_not_from_the_ids(sim, params, text, matched):
    sim.admin.script(Rule(text="abcdef"))
    reply = generate(sim, PROMPT, {"max_new_tokens": None, "ignore_eos": False, **params})
    assert (reply["text"], reply["output_ids"][:3]) == (text, list(b"abc"))
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}


def test_the_token_limit_is_128_unless_it_is_null(sim):
    sim.admin.script(Rule(text="a" * 200))
    sizes = [
        len(post(sim, "/generate", {"text": "x", "sampling_params": params}).ok()["text"])
        for params in (None, {"max_new_tokens": None})
    ]
    assert sizes == [128, 200]


@pytest.mark.parametrize(
    "params",
    [{"regex": "7"}, {"json_schema": '{"const": 7}'}, {"ebnf": 'root ::= "7"'}, {"choice": ["7"]}],
)
def test_a_constraint_holds_and_what_it_bans_has_the_least_logprob(sim, params):
    reply = generate(sim, PROMPT, {"ignore_eos": False, **params}, **SCORED, token_ids_logprob=[1])
    assert reply["text"].strip() == "7"
    assert reply["meta_info"][LISTS[2]][0] == [[-3.4028234663852886e38, 1, None]]


def test_the_prompts_first_reported_token_has_no_logprob(sim):
    fields = {**SCORED, "token_ids_logprob": [65], "return_text_in_logprobs": True}
    meta = generate(sim, PROMPT, {"max_new_tokens": 0}, **fields)["meta_info"]
    assert meta["input_token_logprobs"][0] == [None, ord("e"), "e"]
    assert [text for _, _, text in meta["input_token_logprobs"]] == list("ello")
    assert meta["input_top_logprobs"][0] is meta["input_token_ids_logprobs"][0] is None
    assert [len(meta[key]) for key in LISTS] == [0, 1, 1]


def test_flat_arrays_hold_the_nested_rows(sim):
    flags = dict.fromkeys(
        ("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"), True
    )
    nested, flat, packed = (
        generate(sim, **SCORED, **more)["meta_info"]
        for more in ({}, flags, flags | {"return_flat_raw_top_logprobs_b64": True})
    )
    for key, skipped in (("input_top_logprobs", 1), ("output_top_logprobs", 0)):
        rows = nested[key][skipped:]
        assert key not in flat
        assert (flat[f"{key}_shape"], flat[f"{key}_null_prefix"]) == ([len(rows), 2], skipped)
        for place, (part, code) in enumerate((("val", "<f"), ("idx", "<i"))):
            values = [entry[place] for row in rows for entry in row]
            data = base64.b64decode(packed[f"{key}_{part}_flat_b64"])
            unpacked = [value for (value,) in struct.iter_unpack(code, data)]
            assert flat[f"{key}_{part}_flat"] == values == pytest.approx(unpacked)


def test_each_position_may_name_its_own_ids(sim):
    def rows(**fields):
        reply = generate(sim, PROMPT, {"max_new_tokens": 0}, **SCORED, **fields)
        return reply["meta_info"]["input_token_ids_logprobs"]

    every = rows(token_ids_logprob=[7, 8])
    expected = [None, every[1][::-1], None, every[3][:1]]
    assert rows(token_ids_logprob_rows=[[8, 7], [], [7]]) == expected


def test_only_requests_with_the_same_salt_and_key_share_the_cache(sim):
    salts = [{}, {"cache_salt": "a"}, {"extra_key": "a"}, {"extra_key": "a"}]
    metas = [generate(sim, "x" * 40, **each)["meta_info"] for each in salts]
    assert [each["cached_tokens"] for each in metas] == [0, 0, 0, 32]
    assert metas[-1]["cached_tokens_details"]["device"] == 32


@pytest.mark.parametrize(("after", "texts"), [(2, ["ab", ""]), (5, ["abcd", "a"])])
def test_an_abort_in_a_stall_gives_the_tokens_before_it(sim, after, texts):
    sim.admin.script(Rule(text="abcdef", stall_after_tokens=after))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(generate, sim, PROMPT, {"n": 2}, rid="r", return_logprob=True)
        sim.admin.journal.wait_for(1, "stalled")
        post(sim, "/abort_request", {"rid": "r"})
    metas = [each["meta_info"] for each in call.result()]
    assert [each["text"] for each in call.result()] == texts
    assert [len(each["output_token_logprobs"]) for each in metas] == list(map(len, texts))
    assert metas[-1]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize(("has_begun", "has_rule"), [(False, False), (True, False), (True, True)])
def test_an_abort_is_a_reply_with_the_output_so_far(sim, has_begun, has_rule):
    if has_rule:
        sim.admin.script(Rule(text="a" * 9999))
    engine, steps = sim.worker.engine, sim.worker.engine.load.steps
    post(sim, "/slow_down", {"forward_sleep_time": 0.01})
    if not has_begun:
        sim.admin.pause("in_place")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(
            generate, sim, PROMPT, {"max_new_tokens": None}, rid="r", return_logprob=True
        )
        try:
            eventually(lambda: engine.load.steps > steps + 1 if has_begun else engine.open_requests)
            assert refusal(sim, rid="r").message == "rid: 'r' is already running"
        finally:
            sim.admin.abort_all()
    tokens, meta = len(call.result()["output_ids"]), call.result()["meta_info"]
    assert (tokens > 0, meta["finish_reason"]["type"]) == (has_begun, "abort")
    assert len(meta["output_token_logprobs"]) == meta["weight_versions"][0]["end"] == tokens


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_closed_connection_frees_every_prompt(sim, is_streamed):
    sim.admin.script(Rule(stall_after_tokens=1))
    with opened(sim, "POST", "/generate", body(["a", "b"], stream=is_streamed)):
        sim.admin.journal.wait_for(2, "stalled")
    assert [call.outcome for call in sim.admin.journal.wait_for(2)] == ["cancelled"] * 2
    eventually(lambda: not sim.worker.engine.open_requests)


def test_a_rules_faults_are_statuses_or_last_events(sim):
    sim.admin.script(
        Rule(request_id="early", status="UNAVAILABLE"),
        Rule(request_id="late", error=429, message="slow down", fail_after_tokens=2),
        Rule(request_id="cut", cut_after_tokens=1),
    )
    assert post(sim, "/generate", body(rid="early", stream=True)).status == 503
    assert post(sim, "/generate", body(rid="late")).status == 429
    *_, before, last = frames(sim, rid="late")
    assert len(before["output_ids"]) == 2
    assert (last["error"]["code"], last["error"]["message"]) == (429, "slow down")
    assert post(sim, "/generate", body(rid="cut")).status == 500
    assert frames(sim, rid="cut")[-1]["meta_info"]["finish_reason"] is None


def test_a_preempted_sample_counts_its_retractions():
    with serve("sim", http_port=0, max_total_tokens=64, page_size=1) as server:
        replies = generate(server, [[1], [2]], {"max_new_tokens": 50, "n": 2})
        counts = [each["meta_info"]["num_retractions"] for each in replies]
        assert sum(counts) == server.worker.engine.load.preemptions > 0


def test_a_decode_worker_continues_from_its_prefill_worker(sim):
    with (
        serve(
            "sim", http_port=0, disaggregation_mode="prefill", disaggregation_bootstrap_port=0
        ) as a,
        serve("sim", http_port=0, disaggregation_mode="decode") as b,
        ThreadPoolExecutor() as pool,
    ):
        place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": a.bootstrap_port}
        first, second = pool.map(
            lambda to: generate(to, ["a", "b"], **place, bootstrap_room=7), (a, b)
        )
        assert refusal(b).message.startswith("bootstrap_room: ")
    assert [len(each["output_ids"]) for each in first] == [1, 1]
    assert [each["text"] for each in second] == [each["text"] for each in generate(sim, ["a", "b"])]


@pytest.mark.parametrize(
    ("field", "params", "fields"),
    [
        ("sampling_params.top_p", {"top_p": 3}, {}),
        ("sampling_params.top_k", {"top_k": 0}, {}),
        ("sampling_params.n", {"n": 0}, {}),
        ("sampling_params.max_new_tokens", {"max_new_tokens": 10**9}, {}),
        ("sampling_params.temperature", {"temperature": -1}, {}),
        ("sampling_params.logit_bias", {"logit_bias": {"x": 1}}, {}),
        ("sampling_params.regex", {"regex": "("}, {}),
        ("sampling_params.regex, sampling_params.ebnf", {"regex": "a", "ebnf": "b"}, {}),
        ("sampling_params.stop_regex", {"stop_regex": "a"}, {}),
        ("sampling_params.beam_width", {"beam_width": 2}, {}),
        ("text, input_ids, input_embeds", {}, {"input_ids": None}),
        ("text", {}, {"input_ids": None, "text": ""}),
        ("input_ids", {}, {"input_ids": []}),
        ("input_ids", {}, {"input_ids": [[1], [-1]]}),
        ("input_ids", {}, {"input_ids": [2**63]}),
        ("input_embeds", {}, {"input_embeds": [[1.0]]}),
        ("input_embeds", {}, {"input_ids": None, "input_embeds": [[1.0]]}),
        ("rid", {}, {"rid": ["a"]}),
        ("rid", {}, {"input_ids": [[1], [2]], "rid": ["a", "a"]}),
        ("return_logprob", {}, {"input_ids": [[1], [2]], "return_logprob": [True]}),
        ("logprob_start_len", {}, {"return_logprob": True, "logprob_start_len": 9}),
        ("token_ids_logprob_rows", {}, {"token_ids_logprob_rows": [[1]]}),
        ("return_flat_raw_top_logprobs_b64", {}, {"return_flat_raw_top_logprobs_b64": True}),
        ("lora_path", {}, {"lora_path": "missing"}),
        ("priority", {}, {"priority": 2**40}),
        ("image_data", {}, {"image_data": "/etc/picture.png"}),
        ("custom_logit_processor", {}, {"custom_logit_processor": "pickled"}),
        ("routed_dp_rank", {}, {"routed_dp_rank": 1}),
        ("audio_data", {}, {"audio_data": "x"}),
        ("return_routed_experts", {}, {"return_routed_experts": True}),
    ],
)
def test_a_bad_value_is_refused_by_name_and_journaled(sim, field, params, fields):
    error = refusal(sim, PROMPT, params, **fields).json()["error"]
    assert list(error) == ["message"] and error["message"].startswith(f"{field}: ")
    assert error["message"] in [call.message for call in sim.admin.journal]
    error |= {"type": "invalid_request_error", "code": 400, "retryable": False}
    assert frames(sim, PROMPT, params, **fields)[-1] == {"error": error}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_wrong_type_is_a_status_in_one_of_two_shapes(sim, is_streamed):
    for name, value in (("top_p", "1"), ("stop", 5), ("max_tokens", 5), ("ignore_eos", 1)):
        error = refusal(sim, PROMPT, {name: value}, stream=is_streamed).json()["error"]
        assert error.startswith(f"sampling_params.{name}: ")
    error = refusal(sim, return_logprob=1, stream=is_streamed).json()["error"]
    assert error.startswith("return_logprob: ")
    for name, value in (("input_ids", [1, "a"]), ("rid", 5), ("sampling_params", "x")):
        reply = post(sim, "/generate", body(stream=is_streamed) | {name: value})
        assert (reply.status, reply.json()["object"]) == (400, "error")
        assert reply.message.startswith(name)


@pytest.mark.parametrize("number", [10**400, -(10**400)], ids=["above", "below"])
def test_a_huge_number_is_refused_by_name(sim, number):
    for name in ("n", "top_k", "temperature", "max_new_tokens", "min_new_tokens"):
        assert refusal(sim, PROMPT, {name: number}).message.startswith(f"sampling_params.{name}: ")
    assert "logit_bias" in refusal(sim, PROMPT, {"logit_bias": {"1": number}}).message
    for name in ("priority", "top_logprobs_num", "logprob_start_len"):
        assert refusal(sim, return_logprob=True, **{name: number}).message.startswith(name)


def test_what_gateways_and_trainers_spell_out_changes_nothing(sim):
    fields = {"model": "m", "log_metrics": True, "background": False, "return_entropy": False}
    fields |= {"image_data": [], "lora_path": None, "return_sampling_mask": [False, False]}
    params = {"top_k": 100_000_000, "stop_token_ids": [], "regex": "", "n": None, "stop": None}
    plain, spelt = generate(sim, ["a", "b"]), generate(sim, ["a", "b"], params, **fields)
    assert list(map(steady, spelt)) == list(map(steady, plain))


def test_the_limits_of_one_body(sim):
    def is_served(field, prompts, params=(), **fields):
        """A rule fails the requests that pass their checks, so nothing is computed."""
        reply = post(sim, "/generate", body(prompts, params, **fields))
        assert reply.status == 418 or reply.message.startswith(f"{field}: "), reply.text
        return reply.status == 418

    sim.admin.script(Rule(error=418))
    for over, prompts in enumerate((8, 17)):  # 17 times 241 is one too many.
        n = (limits.BODY_SAMPLES + over) // prompts
        assert is_served("sampling_params.n", [[1]] * prompts, {"n": n}) != over
    field, width = "top_logprobs_num, token_ids_logprob", sim.deployment.capabilities.hidden_size
    for over in (0, 1):
        params = {"n": 64, "max_new_tokens": limits.BODY_LOGPROBS // 64 // 256 + over}
        assert is_served(field, [1], params, return_logprob=True, top_logprobs_num=255) != over
        params = {"max_new_tokens": limits.BODY_HIDDEN_VALUES // width // 32 - 1 + over}
        assert (
            is_served("return_hidden_states", [[1]] * 32, params, return_hidden_states=True) != over
        )
    assert not is_served("input_ids", [[1]] * (limits.SAMPLES + 1))
    assert not is_served("cache_salt", [[1]] * 1024, cache_salt="x" * (limits.FIELD_BYTES >> 10))


def test_a_reply_past_its_limit_is_an_error(sim, monkeypatch):
    sent = body([1] * 900, {"n": 2}, return_prompt_token_ids=True)
    size = len(post(sim, "/generate", sent).data)
    monkeypatch.setattr(limits, "BODY_REPLY_BYTES", size + 200)
    assert post(sim, "/generate", sent).status == 200
    monkeypatch.setattr(limits, "BODY_REPLY_BYTES", size - 200)
    assert "bytes in its reply" in post(sim, "/generate", sent).message


def test_a_bulky_reply_is_written_beside_the_event_loop_with_the_same_values(sim):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 200}
    short, long = (generate(sim, [7] * count, **fields)["meta_info"] for count in (5, 300))
    assert len(long["input_top_logprobs"]) == 300
    assert long["input_top_logprobs"][:5] == short["input_top_logprobs"]


@pytest.mark.thorough
def test_an_embedding_that_is_aborted_in_a_stall_has_no_vector():
    with (
        serve("sim", http_port=0, enable_admin=True, is_embedding=True) as server,
        AdminClient(server.address) as admin,
        ThreadPoolExecutor() as pool,
    ):
        admin.script(Rule(stall_after_tokens=1))
        call = pool.submit(post, server, "/encode", {"text": "a"})
        admin.journal.wait_for(1, "stalled")
        admin.abort_all()
        assert call.result().status == 499
