"""Whatever a model draws under a forced call's constraint is read back as valid calls."""

import json
import re

import jsonschema
import pytest

from sglang_ref_server.checkpoint.tiny.tokenizer import files
from sglang_scheduler import SchedulerClient
from sglang_scheduler.text._replies.table import entries
from tests.support.servers import serve

ASK = [{"role": "user", "content": "Go."}]
COUNT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "take-note": {
        "type": "object",
        "properties": {
            "label": {"type": "string", "minLength": 1, "maxLength": 3},
            "body": {"type": "string"},
            "mood": {"anyOf": [{"$ref": "#/$defs/Mood"}, {"type": "null"}]},
            "spot": {"$ref": "#/$defs/Spot"},
            "is_done": {"type": "boolean"},
        },
        "required": ["body", "spot"],
        "$defs": {
            "Mood": {"enum": ["calm", "7"], "type": "string"},
            "Spot": {"type": "object", "properties": {"x": COUNT}, "required": ["x"]},
        },
    },
    "count": {"properties": {"low": COUNT, "high": COUNT}},
    "ping": {"properties": {}},
}
TOOLS = [{"name": name, "parameters": each, "strict": True} for name, each in SCHEMAS.items()]
QUICK = ("qwen3_coder", "gemma4", "lfm2", "gpt-oss")
MARKER = re.compile(r"<[^<>{}\"=]+>|\[/?[A-Z_]+\]|◁.*?▷")


SEED_CALL = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    "<seed:call><name={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<arg={{ k }}>{{ v }}</arg>\n{% endfor %}</seed:call>{% endfor %}{% endfor %}"
)


def entries_with(keyword):
    return [
        pytest.param(entry, id=entry.name, marks=() if entry.name in QUICK else pytest.mark.slow)
        for entry in entries()
        if entry.parsers[keyword]
    ]


def text_closer(entry):
    return entry.forced.get("text", "").partition("{value}")[2].strip()


def closers(entry):
    return {text_closer(entry), *(closer for _, closer, *_ in entry.thoughts)} - {""}


@pytest.fixture(
    scope="module", params=["special", pytest.param("ordinary", marks=pytest.mark.slow)]
)
def client(request, tmp_path_factory):
    """Each marker is a token, and so is each closer, so that a bias can end random text."""
    folder, contents = tmp_path_factory.mktemp("markers"), files()
    spelled = json.dumps([entry.forced for entry in entries()], ensure_ascii=False)
    words = {"</arg>", *MARKER.findall(spelled)}.union(*map(closers, entries()))
    spec = json.loads(contents["tokenizer.json"])
    like = spec["added_tokens"][0] | {"special": request.param == "special"}
    spec["added_tokens"] += [
        like | {"id": i, "content": w} for i, w in enumerate(sorted(words), 259)
    ]
    for name, text in (contents | {"tokenizer.json": json.dumps(spec)}).items():
        (folder / name).write_text(text)
    with (
        serve("sim", tokenizer_path=str(folder)) as server,
        SchedulerClient(server.address) as client,
    ):
        yield client


def draw(client, endings, **options):
    """Return samples that are known to be calls with valid arguments, and their raw text."""
    tokenizer = client.tokenizer()
    # sim writes letters and spaces, and other tokens only where it must.
    bias = {ord(" "): -20, ord('"'): 20} | dict.fromkeys(b"\\'=&", 18)
    bias |= {i: 21 for ending in endings for i in tokenizer.encode(ending)}
    options = {"tools": TOOLS, "n": 3, "seed": 0, "max_new_tokens": 2000} | options
    found = client.chat(ASK, logit_bias=bias, **options).completions
    raws = [tokenizer.decode(each.token_ids, skip_special_tokens=False) for each in found]
    schemas = {tool["name"]: tool["parameters"] for tool in options["tools"]}
    for each, raw in zip(found, raws, strict=True):
        assert (each.finish_reason, each.text) == ("stop", "") and each.tool_calls, raw
        for call in each.tool_calls:
            assert jsonschema.Draft202012Validator(schemas[call.name]).is_valid(call.arguments), raw
    return found, raws


@pytest.mark.parametrize("entry", entries_with("tool_parser"))
def test_calls_are_in_the_familys_own_format(client, entry):
    options = {"tool_parser": entry.parsers["tool_parser"][0], "chat_template": "{{ 'Go.' }}"}
    _, raws = draw(client, [text_closer(entry)], tool_choice="required", **options)
    begin = entry.forced.get("open", "") + re.split(r"\{\w+\}", entry.forced["call"])[0]
    assert all(raw.startswith(begin) for raw in raws)
    named, _ = draw(client, [text_closer(entry)], tool_choice="take-note", n=1, **options)
    assert [call.name for call in named[0].tool_calls] == ["take-note"]


@pytest.mark.parametrize("entry", entries_with("reasoning_parser"))
def test_the_call_follows_a_thought_that_the_prompt_opened(client, entry):
    opener, closer, *_ = entry.thoughts[-1]
    options = {"reasoning_parser": entry.parsers["reasoning_parser"][0], "tool_choice": "ping"}
    options |= {
        "chat_template": "<|start|>assistant{{ opener }}",
        "template_variables": {"opener": opener},
    }
    # EOS is as likely as the closer, but must wait for the call.
    found, raws = draw(client, [closer, "<|im_end|>"], **options)
    assert [each.reasoning or "" for each in found] == [r.split(closer)[0].strip() for r in raws]


def test_a_named_reasoning_parser_lets_the_model_open_a_thought(client):
    options = {"tool_choice": "ping", "n": 8}
    assert not any(each.reasoning for each in draw(client, ["</think>"], **options)[0])
    found, _ = draw(client, ["</think>"], reasoning_parser="qwen3", **options)
    assert {bool(each.reasoning) for each in found} == {True, False}


def test_the_tokens_of_an_open_thought_are_counted(client):
    template = "{{ 'Go.' }}<think>"
    found, _ = draw(client, ["</think>"], tool_choice="ping", chat_template=template)
    for each in found:
        thought = each.token_ids[: each.reasoning_tokens]
        raw = client.tokenizer().decode(thought, skip_special_tokens=False)
        assert raw.endswith("</think>") and raw.count("</think>") == 1


def test_a_format_that_the_table_lacks_is_taken_from_the_template(client):
    found, raws = draw(client, ["</arg>"], tool_choice="required", chat_template=SEED_CALL, n=6)
    assert all(raw.startswith("<seed:call><name=") for raw in raws)
    assert any(len(each.tool_calls) > 1 for each in found)


@pytest.mark.parametrize("opener", ["", "<think>"])
def test_what_raw_text_cannot_guarantee_is_forced_as_a_json_list(client, opener):
    code = {"type": "string", "pattern": "^[0-9]{2}$"}
    tool = {"name": "ping", "parameters": {"properties": {"code": code}, "required": ["code"]}}
    options = {"tools": [tool | {"strict": True}], "tool_choice": "ping"}
    options |= {"tool_parser": "qwen3_coder", "chat_template": "{{ 'Go.' }}" + opener}
    found, raws = draw(client, ["</think>"], **options)
    assert all(re.fullmatch("[0-9]{2}", each.tool_calls[0].arguments["code"]) for each in found)
    assert not any("<function=" in raw for raw in raws)
