"""/v1/chat/completions. tests/interop has the official client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from click.testing import CliRunner

from sglang_ref_server import cli
from sglang_ref_server.worker import limits
from sglang_scheduler import AdminClient, SchedulerClient
from sglang_scheduler.script import Rule
from tests.support.http import events, opened, post
from tests.support.servers import eventually, serve

PATH = "/v1/chat/completions"
USER = {"role": "user", "content": "Hi"}
HEAD = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "time")
]


def call(name, city):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"city": "{city}"}}}}</tool_call>'


def chat(server, **fields):
    return post(server, PATH, {"messages": [USER], **fields}).ok()


def streamed(server, **fields):
    """The first choice's message as its deltas add up, and its finish reason."""
    message, finishes = {"content": "", "reasoning_content": "", "calls": {}}, []
    for chunk in events(server, PATH, {"messages": [USER], "stream": True, **fields}):
        (choice,) = chunk["choices"]
        assert not finishes, "a chunk follows the finish"
        finishes += filter(None, [choice["finish_reason"]])
        for key in ("content", "reasoning_content"):
            message[key] += choice["delta"].get(key) or ""
        for each in choice["delta"].get("tool_calls", ()):
            name, arguments = message["calls"].get(each["index"], (each["function"]["name"], ""))
            message["calls"][each["index"]] = name, arguments + each["function"]["arguments"]
    return message | {"calls": list(message["calls"].values())}, *finishes


def whole(server, **fields):
    (choice,) = chat(server, **fields)["choices"]
    message = choice["message"]
    calls = [tuple(each["function"].values()) for each in message.get("tool_calls", ())]
    thought = message["reasoning_content"] or ""
    found = {"content": message["content"], "reasoning_content": thought, "calls": calls}
    return found, choice["finish_reason"]


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def prompt_of(server, **fields):
    choice = chat(server, max_tokens=1, return_prompt_token_ids=True, **fields)["choices"][0]
    return server.deployment.tokenizer.decode(choice["prompt_token_ids"], skip_special_tokens=False)


def test_samples_tokens_and_logprobs_are_those_over_grpc(sim):
    options = {"n": 2, "seed": 5, "top_logprobs": 2, "logprobs": True}
    with SchedulerClient(sim.address) as client:
        direct = client.chat([USER], max_new_tokens=6, **options)
    extras = {"return_token_ids": True, "return_meta_info": True}
    reply = chat(sim, max_completion_tokens=6, model="mine", **extras, **options)
    assert (reply["object"], reply["model"]) == ("chat.completion", "mine")
    for choice, sample in zip(reply["choices"], direct.completions, strict=True):
        assert (choice["index"], choice["response_token_ids"]) == (sample.index, sample.token_ids)
        assert (choice["message"]["content"], choice["finish_reason"]) == (sample.text, "length")
        logprobs = choice["logprobs"]["content"]
        expected = pytest.approx([each.logprob for each in sample.logprobs])
        assert [each["logprob"] for each in logprobs] == expected
        assert [each[0] for each in choice["meta_info"]["output_token_logprobs"]] == expected
        assert {len(each["top_logprobs"]) for each in logprobs} == {2}
    length = len(reply["choices"][0]["prompt_token_ids"])
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (
        length,
        length + 12,
    )


def test_a_stream_has_every_token_once_and_ends_with_its_usage(sim):
    sim.admin.script(Rule(text=["é!", "ok"]))
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": [USER], "n": 2, "logprobs": True, "return_output_ids_in_sglext": True}
    *chunks, ids, last = events(sim, PATH, body | {"stream": True, "stream_options": options})
    reply = chat(sim, **body)
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    assert ids["sglext"] == reply["sglext"]
    assert all(each["usage"] for each in chunks if each["choices"][0]["logprobs"])
    for choice in reply["choices"]:
        own = [c for each in chunks for c in each["choices"] if c["index"] == choice["index"]]
        assert own[0]["delta"]["role"] == "assistant" and own[-1]["finish_reason"] == "stop"
        tokens = [
            t["bytes"] for each in own if each["logprobs"] for t in each["logprobs"]["content"]
        ]
        assert tokens == [each["bytes"] for each in choice["logprobs"]["content"]]
        assert b"".join(map(bytes, tokens[:-1])).decode() == choice["message"]["content"]


