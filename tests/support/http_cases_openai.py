"""The recorded cases of the routes in OpenAI's style, and of the parsers."""

from tests.support.http_cases_generate import IDS, OTHER_IDS, OTHER_TEXT, TEXT, each_afresh

MODEL = {"model": "served"}
# A system message of our own is shorter than the template's.
MESSAGES = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Name a fruit."}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": CITY}}]
CALL = '<tool_call>\n{"name": "go", "arguments": {"city": "Rome"}}\n</tool_call>'
THOUGHT = "<think>Hm.</think>Figs."
STREAM = {"stream": True}
USAGE = {"stream_options": {"include_usage": True}}


def chat_body(**fields):
    # SGLang's qwen3 parser takes every reply for a thought unless it is told otherwise.
    plain = {"messages": MESSAGES, "chat_template_kwargs": {"enable_thinking": False}}
    return MODEL | plain | {"temperature": 0, "max_tokens": 2} | fields


def dictated(reply, **fields):
    """The model is too small to call a tool or to think, so a grammar gives it no choice."""
    quoted = reply.replace('"', '\\"').replace("\n", "\\n")
    return chat_body(ebnf=f'root ::= "{quoted}"', max_tokens=48, **fields)


def joined(events):
    """Where a parser cuts its deltas is its own business, so they are put together."""

    def add(whole, part):
        for key, value in part.items():
            if key in ("content", "reasoning_content", "arguments") and value:
                whole[key] = (whole.get(key) or "") + value
            elif key == "tool_calls":
                for call in value or ():
                    add(whole.setdefault(f"tool_calls[{call['index']}]", {}), call)
            elif isinstance(value, dict):
                add(whole.setdefault(key, {}), value)
            elif value not in (None, ""):
                whole[key] = value

    choice = {}
    for event in events[:-1]:
        add(choice, event["choices"][0])
    return [choice, events[-1]]


def chat(caller):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    begun = [*MESSAGES, {"role": "assistant", "content": "A ripe"}]
    extras = dict.fromkeys(
        ("return_meta_info", "return_token_ids", "return_prompt_token_ids"), True
    )
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    bodies = {
        "plain": chat_body(),
        "parts": chat_body(messages=[MESSAGES[0], *parts]),
        "max-completion-tokens": chat_body(max_tokens=None, max_completion_tokens=1),
        "continued": chat_body(messages=begun, continue_final_message=True),
        "stop": chat_body(stop=[" "], max_tokens=4),
        "n": chat_body(n=2),
        "logprobs": chat_body(logprobs=True, top_logprobs=2),
        "sglangs-additions": chat_body(rid="mine", logprobs=True, top_k=1, **extras),
        "json-schema": chat_body(response_format=schema, max_tokens=4),
        "json-object": chat_body(response_format={"type": "json_object"}),
        "another-model": chat_body(model="other"),
        "stream": chat_body(**STREAM),
        "stream-with-usage": chat_body(logprobs=True, top_logprobs=1, **STREAM, **USAGE),
        "stream-n": chat_body(n=2, max_tokens=1, **STREAM),
    }
    each_afresh(caller, "/v1/chat/completions", bodies)
    caller.post("cached", "/v1/chat/completions", chat_body(max_tokens=1))
    for name, sent in {
        "no-messages": chat_body(messages=[]),
        "unknown-role": chat_body(messages=[{"role": "pilot", "content": "Hi"}]),
        "bad-value": chat_body(top_p=2),
        "bad-value-in-a-stream": chat_body(top_p=2, **STREAM),
        "long-answer": chat_body(max_tokens=4000),
        "required-without-tools": chat_body(tool_choice="required"),
        "not-json": b"{",
    }.items():
        caller.post(name, "/v1/chat/completions", sent)


def tools(caller):
    named = {"type": "function", "function": {"name": "go"}}
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    call = {"id": "c", "type": "function", "function": {"name": "go", "arguments": "{}"}}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Figs", "tool_call_id": "c"},
    ]
    bodies = {
        "call": dictated(CALL, tools=TOOLS),
        "no-call": chat_body(tools=TOOLS),
        "none": chat_body(tools=TOOLS, tool_choice="none"),
        "named": chat_body(tools=strict, tool_choice=named, max_tokens=40),
        "result": chat_body(messages=history, tools=TOOLS),
        "unknown-name": chat_body(tools=TOOLS, tool_choice=named | {"function": {"name": "x"}}),
    }
    each_afresh(caller, "/v1/chat/completions", bodies)
    caller.post(
        "stream", "/v1/chat/completions", dictated(CALL, tools=TOOLS, **STREAM), keep=joined
    )


