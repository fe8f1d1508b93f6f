"""The recorded cases of /generate, and of the routes that take the same body."""

from tests.support.http_recording import loosely

TEXT, IDS = "The capital of France is", [504, 3575, 282, 4649, 314]
# No two prompts begin alike, since the race between them would decide what is cached.
OTHER_TEXT, OTHER_IDS = "Größe Δ 東", [1604, 3987, 46477, 24]
ANSWERED = "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes."
SCHEMA = '{"type":"object","properties":{"a":{"enum":[1,2]}},"required":["a"]}'
TAG = (
    '{"type":"structural_tag","format":{"type":"sequence","elements":'
    '[{"type":"const_string","value":" It is"},{"type":"regex","pattern":" (big|small)"}]}}'
)
SCORED = {"return_logprob": True}


def body(sampling=(), **fields):
    prompt = {} if fields.keys() & {"text", "input_ids"} else {"text": TEXT}
    greedy = {"temperature": 0, "max_new_tokens": 3}
    return prompt | {"sampling_params": greedy | dict(sampling)} | fields


def each_afresh(caller, path, bodies):
    """Sends each body to an empty cache, so that no count depends on an earlier case."""
    for name, sent in bodies.items():
        flush(caller)
        caller.post(name, path, sent)


def flush(caller):
    assert caller.aside("POST", "/flush_cache?timeout=120").status == 200


def prompts(caller):
    each = [{"temperature": 0, "max_new_tokens": count} for count in (1, 2)]
    bodies = {
        "text": body(),
        "ids": body(input_ids=IDS),
        "ids-and-text": body(input_ids=OTHER_IDS, text=TEXT),
        "part-of-a-character": body({"max_new_tokens": 1}, text=OTHER_TEXT),
        "rid": body(rid="mine"),
        "prompt-ids-back": body(return_prompt_token_ids=True),
        "batch-of-texts": body(text=[TEXT, OTHER_TEXT], rid=["a", "b"]),
        "batch-of-ids": body(input_ids=[IDS, OTHER_IDS], rid="stem"),
        "batch-of-one": body(text=[TEXT]),
        "batch-with-options-for-each": body(
            text=[TEXT, OTHER_TEXT], sampling_params=each, return_logprob=[True, False]
        ),
        "n": body({"n": 2, "max_new_tokens": 2}),
        "batch-with-n": body({"n": 2, "max_new_tokens": 1}, input_ids=[IDS, OTHER_IDS]),
        "priority": body(priority=3),
        "nulls": body({"stop": None, "regex": None}, lora_path=None, image_data=None, rid=None),
        "a-gateways-additions": body(model="any", log_metrics=True, no_logs=False, colour="red"),
    }
    each_afresh(caller, "/generate", bodies)
    flush(caller)
    caller.send("put", "PUT", "/generate", body())


def cache(caller):
    brief = {"max_new_tokens": 1}
    caller.post("cold", "/generate", body(brief))
    caller.post("warm", "/generate", body(brief))
    caller.post("longer", "/generate", body(brief, input_ids=[*IDS, 253, 2240]))
    caller.post("salted", "/generate", body(brief, cache_salt="pepper"))
    caller.post("extra-key", "/generate", body(brief, extra_key="tenant"))


def endings(caller):
    long = {"max_new_tokens": 6}
    bodies = {
        "no-tokens": body({"max_new_tokens": 0}),
        "eos": body(long, text=ANSWERED),
        "eos-as-text": body(
            long | {"skip_special_tokens": False, "no_stop_trim": True}, text=ANSWERED
        ),
        "eos-ignored": body({"ignore_eos": True}, text=ANSWERED),
        "eos-delayed": body({"min_new_tokens": 2}, text=ANSWERED),
        "string": body(long | {"stop": "is. "}),
        "string-kept": body(long | {"stop": ["never", "."], "no_stop_trim": True}),
        "regex": body(long | {"stop_regex": r"[.,]"}),
        "token": body(long | {"stop_token_ids": [30]}),
        "token-at-the-limit": body({"stop_token_ids": [30], "max_new_tokens": 2}),
    }
    each_afresh(caller, "/generate", bodies)


def sampling(caller):
    bodies = {
        "top-k-of-one": body({"temperature": 0.7, "top_k": 1}, **SCORED),
        "bias": body({"logit_bias": {"260": 30}}, **SCORED),
        "penalties": body(
            {"frequency_penalty": 2, "presence_penalty": 2}, text="a a b a a b a", **SCORED
        ),
        "repetition-penalty": body({"repetition_penalty": 2}, text="a a b a a b a", **SCORED),
        "regex": body({"regex": " (Rome|Oslo)", "max_new_tokens": 6}, **SCORED),
        "json-schema": body({"json_schema": SCHEMA, "max_new_tokens": 4}),
        "ebnf": body({"ebnf": 'root ::= " Lyon" | " Nice"', "max_new_tokens": 6}),
        "structural-tag": body({"structural_tag": TAG, "max_new_tokens": 6}),
    }
    each_afresh(caller, "/generate", bodies)