@both_ways
@pytest.mark.parametrize(
    ("text", "fields", "content", "thought"),
    [
        (" a \n", {}, " a \n", ""),
        ("<think>\nhm\n</think>\n\nb", {}, "\n\nb", "\nhm\n"),
        ("<think>hm</think>b", {"stream_reasoning": False}, "b", "hm"),
        ("<think>hm</think>b", {"separate_reasoning": False}, "<think>hm</think>b", ""),
        ("<think>never closed", {}, "", "never closed"),
        ("one. two", {"stop": "."}, "one", ""),
        (call("time", "Oslo"), {}, call("time", "Oslo"), ""),
        (call("time", "Oslo"), {"tools": TOOLS, "tool_choice": "none"}, call("time", "Oslo"), ""),
        ('<tool_call>{"name": "time", "a', {"tools": TOOLS}, '<tool_call>{"name": "time", "a', ""),
    ],
)
def test_content_and_reasoning_keep_their_whitespace(sim, ask, text, fields, content, thought):
    sim.admin.script(Rule(text=text))
    expected = {"content": content, "reasoning_content": thought, "calls": []}
    assert ask(sim, **fields) == (expected, "stop")


@both_ways
def test_calls_follow_a_thought_and_text(sim, ask):
    sim.admin.script(Rule(text=f"<think>hm</think>So{call('weather', 'Ås')}{call('time', 'Rome')}"))
    calls = [("weather", '{"city": "Ås"}'), ("time", '{"city": "Rome"}')]
    expected = {"content": "So", "reasoning_content": "hm", "calls": calls}
    assert ask(sim, tools=TOOLS) == (expected, "tool_calls")
    assert ask(sim, tools=TOOLS, parallel_tool_calls=False)[0]["calls"] == calls[:1]
    unsplit = expected | {"content": "<think>hm</think>So", "reasoning_content": ""}
    assert ask(sim, tools=TOOLS, separate_reasoning=False)[0] == unsplit
    assert ask(sim, tools=TOOLS, stop="</tool_call>")[0]["calls"] == calls[:1]


@both_ways
def test_half_of_a_surrogate_pair_in_a_call_stays_an_escape(sim, ask):
    sim.admin.script(Rule(text=call(r"a\udc00", r"é\ud83d")))
    assert ask(sim, tools=TOOLS)[0]["calls"] == [(r"a\udc00", r'{"city": "é\ud83d"}')]


def test_a_decode_worker_takes_the_rooms_that_a_gateway_lists_for_the_samples(sim):
    asked = {"n": 2, "seed": 1, "max_tokens": 5}
    prefill = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with (
        serve("sim", http_port=0, **prefill) as a,
        serve("sim", http_port=0, disaggregation_mode="decode") as b,
        ThreadPoolExecutor() as pool,
    ):
        rooms = {"bootstrap_host": ["127.0.0.1"] * 2, "bootstrap_port": [a.bootstrap_port] * 2}
        rooms["bootstrap_room"] = [7, 90]
        first, second = pool.map(lambda to: chat(to, **asked, **rooms), (a, b))
        refused = post(b, PATH, {"messages": [USER], **rooms})
    assert first["usage"]["completion_tokens"] == 2
    assert second["choices"] == chat(sim, **asked)["choices"]
    assert refused.message.startswith("bootstrap_host: ")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_caller_who_leaves_ends_every_sample(sim, is_streamed):
    sim.admin.script(Rule(text="abc", stall_after_tokens=1))
    with opened(sim, "POST", PATH, {"messages": [USER], "n": 2, "stream": is_streamed}):
        eventually(lambda: len(sim.admin.journal))
    eventually(lambda: sim.admin.journal[0].outcome == "cancelled")


def test_reasoning_tokens_are_counted_to_the_end_of_the_thought(sim):
    sim.admin.script(Rule(text="<think>hm</think>an answer"))
    count = len(sim.deployment.tokenizer.encode("<think>hm</think>", add_special_tokens=False))
    usage = chat(sim)["usage"]
    assert (
        usage["reasoning_tokens"] == usage["completion_tokens_details"]["reasoning_tokens"] == count
    )
    sim.admin.script(Rule(text="an answer"))
    assert chat(sim)["usage"]["reasoning_tokens"] == 0


@both_ways
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "time"}}])
def test_a_forced_call_fits_its_schema(sim, ask, choice):
    message, finish = ask(sim, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=1)
    ((name, arguments),) = message["calls"]
    assert (finish, message["content"]) == ("tool_calls", "")
    assert name == "time" or (name == "weather" and choice == "required")
    jsonschema.validate(json.loads(arguments), CITY)