def reasoning(caller):
    bodies = {
        "apart": dictated(THOUGHT),
        "together": dictated(THOUGHT, separate_reasoning=False),
        "never-opened": chat_body(chat_template_kwargs=None),
    }
    each_afresh(caller, "/v1/chat/completions", bodies)
    caller.post("stream", "/v1/chat/completions", dictated(THOUGHT, **STREAM), keep=joined)


def completions(caller):
    changes = {
        "text": {},
        "ids": {"prompt": IDS},
        "batch": {"prompt": [TEXT, OTHER_TEXT]},
        "batch-of-ids-with-n": {"prompt": [IDS, OTHER_IDS], "n": 2, "max_tokens": 1},
        "stop": {"stop": ".", "max_tokens": 4},
        "logprobs": {"logprobs": 2},
        "echo": {"echo": True},
        "echo-with-logprobs": {"prompt": IDS, "echo": True, "logprobs": 1},
        "stream": STREAM,
        "stream-with-everything": {"echo": True, "logprobs": 1, **STREAM, **USAGE},
        "no-tokens": {"max_tokens": 0},
        "empty-prompt": {"prompt": ""},
        "bad-value": {"top_p": 2},
        "long-answer": {"max_tokens": 4000},
    }
    plain = MODEL | {"prompt": TEXT, "temperature": 0, "max_tokens": 2}
    each_afresh(caller, "/v1/completions", {k: plain | v for k, v in changes.items()})


def score(caller):
    changes = {
        "text": {},
        "softmax": {"apply_softmax": True},
        "ids": {"query": IDS, "items": [[253], [260, 2240]]},
        "item-first": {"item_first": True, "items": ["Well. "]},
        "no-labels": {"label_token_ids": None},
        "label-beyond-the-vocabulary": {"label_token_ids": [49152]},
    }
    plain = MODEL | {"query": TEXT, "items": [" a", " the"], "label_token_ids": [2240, 3575]}
    each_afresh(caller, "/v1/score", {k: plain | v for k, v in changes.items()})


def tokens(caller):
    for prefix, name in (("", "plain"), ("/v1", "v1")):
        caller.post(f"tokenize-{name}", f"{prefix}/tokenize", {"prompt": OTHER_TEXT})
        caller.post(f"detokenize-{name}", f"{prefix}/detokenize", {"tokens": IDS})
    caller.post("tokenize-a-batch", "/tokenize", {"prompt": [TEXT, "<|im_end|>"]})
    caller.post("tokenize-messages", "/tokenize", {"messages": MESSAGES})
    caller.post("tokenize-nothing", "/tokenize", {})
    caller.post("detokenize-a-batch", "/detokenize", {"tokens": [IDS, [2, 504]]})
    caller.post("detokenize-special", "/detokenize", {"tokens": [2], "skip_special_tokens": False})
    caller.post("detokenize-nothing", "/detokenize", {"tokens": []})
    caller.post("detokenize-words", "/detokenize", {"tokens": ["a"]})


def parsers(caller):
    for name, changes in {
        "call": {},
        "text-and-two-calls": {"text": f"Going.{CALL}\n{CALL}"},
        "no-call": {"text": "Figs."},
        "unknown-call-parser": {"tool_call_parser": "absent"},
    }.items():
        plain = {"text": CALL, "tools": TOOLS, "tool_call_parser": "hermes"}
        caller.post(name, "/parse_function_call", plain | changes)
    for name, changes in {
        "thought": {},
        "blocks": {"return_blocks": True},
        "no-thought": {"text": "Figs."},
        "thought-from-the-start": {"text": "Hm.</think>Figs.", "reasoning_parser": "deepseek-r1"},
        "no-reasoning-parser": {"reasoning_parser": None},
    }.items():
        plain = {"text": THOUGHT, "reasoning_parser": "qwen3"}
        caller.post(name, "/separate_reasoning", plain | changes)


def embeddings(caller):
    for name, changes in {
        "text": {},
        "batch": {"input": [TEXT, OTHER_TEXT]},
        "ids": {"input": [101, 2986, 102]},
        "empty": {"input": ""},
        "dimensions": {"dimensions": 4},
    }.items():
        caller.post(name, "/v1/embeddings", MODEL | {"input": TEXT} | changes)


def rerank(caller):
    for name, changes in {
        "plain": {},
        "best-alone": {"top_n": 1, "return_documents": False},
        "no-documents": {"documents": []},
    }.items():
        plain = {"query": TEXT, "documents": ["Figs are sweet.", "Paris is France's capital."]}
        caller.post(name, "/v1/rerank", plain | changes)
