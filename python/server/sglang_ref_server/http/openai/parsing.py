"""/parse_function_call and /separate_reasoning: the parsers of chat replies, for any text."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text._replies.choice import named_entry
from sglang_scheduler.text._replies.parser import ChatParser
from sglang_scheduler.text._replies.table import Entry, combine, parser_names, textual_entry

from ...cancellation import stop_if_cancelled
from ...worker import checks, executors, limits
from ...worker.deployment import Deployment
from ...worker.errors import invalid
from ..fields import Fields
from ..route import Answer, Call, Json, Served
from .messages import functions_of
from .requests import note_unknown
from .shapes import arguments_text, escaped

# These families' prompts open the thought, so their replies begin inside it.
_BEGIN_THINKING = (
    *("cohere_command4", "deepseek-r1", "gigachat35", "iquest_q1", "k2_horizon", "kimi_k3"),
    *("minimax", "qwen3-thinking", "step3", "step3p5", "step5"),
)
_PIECE_CHARS = 1 << 16


async def parse_function_call(served: Served, call: Call) -> Answer:
    note_unknown(served, call.body(), ("text", "tools", "tool_call_parser"), "/parse_function_call")
    return await _off_loop(served, call, _calls)


async def separate_reasoning(served: Served, call: Call) -> Answer:
    known = ("text", "reasoning_parser", "return_blocks")
    note_unknown(served, call.body(), known, "/separate_reasoning")
    return await _off_loop(served, call, _reasoning)


async def _off_loop(
    served: Served, call: Call, parse: Callable[[Deployment, Fields, str], dict[str, Any]]
) -> Answer:
    deployment, body = served.worker.deployment, call.body()
    text = body.need("text", str)
    checks.count("text", len(text), limits.TEXT_CHARS, "characters")
    pool = deployment.executors.for_text(len(call.data))
    return Json(await executors.run(pool, partial(parse, deployment, body, text)))


def _calls(deployment: Deployment, body: Fields, text: str) -> dict[str, Any]:
    entry = _entry(deployment, body, "tool_call_parser", "tool_parser")
    schemas = {each["name"]: each["parameters"] or {} for each in functions_of(body)}
    parser = ChatParser(schemas, combine(entry if schemas else None, textual_entry()))
    rest, _ = _read(parser, text)
    places = {name: place for place, name in enumerate(schemas)}
    calls = [
        {
            "tool_index": places.get(each.name, -1),
            "name": escaped(each.name),
            "parameters": arguments_text(each.arguments),
        }
        for each in parser.calls
    ]
    return {"normal_text": rest.strip() if calls else text, "calls": calls}


def _reasoning(deployment: Deployment, body: Fields, text: str) -> dict[str, Any]:
    thinking = body.need("reasoning_parser", str) in _BEGIN_THINKING
    known = combine(None, _entry(deployment, body, "reasoning_parser", "reasoning_parser"))
    rest, thought = _read(ChatParser({}, known, thinking=thinking, keeps_spaces=True), text)
    answer: dict[str, Any] = {"reasoning_text": thought, "text": rest}
    if body.get("return_blocks", bool, False):
        thoughts = [thought] if thought else []
        blocks = [{"type": "reasoning", "text": each} for each in thoughts]
        blocks.append({"type": "text", "text": rest})
        answer |= {"reasoning_blocks": thoughts, "text_blocks": [rest], "blocks": blocks}
    return answer


def _entry(deployment: Deployment, body: Fields, field: str, keyword: str) -> Entry:
    name = checks.one_of(field, body.get(field, str, ""), parser_names(keyword))
    try:
        return named_entry(deployment.tokenizer, keyword, name)
    except TokenizerError as error:
        raise invalid(field, str(error)) from None


def _read(parser: ChatParser, text: str) -> tuple[str, str]:
    """Return the content and the reasoning."""
    pushed = []
    for start in range(0, len(text), _PIECE_CHARS):
        stop_if_cancelled()
        pushed.append(parser.push(text[start : start + _PIECE_CHARS], final=False))
    pushed.append(parser.push("", final=True))
    return "".join(each[0] for each in pushed), "".join(each[1] for each in pushed)