def test_a_strict_tool_holds_a_call_that_the_model_begins_itself(sim, tmp_path):
    folder = shutil.copytree(sim.deployment.tokenizer_folder, tmp_path / "tokenizer")
    spec, opener = (
        json.loads((folder / "tokenizer.json").read_text()),
        sim.deployment.tokenizer.vocab_size,
    )
    added = {"id": opener, "content": "<tool_call>", "special": False}
    spec["added_tokens"].append(spec["added_tokens"][0] | added)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    strict = [{"function": {"name": "time", "parameters": CITY, "strict": True}}]
    free = {"tools": strict, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 80}
    with serve("sim", http_port=0, tokenizer_path=str(folder)) as server:
        ((name, arguments),) = whole(server, logit_bias={opener: 100, ord(" "): -50}, **free)[0][
            "calls"
        ]
        assert name == "time" and json.loads(arguments)["city"] in ("Oslo", "Rome")
        message, _ = whole(server, logit_bias={opener: -100}, **free)
        assert message["content"] and not message["calls"]


@pytest.mark.parametrize(
    "form",
    [{"json_schema": {"name": "city", "schema": CITY}}, {"schema": CITY}],
    ids=["nested", "bare"],
)
def test_a_response_format_holds_the_content(sim, form):
    message, _ = whole(sim, response_format={"type": "json_schema", **form}, seed=2)
    jsonschema.validate(json.loads(message["content"]), CITY)


def test_a_last_assistant_turn_is_continued_or_becomes_the_users(sim):
    messages = [USER, {"role": "assistant", "content": "It is "}]
    assert prompt_of(sim, messages=messages, continue_final_message=True) == HEAD + "It is "
    assert prompt_of(sim, messages=messages).endswith(HEAD.replace("Hi", "It is "))
    sim.admin.script(Rule(text="more</think>done"))
    messages[1]["content"] = "<think>some "
    message, _ = whole(sim, messages=messages, continue_final_message=True)
    assert (message["reasoning_content"], message["content"]) == ("more", "done")


def test_the_template_sees_tools_and_past_calls_as_sglang_shows_them(sim):
    past = {"id": "1", "function": {"name": "time", "arguments": '{"city":"Oslo"}'}}
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [
        USER,
        {"role": "assistant", "tool_calls": [past]},
        {"role": "tool", "content": parts},
    ]
    named = {"function": {"name": "time"}}
    prompt = prompt_of(sim, messages=messages, tools=TOOLS, tool_choice=named)
    shown = {"type": "function", "function": TOOLS[1]["function"] | {"description": None}}
    assert json.dumps(shown) in prompt and "weather" not in prompt
    assert call("time", "Oslo") in prompt and "tool\na b<" in prompt


def test_input_ids_take_the_place_of_the_rendered_messages(sim):
    choice = chat(sim, input_ids=[5, 6, 7], max_tokens=1, return_token_ids=True)["choices"][0]
    assert choice["prompt_token_ids"] == [5, 6, 7]


