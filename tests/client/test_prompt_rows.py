"""What a row of a prompt file asks for."""

import io
import json

import pytest

from sglang_scheduler import ChatOptions
from sglang_scheduler._input.request import parse_chat
from sglang_scheduler.cli._prompts.file import FileOptions
from sglang_scheduler.cli._prompts.names import Choice
from sglang_scheduler.cli.diff.prompts import gather
from tests.support.prompt_files import HI, expect, one, outcomes, read

BRIEF = {"role": "system", "content": "Be brief."}


def turns(*speakers):
    return [{"from": speaker, "value": "Hi"} for speaker in speakers]


@pytest.mark.parametrize(
    ("fields", "request_", "columns"),
    [
        ({"text": "a", "question": "b"}, {"prompt": "b"}, {"text": "a"}),
        ({"prompt": [1.0, 2], "id": 3.0}, {"prompt": [1, 2], "id": 3}, {}),
        ({"prompt": "a", "messages": None, "tools": None}, {"prompt": "a"}, {}),
        ({"prompt": None, "messages": [HI]}, {"messages": [HI]}, {}),
        ({"prompt": [HI], "score": float("nan")}, {"messages": [HI]}, {"score": None}),
        (
            {"conversations": turns("human", "gpt", "human", "gpt"), "system": "Be brief."},
            {"messages": [BRIEF, HI, {"role": "assistant", "content": "Hi"}, HI]},
            {"conversations": turns("gpt")},
        ),
        ({"turns": ["Hi", "More"]}, {"messages": [HI]}, {"turns": ["More"]}),
        ({"turns": 2, "text": "a"}, {"prompt": "a"}, {"turns": 2}),
        (
            {"conversations": turns("system", "human", "gpt")},
            {"messages": [{"role": "system", "content": "Hi"}, HI]},
            {"conversations": turns("gpt")},
        ),
        (
            {"instruction": "Who?", "context": "Ada", "response": "x", "category": "qa"},
            {"messages": [{"role": "user", "content": "Who?\n\nAda"}]},
            {"response": "x", "category": "qa"},
        ),
        ({"instruction": "Hi", "input": "", "output": "x"}, {"messages": [HI]}, {"output": "x"}),
        (
            {"instruction": "Add.", "input": "1, 2"},
            {"messages": [{"role": "user", "content": "Add.\n\n1, 2"}]},
            {},
        ),
    ],
)
def test_public_data_sets_are_understood(fields, request_, columns):
    assert one(fields) == expect(request_, columns)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "a", "messages": [HI]}, "both"),
        ({"prompt": None, "text": "the answer"}, "'prompt' is empty"),
        ({"query": "a", "turns": "2"}, "--prompt-field"),
        ({"prompt": ["a", "b"]}, "a list of texts"),
        ({"question": 5}, "'question' must be text"),
        ({"query": "a"}, "It has 'query'. Name the prompt's with --prompt-field"),
        ({"conversations": turns("gpt")}, "no turn of the user's"),
        ({"conversations": turns("observation")}, "from 'observation'"),
    ],
)
def test_a_row_without_one_clear_prompt_is_refused(fields, cause):
    assert cause in one(fields)


def test_the_prompts_column_may_be_named():
    fields = {"Query": "a", "prompt": "b", "messages": [HI]}
    assert one(fields, field="query") == expect({"prompt": "a"}, {"prompt": "b", "messages": [HI]})
    assert one(fields, field="messages") == expect(
        {"messages": [HI]}, {"Query": "a", "prompt": "b"}
    )
    assert "no 'other', which --prompt-field names" in one(fields, field="other")
    rows = read("p.csv", "q;messages\na, b;[3 new\n", field="q")
    assert outcomes(rows) == [expect({"prompt": "a, b"}, {"messages": "[3 new"})]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *(("temprature", "temperature"), ("Temperature", "temperature"), ("topP", "top_p")),
        *(("max_tokens", "max_new_tokens"), ("max_new_tokns", "max_new_tokens"), ("sede", "seed")),
        *(("stops", "stop"), ("image", "images"), ("repitition_penality", "repetition_penalty")),
    ],
)
def test_a_near_miss_of_an_option_is_an_error_unless_it_is_declared_data(name, meant):
    assert f"did you mean {meant!r}" in one({"prompt": "a", name: 1})
    assert one({"prompt": "a", name: 1}, ignored=[name.lower()]) == expect(
        {"prompt": "a"}, {name: 1}
    )


