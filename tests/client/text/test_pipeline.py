"""The text pipeline on plain values, as a server would use it: no client and no socket."""

import json
import subprocess
import sys

import pytest

from sglang_scheduler import UnsupportedError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._chat import Chat, read_messages
from sglang_scheduler.text._detokenizer import Detokenizer, StopTrimmer, TextOptions
from sglang_scheduler.text._replies.choice import Reading, marker_ids
from sglang_scheduler.text._replies.parser import ChatParser
from sglang_scheduler.text._replies.table import default_format
from sglang_scheduler.text._tools import read_tools
from tests.support.vocabularies import BYTE_FALLBACK, as_json

BOS, EOS = 1, 2
THINK, END_THINK, TOOL_CALLS = 300, 301, 302
ADD = {"name": "add", "parameters": {"properties": {"a": {"$ref": "#/$defs/term"}}}}
TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if think %}<think>\n{% endif %}"
)


def tokenizer_with(template=TEMPLATE):
    markers = {THINK: "<think>", END_THINK: "</think>", TOOL_CALLS: "[TOOL_CALLS]"}
    added = [{"id": i, "content": text, "special": True} for i, text in markers.items()]
    spec = BYTE_FALLBACK | {"added_tokens": BYTE_FALLBACK["added_tokens"] + added}
    config = {"eos_token": "</s>", "chat_template": template}
    files = {"tokenizer.json": as_json(spec), "tokenizer_config.json": json.dumps(config)}
    return Tokenizer("a test", {name: text.encode() for name, text in files.items()})


def ids_of(text):
    """One byte-fallback token for each byte."""
    return [BYTE_FALLBACK["model"]["vocab"][f"<0x{byte:02X}>"] for byte in text.encode()]


def pieces(ids, reason="length", matched=None, **options):
    """The text after each token and at the end, having checked it against one whole push."""
    stepwise, whole = (Detokenizer(tokenizer_with(), TextOptions(**options)) for _ in range(2))
    texts = [stepwise.push([each]) for each in ids] + [stepwise.finish(reason, matched)]
    assert whole.push(ids) + whole.finish(reason, matched) == "".join(texts)
    return texts


def render(messages, tools=None, choice=None, template=TEMPLATE, **variables):
    read, _ = read_messages(messages)
    chat = Chat(messages=read, tools=read_tools(tools, choice), variables=variables)
    return chat.render(tokenizer_with(template))


def test_a_character_waits_for_its_last_byte():
    assert pieces(ids_of("aΔ")) == ["a", "", "Δ", ""]
    assert pieces(ids_of("aΔ")[:-1]) == ["a", "", "\ufffd"]


def test_a_stop_string_is_trimmed_unless_it_is_asked_for():
    assert pieces(ids_of("abc"), "stop", "bc", stop=["bc"]) == ["a", "", "", ""]
    assert pieces(ids_of("abc"), "stop", "bc", stop=["bc"], no_stop_trim=True)[2] == "bc"
    assert pieces(ids_of("ab"), stop=["bc"]) == ["a", "", "b"]


def test_a_stop_token_is_trimmed_only_if_it_ended_the_sample():
    a, b = ids_of("ab")
    assert pieces([a, b], "stop", b, stop_token_ids=[b]) == ["a", "", ""]
    assert pieces([a, b], stop_token_ids=[b]) == ["a", "", "b"]
    assert pieces([a, b], stop_token_ids=[b], ignore_eos=True) == ["a", "b", ""]


def test_special_tokens_are_skipped_shown_or_spaced():
    ids = [BOS, EOS, *ids_of("a")]
    assert "".join(pieces(ids)) == "a"
    assert "".join(pieces(ids, skip_special_tokens=False)) == "<s> </s>a"
    unspaced = pieces(ids, skip_special_tokens=False, spaces_between_special_tokens=False)
    assert "".join(unspaced) == "<s></s>a"


def test_a_stop_string_is_found_in_special_tokens_that_are_not_shown():
    assert "".join(pieces([*ids_of("ab"), BOS, *ids_of("c")], stop=["b<s>"])) == "a"


@pytest.mark.parametrize(("keeps_stop", "last"), [(False, ""), (True, "END")])
def test_text_that_is_already_decoded_can_be_trimmed(keeps_stop, last):
    trimmer = StopTrimmer(["END"], keeps_stop)
    texts = [trimmer.push(text, text) for text in ("an E", "gg E", "ND more", "and more")]
    assert [*texts, trimmer.flush()] == ["an ", "Egg ", last, "", ""]


def test_markers_that_are_special_tokens_reach_the_parser():
    tokenizer = tokenizer_with()
    assert marker_ids(tokenizer, default_format(has_tools=False)) == {THINK, END_THINK}
    options = TextOptions(kept_special_ids=marker_ids(tokenizer, default_format(has_tools=True)))
    detokenizer, parser = Detokenizer(tokenizer, options), ChatParser(["add"], thinking=False)
    call = ids_of('[{"name": "add", "arguments": {"a": 1}}]')
    ids = [THINK, *ids_of("hm"), END_THINK, *ids_of("So"), TOOL_CALLS, *call, EOS]
    parts = [parser.push(detokenizer.push([each]), final=False) for each in ids]
    parts.append(parser.push(detokenizer.finish("stop", EOS), final=True))
    texts, thoughts, _ = zip(*parts, strict=True)
    assert ("".join(texts), "".join(thoughts)) == ("So", "hm")
    assert [(each.name, each.arguments) for each in parser.calls] == [("add", {"a": 1})]


def opens_thinking(prompt):
    return Reading.after(prompt, "", default_format(has_tools=False), {}).opens_thinking


def test_a_chat_is_rendered_with_its_tools_and_variables():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "user", "content": parts}]
    assert render(messages, [ADD]) == "(add)user: one\ntwo\n"
    assert render(messages, [ADD], "none") == "user: one\ntwo\n"
    assert opens_thinking(render(messages, think=True))
    assert not opens_thinking(render(messages))


def test_what_a_template_would_drop_is_refused():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    assert read_messages([{"role": "user", "content": [image]}])[1] == ["data:,"]
    with pytest.raises(UnsupportedError, match="no place for images"):
        render([{"role": "user", "content": [image]}])
    with pytest.raises(UnsupportedError, match="leaves out the tools"):
        render([{"role": "user", "content": "hi"}], [ADD], template="{{ messages[0].content }}")


def test_a_forced_call_keeps_the_references_of_its_tool():
    assert read_tools([ADD], "auto").schema is None
    schema = read_tools([ADD], "add").schema
    assert schema["maxItems"] == 1
    assert schema["$defs"]["tool0"]["properties"]["a"] == {"$ref": "#/$defs/tool0/$defs/term"}


def test_the_pipeline_loads_no_client_code_and_no_library():
    modules = [f"sglang_scheduler.text._{name}" for name in ("chat", "detokenizer")]
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded.isdisjoint({"grpc", "google.protobuf", "jinja2", "jiter", "tokenizers"})
    private = {name for name in loaded if name.startswith("sglang_scheduler._")}
    assert private == {"sglang_scheduler._brief", "sglang_scheduler._json"}