def logprobs(caller):
    two, everything = {"max_new_tokens": 2}, {"top_logprobs_num": 2, "token_ids_logprob": [5, 260]}
    bodies = {
        "output": body(two, **SCORED),
        "whole-prompt": body(two, logprob_start_len=0, **SCORED),
        "end-of-the-prompt": body(two, logprob_start_len=3, **everything, **SCORED),
        "none-of-the-prompt": body(two, logprob_start_len=5, **everything, **SCORED),
        "top": body(two, top_logprobs_num=2, **SCORED),
        "chosen-ids": body(two, token_ids_logprob=[5, 260], **SCORED),
        "with-text": body(
            two, logprob_start_len=2, return_text_in_logprobs=True, **everything, **SCORED
        ),
        "prompt-alone": body({"max_new_tokens": 0}, logprob_start_len=0, **everything, **SCORED),
        "batch": body(two, input_ids=[IDS, OTHER_IDS], logprob_start_len=[3, 1], **SCORED),
        "top-without-the-switch": body(two, top_logprobs_num=2),
        "hidden-states": body(two, input_ids=IDS[:2], return_hidden_states=True),
    }
    each_afresh(caller, "/generate", bodies)


def streams(caller):
    two = {"max_new_tokens": 2}
    bodies = {
        "plain": body(),
        "logprobs": body(two, logprob_start_len=3, top_logprobs_num=1, **SCORED),
        "batch": body(two, input_ids=[IDS, OTHER_IDS]),
        "n": body(two | {"n": 2}),
        "stop-across-tokens": body({"stop": "is. ", "max_new_tokens": 6}),
        "no-tokens": body({"max_new_tokens": 0}),
        "bad-value": body({"top_p": 2}),
        "unknown-sampling-field": body({"max_tokens": 1}),
    }
    each_afresh(caller, "/generate", {k: v | {"stream": True} for k, v in bodies.items()})


def errors(caller):
    bodies = {
        "not-json": b'{"text": ',
        "not-an-object": b"[]",
        "no-prompt": {"sampling_params": {"max_new_tokens": 1}},
        "text-of-another-type": body(text=5),
        "unknown-sampling-field": body({"max_tokens": 1}),
        "sampling-field-of-another-type": body({"temperature": "hot"}),
        "temperature": body({"temperature": -1}),
        "top-p": body({"top_p": 2}),
        "top-k": body({"temperature": 1, "top_k": 0}),
        "penalty": body({"frequency_penalty": 3}),
        "n": body({"n": 0}),
        "max-new-tokens": body({"max_new_tokens": -1}),
        "minimum-above-the-limit": body({"min_new_tokens": 4}),
        "long-prompt": body(text="a " * 2050),
        "long-answer": body({"max_new_tokens": 2048}),
        "regex": body({"regex": "("}),
        "json-schema": body({"json_schema": "{"}),
        "two-constraints": body({"regex": "a", "json_schema": SCHEMA}),
        "bias-beyond-the-vocabulary": body({"logit_bias": {"49152": 1}}),
        "logprobs-beyond-the-prompt": body(logprob_start_len=9, **SCORED),
        "too-few-rids": body(text=[TEXT, OTHER_TEXT], rid=["a"]),
        "unknown-adapter": body(lora_path="absent"),
    }
    for name, sent in bodies.items():
        caller.post(name, "/generate", sent)
    caller.get("get", "/generate")
    caller.get("no-such-route", "/nowhere")
    for path in ("/encode", "/classify"):
        caller.post(f"{path[1:]}-on-a-generator", path, {"text": TEXT})


def sessions(caller):
    def turn(name, text, **session):
        sent = body(
            {"max_new_tokens": 2}, text=text, rid=name, session_params={"id": "s"} | session
        )
        # A session's pages may be cached apart from others', which changes no token.
        caller.post(name, "/generate", sent, keep=loosely("cached_tokens", "cached_tokens_details"))

    capacity = {"capacity_of_str_len": 1000}
    caller.post("open", "/open_session", capacity | {"session_id": "s"})
    caller.post("open-twice", "/open_session", capacity | {"session_id": "s"})
    caller.post("open-without-a-capacity", "/open_session", {})
    turn("first", TEXT)
    turn("second", " Its river is", rid="first")
    turn("branch", " Its food is", rid="first")
    turn("third", " It flows", rid="second")
    turn("offset", " of Spain is", rid="first", offset=2)
    turn("drop-previous-output", " not", rid="first", drop_previous_output=True)
    turn("afresh", "One, two,")
    turn("unknown-parent", " and", rid="absent")
    turn("replace", " Its king is", rid="first", replace=True)
    caller.post("close", "/close_session", {"session_id": "s"})
    caller.post("close-unknown", "/close_session", {"session_id": "absent"})
    turn("closed", TEXT)
    caller.post("open-unnamed", "/open_session", capacity | {"timeout": 1})


def pooling(caller):
    caller.post("text", "/encode", {"text": TEXT})
    caller.post("ids", "/encode", {"input_ids": [101, 2986, 102], "rid": "mine"})
    caller.post("batch", "/encode", {"text": [TEXT, OTHER_TEXT]})
    caller.post("classify", "/classify", {"text": TEXT})
    caller.post("classify-a-batch", "/classify", {"text": [TEXT, OTHER_TEXT]})
    caller.post("no-prompt", "/encode", {})
    caller.post("long-prompt", "/encode", {"text": "a " * 300})