def test_the_columns_of_public_data_sets_are_no_near_misses():
    names = "answer act topic category prompt_id label source step speed code meta team x reasoning"
    names += " type name steps min max seen decoded in_tokens output_tokens question_id reference"
    columns = dict.fromkeys(names.split(), 1)
    assert one({"prompt": "a", **columns}) == expect({"prompt": "a"}, columns)


@pytest.mark.parametrize("name", sorted(ChatOptions.__optional_keys__))
def test_a_null_is_kept_just_where_the_client_takes_it(name):
    """Such a line has always been valid, so its key has the null."""
    try:
        parse_chat([HI], {name: None}, stream=False)
        kept = {name: None}
    except TypeError:
        kept = {}
    assert one({"messages": [HI], name: None}) == expect({"messages": [HI], **kept})


def openai(url="/v1/chat/completions", **body):
    prompt = {"messages": [HI]} if "chat" in url else {"prompt": ["a"]}
    return {"custom_id": "one", "method": "POST", "url": url, "body": prompt | body}


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ({"max_tokens": 2.0, "max_completion_tokens": 2, "seed": None}, {"max_new_tokens": 2}),
        ({"top_k": 5, "stream": False, "parallel_tool_calls": False}, {"top_k": 5}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}}},
            {"json_schema": {"enum": [1]}},
        ),
    ],
)
def test_an_openai_body_is_translated(body, options):
    line = openai(model="m", metadata={"a": "b"}, **body)
    labels = {"body.model": "m", "body.metadata": {"a": "b"}}
    assert one(line) == expect({"id": "one", "messages": [HI], **options}, labels)


def test_azures_url_is_a_chats():
    assert one(openai("/chat/completions")) == expect({"id": "one", "messages": [HI]})


def test_diff_takes_the_neutral_options_that_openai_lines_spell_out(capsys):
    line = openai(temperature=0, top_p=1, frequency_penalty=0, presence_penalty=0.0, logprobs=False)
    file = io.BytesIO(json.dumps(line).encode())
    assert len(gather((), file, FileOptions(Choice(), "jsonl"))) == 1
    assert "greedy: logprobs, top_p" in capsys.readouterr().err


def test_an_openai_completion_counts_its_logprobs():
    request = {"id": "one", "prompt": "a", "logprobs": True, "top_logprobs": 0}
    assert one(openai("/v1/completions", logprobs=0, echo=False)) == expect(request)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (openai("/v1/embeddings"), "the command `embed`"),
        (openai("/v1/responses"), "url must be"),
        (openai() | {"method": "GET"}, "method must be POST"),
        (openai(messages=None), "body.messages is missing"),
        (openai("/v1/completions", prompt=["a", "b"]), "several prompts"),
        (openai("/v1/completions", best_of=3), "body.best_of cannot be 3"),
        (openai(max_tokens=1, max_completion_tokens=2), "max_completion_tokens contradicts"),
        (openai(reasoning_effort="low"), "'reasoning_effort' in the body cannot be honoured"),
        (openai(tools=[{"name": "f"}], parallel_tool_calls=False), "parallel_tool_calls"),
        (openai(response_format={"type": "yaml"}), "response_format must be"),
    ],
)
def test_what_an_openai_line_cannot_have_is_refused_by_name(line, cause):
    (row,) = read("p.jsonl", json.dumps(line))
    assert cause in str(row.error)
    assert row.request["id"] == "one"
