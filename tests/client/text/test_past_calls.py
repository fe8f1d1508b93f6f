"""A past call reaches the chat template in the form that the template can write."""

import pytest

from sglang_scheduler.text._chat import Chat, read_messages
from tests.support.replies import tokenizer_of

EACH_CALL = "{% for c in m.tool_calls %}{{ c.function.name + ARGUMENTS }}{% endfor %}"
PARSED = EACH_CALL.replace("ARGUMENTS", "c.function.arguments | tojson")
AS_TEXT = EACH_CALL.replace("ARGUMENTS", "c.function.arguments")
WITHOUT_CONTENT = "{% if m.content is none %}" + AS_TEXT + "{% endif %}"


@pytest.mark.parametrize("arguments", [{"city": "Köln"}, '{"city":"Köln"}'])
@pytest.mark.parametrize("calls", [PARSED, AS_TEXT, WITHOUT_CONTENT])
def test_a_call_is_written_once_and_unquoted(calls, arguments):
    source = "{% for m in messages %}{{ m.content or '' }}" + calls + "{% endfor %}"
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages, _ = read_messages([{"role": "user", "content": "Where?"}, turn])
    chat = Chat(messages=messages, tools=None, variables={})
    assert chat.render(tokenizer_of(source)) == 'Where?find{"city": "Köln"}'


@pytest.mark.parametrize(
    ("check", "prompt"),
    [
        ("", "()Where?(Hm.)Let me see."),
        (
            "{{ raise_exception('not both') if m.content and m.thinking }}",
            "()Where?(Hm.\n\nLet me see.)",
        ),
    ],
)
def test_text_joins_the_thought_only_if_the_template_refuses_both(check, prompt):
    source = "{% for m in messages %}" + check + "({{ m.thinking }}){{ m.content }}{% endfor %}"
    call = {"type": "function", "function": {"name": "find", "arguments": {}}}
    turn = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm."}
    messages, _ = read_messages(
        [{"role": "user", "content": "Where?"}, turn | {"tool_calls": [call]}]
    )
    assert Chat(messages=messages, tools=None, variables={}).render(tokenizer_of(source)) == prompt
