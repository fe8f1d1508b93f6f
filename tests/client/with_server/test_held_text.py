"""Text that was held back as a possible stop string still passes through a chat's parsers."""

from sglang_ref_server.testing import Rule

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def reply(server, text, **options):
    """The output ends at the limit, in the middle of the stop string."""
    server.script(Rule(text=text))
    *deltas, completion = server.client().stream_chat(HELLO, max_new_tokens=len(text), **options)
    assert completion.finish_reason == "length"
    return deltas, completion


def test_it_is_reasoning_inside_a_thinking_block(sglang_server):
    deltas, completion = reply(sglang_server, "<think>red gray", stop=" grayish")
    assert "".join(delta.reasoning for delta in deltas) == completion.reasoning == "red gray"
    assert "".join(delta.text for delta in deltas) == completion.text == ""


def test_it_can_close_a_tool_call(sglang_server):
    text = '<tool_call>{"name": "look", "arguments": {"at": 1}}</tool_call>'
    _, completion = reply(sglang_server, text, stop="1}}</tool_call>!", tools=[TOOL])
    assert [(call.name, call.arguments) for call in completion.tool_calls] == [("look", {"at": 1})]
    assert completion.text == ""
