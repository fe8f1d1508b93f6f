"""Assistant's turns as trl's chat templates write them, for both clients to read back.

transformers renders them, so neither client has a part in what is expected.
"""

import json
import re
from dataclasses import dataclass
from functools import cache

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.trl_templates import templates

THOUGHT, TEXT = "The café shuts at <6>.\nSo: hurry.", "Noted, [as] you <wish>: 雨."
ARGUMENTS = {
    "body": '  Say "hi" to O\'Hara,\n\tat C:\\new {1} <b>é雨🙂</b>\n',
    "code": "007",
    "count": 3,
    "extra": {"deep": {"list": [1, "2", True, None]}},
    "number": "42",
    "ratio": -0.5,
    "tags": ["a, b", "c)]"],
    "urgent": False,
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
MESSAGES = [{"role": "user", "content": "Write this down."}]

# Each exception has its reason, and the value of `body` that the template can write.
UNESCAPED = "It puts a string in quotes without escaping it, so no reader can find its end."
EXCEPTIONS = {
    "lfm2_2_5": (UNESCAPED, '  Say "hi",\n\té雨🙂\n'),
    "lfm2_2_5_v2": (UNESCAPED, '  Say "hi",\n\té雨🙂\n'),
    "lfm2_2_5_vl_v2": (UNESCAPED, "  Say 'hi',\n\té雨🙂\n"),
}
# These write a space before the text. The client keeps it, so a replayed turn has two.
PADS_ITS_TEXT = {
    "idefics2",
    "idefics3",
    "llava_next",
    "mistral",
    "mistral_v2",
    "smolvlm",
    "smolvlm_v2",
}

# The wheel has no generation configs. A model stops at the first of these that it writes.
_STOP = re.compile(
    r"</s>|</assistant>|<turn\|>|<\|tool_response>|<end_of_(turn|utterance)>|<｜end▁of▁sentence｜>"
    r"|<\|(im_end|eot|eot_id|call|return|content_model_end_sampling|END_OF_TURN_TOKEN)\|>"
    r"|<\|END_RESPONSE\|>|<\|end\|>(?!<\|start\|>)"
)
_MARKER = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[^<>｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]')


def _tool(name, arguments):
    kinds = {key: _TYPES.get(type(value), "array") for key, value in arguments.items()}
    properties = {key: {"type": kind, "description": "Any."} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [_tool("take_note", ARGUMENTS), _tool("ring_bell", {})]


@dataclass(frozen=True)
class Turn:
    """What a model would write after MESSAGES with TOOLS, and what a client must read in it."""

    variables: dict
    prompt: str
    reply: str
    stop: str  # The token that ended the reply, and is no part of it. It may be empty.
    reasoning: str
    text: str  # A template may write whitespace around it, which a client keeps.
    calls: list  # Each has a `name` and `arguments`.
    finished: str  # The whole chat with this turn, and no generation prompt.


def special_tokens(template):
    """The markers in its turns that are special tokens in a real vocabulary, and so easily lost."""
    written = turns(template).values()
    markers = {marker for turn in written for marker in _MARKER.findall(turn.reply)}
    return sorted(markers | {turn.stop for turn in written if turn.stop})


@cache
def turns(template, *, with_exceptions=True):
    """Returns an answer, a call, and text with two calls, as far as the template writes them."""
    arguments = dict(ARGUMENTS)
    if with_exceptions and template in EXCEPTIONS:
        arguments["body"] = EXCEPTIONS[template][1]
    calls = [{"name": "take_note", "arguments": arguments}, {"name": "ring_bell", "arguments": {}}]
    kinds = {"answer": (TEXT, []), "call": ("", calls[:1]), "text and calls": (TEXT, calls)}
    found = {kind: _turn(templates()[template], *parts) for kind, parts in kinds.items()}
    return {kind: turn for kind, turn in found.items() if turn}


def ways_to_send(tokenizer, turn):
    """Yields the ids of each message: all at once, by token, and with the markers in bytes too."""
    ids = tokenizer.encode(turn.reply, add_special_tokens=False)
    single = [i for char in turn.reply for i in tokenizer.encode(char, add_special_tokens=False)]
    assert len(single) == len(turn.reply.encode())
    yield from ([ids], [[i] for i in ids], [[i] for i in single])


def typed(calls):
    """As JSON, false differs from 0, and 3 from 3.0."""
    return json.dumps(calls, sort_keys=True)


def _turn(source, text, calls):
    for variables in ({"enable_thinking": on, "thinking": on} for on in (True, False)):
        for chat in _spellings(text, calls):
            try:
                prompt = _render(source, chat[:-1], variables, add_generation_prompt=True)
                finished = _render(source, chat, variables)
            except (jinja2.TemplateError, TypeError):
                continue
            reply = finished.removeprefix(prompt)
            if not finished.startswith(prompt):
                if variables["thinking"]:
                    continue
                # The prompt always opens a thought, which the template leaves out of a past turn.
                start = prompt.rindex("<think>")
                reply = f"{THOUGHT}</think>{finished[start:]}"
            stop = _STOP.search(reply)
            reply = reply[: stop.start()] if stop else reply
            written = [call for call in calls if call["name"] in reply]
            if written if calls else text in reply:
                thought, shown = (part if part in reply else "" for part in (THOUGHT, text))
                ending = stop[0] if stop else ""
                return Turn(variables, prompt, reply, ending, thought, shown, written, finished)
    return None


def _spellings(text, calls):
    """Templates differ in what they take: content as text or parts, arguments parsed or not."""
    thought = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
    if not calls:
        chat = [*MESSAGES, {"role": "assistant", "content": text, **thought}]
        yield chat
        yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
        return
    for content in (text, text or None):
        for spell in (dict, lambda arguments: json.dumps(arguments, ensure_ascii=False)):
            functions = [call | {"arguments": spell(call["arguments"])} for call in calls]
            made = [{"id": "call00001", "type": "function", "function": f} for f in functions]
            turn = {"role": "assistant", "content": content, "tool_calls": made, **thought}
            yield [*MESSAGES, turn]


def _render(source, messages, variables, **options):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    (text,), _ = render_jinja_template(
        [messages], tools=TOOLS, chat_template=source, **tokens, **variables, **options
    )
    return text