def test_a_models_own_template_defaults_and_named_parsers_apply(tmp_path, sim):
    for file in sim.deployment.tokenizer_folder.glob("tokenizer*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    template = "{{ messages[0].content }}|{{ enable_thinking }}|{{ reasoning_effort }}|{{ mine }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')
    flags = {"tool_call_parser": "pythonic", "reasoning_parser": "qwen3", "enable_admin": True}
    flags |= {"tokenizer_path": str(tmp_path), "enable_cache_report": True}
    with serve("sim", http_port=0, **flags) as server, AdminClient(server.address) as admin:
        assert prompt_of(server, reasoning_effort="none") == "Hi|False|none|"
        own = {"enable_thinking": False, "mine": 3}
        assert prompt_of(server, reasoning={"effort": "low"}, chat_template_kwargs=own) == (
            "Hi|False|low|3"
        )
        parts = [{"type": "text", "text": text} for text in "ab"]
        assert prompt_of(server, messages=[{"role": "user", "content": parts}]) == "a b|||"
        first, second = (chat(server, max_tokens=8)["choices"] for _ in range(2))
        assert first == second and chat(server, max_tokens=8, top_k=-1, seed=1)["choices"] != first
        long = {"messages": [{"role": "user", "content": "ab " * 40}], "max_tokens": 1}
        details = [chat(server, **long)["usage"]["prompt_tokens_details"] for _ in range(2)]
        assert details[0]["cached_tokens"] == 0 < details[1]["cached_tokens"]
        # A named parser lets the model think before its constraint, unless the chat says no.
        assert whole(server, regex="a{3}", max_tokens=5)[1] == "length"
        assert whole(server, regex="a{3}", reasoning_effort="none")[0]["content"] == "aaa"
        admin.script(Rule(text='[time(city="Oslo")]'))
        assert whole(server, tools=TOOLS)[0]["calls"] == [("time", '{"city": "Oslo"}')]


def test_a_thought_that_the_prompt_opens_comes_before_the_constraint(sim, tmp_path):
    folder = shutil.copytree(sim.deployment.tokenizer_folder, tmp_path / "tokenizer")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    closer = sim.deployment.tokenizer.vocab_size
    added = {"added_tokens_decoder": {closer: {"content": "</think>", "special": True}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(added))
    with serve("sim", http_port=0, tokenizer_path=str(folder)) as server:
        message, _ = whole(server, regex="a{3}", max_tokens=5, logit_bias={ord("b"): 100})
        assert (message["reasoning_content"], message["content"]) == ("bbbbb", "")
        reply = chat(server, regex="a{3}", max_tokens=5, logit_bias={closer: 100})
        assert reply["choices"][0]["message"]["content"] == "aaa"
        assert reply["usage"]["reasoning_tokens"] == 1


def test_speculation_is_reported_for_each_sample():
    with serve("sim", http_port=0, speculative_algorithm="NGRAM") as server:
        asked = {
            "max_tokens": 20,
            "logit_bias": {ord("b"): 100},
            "return_spec_tokens_details": True,
        }
        lone, several = (
            chat(server, n=n, **asked)["sglext"]["spec_tokens_details"] for n in (1, 2)
        )
    assert len(several) == 2 and all(each["spec_num_correct_drafts"] for each in [lone, *several])


def test_a_rendered_chat_and_a_text_to_parse_have_the_limit_of_any_text(sim, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_CHARS", len(HEAD))
    parse = {"text": HEAD, "reasoning_parser": "qwen3"}
    assert chat(sim, max_tokens=1) and post(sim, "/separate_reasoning", parse).ok()
    monkeypatch.setattr(limits, "TEXT_CHARS", len(HEAD) - 1)
    assert post(sim, PATH, {"messages": [USER]}).message.startswith(f"messages: has {len(HEAD)} ")
    assert post(sim, "/separate_reasoning", parse).message.startswith(f"text: has {len(HEAD)} ")


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "audio_url"}]}]},
            "messages[0].content",
        ),
        ({"messages": [{"role": "user", "content": IMAGE}]}, "messages"),
        ({"messages": [{"role": "system", "content": "a", "tools": TOOLS}]}, "messages[0].tools"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tool_choice": "required"}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex, response_format"),
        ({"regex": "("}, "regex"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"top_p": 3}, "top_p"),
        ({"top_p": 3, "stream": True}, "top_p"),
        ({"n": 0}, "n"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"seed": []}, "seed"),
        ({"max_tokens": 10**9}, "max_tokens"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        ({"input_ids": [-1]}, "input_ids"),
        ({"model": "base:unknown"}, "lora_path"),
        ({"return_meta_info": True, "stream": True}, "return_meta_info"),
        ({"stop_regex": "a"}, "stop_regex"),
        ({"return_routed_experts": True}, "return_routed_experts"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_journaled(sim, fields, named):
    reply = post(sim, PATH, {"messages": [USER], "rid": "mine", **fields})
    assert (reply.status, reply.json()["object"], reply.json()["code"]) == (400, "error", 400)
    assert reply.message.startswith(named), reply.message
    assert [each.request_id for each in sim.admin.journal] == ["mine"]


def test_rules_see_the_rendered_prompt_and_may_fail_a_stream(sim):
    sim.admin.script(Rule(prompt=HEAD, text="abcdef", error=503, message="no", fail_after_tokens=2))
    *chunks, last = events(sim, PATH, {"messages": [USER], "stream": True})
    assert chunks and (last["error"]["code"], last["error"]["message"]) == (503, "no")
    assert post(sim, PATH, {"messages": [USER]}).status == 503
    assert {each.prompt for each in sim.admin.journal} == {HEAD}


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_a_bad_parser_is_refused_at_the_start(flag):
    result = CliRunner().invoke(cli.main, ["--model-path", "sim", "--http-port", "0", flag, "x"])
    assert result.exit_code == 2 and flag in result.output and "gpt-oss" in result.output
    result = CliRunner().invoke(cli.main, ["--model-path", "sim", flag, "gpt-oss"])
    assert result.exit_code == 2 and "needs --http-port" in result.output
