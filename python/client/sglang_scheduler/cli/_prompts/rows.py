"""Turns the fields of one line, item or table row into a request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from sglang_scheduler._checks import shown
from sglang_scheduler._input.request import CHAT_ONLY, parse_chat
from sglang_scheduler._json import plain
from sglang_scheduler.cli._prompts import openai_batch
from sglang_scheduler.cli._prompts.names import (
    DIALOGUE_COLUMNS,
    IF_ONLY_DATA,
    Choice,
    folded,
    option_types,
    refuse_near_miss,
)

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bing", "bard"), "assistant"),
    "system": "system",
}
_ID_LISTS = ("stop_token_ids", "token_ids_logprob")
_USUAL_IN_DATA = ("metadata", "priority", "seed", "tools")


class NothingAskedError(ValueError):
    """A conversation has no turn of the user's, as some in every dump of ShareGPT."""


@dataclass(slots=True)
class Row:
    """One request of a file, or the reason why it could not be read.

    A line in `batch`'s own format keeps its values exactly, since its key is made of them.
    """

    number: int
    name: str
    """Messages use this name, such as "line 3"."""
    request: dict[str, Any] = field(default_factory=dict)
    """This has "prompt" or "messages", the client's keywords, and perhaps "id"."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Whatever else the row has, which is not sent."""
    error: ValueError | None = None

    def stated(self) -> dict[str, Any]:
        """Return the request without its id and its nulls."""
        return {k: v for k, v in self.request.items() if k != "id" and v is not None}

    def blamed(self, cause: object) -> ValueError:
        return ValueError(f"{self.name} of the prompts file: {cause}")


def read_row(number: int, name: str, parse: Callable[[], dict[str, Any]], choice: Choice) -> Row:
    row = Row(number, name)
    try:
        _fill(row, parse(), choice)
        row.columns = plain(row.columns)
    except ValueError as error:
        row.columns, row.error = {}, error
    except RecursionError:
        row.columns, row.error = {}, ValueError("it is nested too deeply")
    return row


def _fill(row: Row, fields: dict[str, Any], choice: Choice) -> None:
    is_openai = not choice.prompt_field and openai_batch.is_request(fields)
    name = "custom_id" if is_openai and "custom_id" in fields else "id"
    if name in fields and name != choice.prompt_field and not choice.ignores(name):
        row.request["id"] = _whole(fields.pop(name))
    if is_openai:
        fields, row.columns = openai_batch.translate(fields, choice)
    column = _prompt_column(fields, choice)
    row.request |= _take_prompt(fields, column, choice)
    choice = choice.beside(column)
    for name, value in fields.items():
        if name in option_types() and not choice.ignores(name):
            # A null that the client takes has its own meaning, such as "no limit".
            applies = "messages" in row.request or name not in CHAT_ONLY
            if value is not None or (applies and NoneType in option_types()[name]):
                is_whole = int in option_types()[name] or name in _ID_LISTS
                row.request[name] = _whole(value) if is_whole else value
                if name in _USUAL_IN_DATA:
                    _check_option(name, row.request[name])
        elif value is not None or name not in ("prompt", "messages"):
            if not choice.ignores(name):
                refuse_near_miss(name)
            row.columns[name] = value


def _check_option(name: str, value: Any) -> None:
    """The client would refuse the value too, but cannot say that a column may be left out."""
    try:
        parse_chat([{"role": "user", "content": ""}], {name: value}, stream=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error} {IF_ONLY_DATA}") from None


def _whole(value: Any) -> Any:
    """pandas writes 2.0 for 2 once a column has a gap."""
    if isinstance(value, list):
        return list(map(_whole, value)) if any(type(v) is float for v in value) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _has_messages(fields: dict[str, Any], choice: Choice) -> bool:
    return fields.get("messages") is not None and not choice.ignores("messages")


def _prompt_column(fields: dict[str, Any], choice: Choice) -> str:
    if _has_messages(fields, choice) and fields.get("prompt") is None:
        fields.pop("prompt", None)  # A table with both kinds of row has both columns.
    column = choice.prompt_column(fields)
    # Unless it is a list, `turns` is a count.
    is_guessed_turns = column and not choice.prompt_field and folded(column) == "turns"
    if column is None or (is_guessed_turns and not isinstance(fields[column], list)):
        raise ValueError(f"it {choice.no_prompt(fields)}")
    return column


def _take_prompt(fields: dict[str, Any], column: str, choice: Choice) -> dict[str, Any]:
    """Remove from the fields whatever goes into the prompt."""
    kind, value = folded(column), fields.pop(column)
    if value is None:
        raise ValueError(f"its {shown(column)} is empty")
    if not choice.prompt_field:
        if kind == "prompt" and _has_messages(fields, choice):
            raise ValueError('it has both "prompt" and "messages". Choose with --prompt-field')
        if kind == "instruction":
            system = _take_system(fields, choice)
            parts = [_text(column, value), _take_text(fields, choice, "input", "context")]
            content = "\n\n".join(filter(None, parts))
            return {"messages": [*system, {"role": "user", "content": content}]}
    if isinstance(value, list) and value and isinstance(value[0], str) and kind != "messages":
        if kind != "turns":
            raise ValueError(f"its {shown(column)} is a list of texts; give each a row of its own")
        # MT-Bench's later turns follow the model's own answer, which no file has.
        fields |= {column: value[1:]} if value[1:] else {}
        return {"messages": [{"role": "user", "content": _text(column, value[0])}]}
    if kind in (*DIALOGUE_COLUMNS, "turns") and isinstance(value, list):
        asked, rest = _until_last_question(column, value)
        fields |= {column: rest} if rest else {}
        has_system = asked[0].get("role") == "system"
        return {"messages": asked if has_system else [*_take_system(fields, choice), *asked]}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": [_message(column, turn) for turn in value]}
    if kind == "messages":
        return {"messages": value}  # The client says what is wrong with it.
    if isinstance(value, list) or kind == "prompt":
        return {"prompt": _whole(value)}
    return {"prompt": _text(column, value)}


def _text(column: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{shown(column)} must be text, got {shown(value)}")
    if not value:
        raise ValueError(f"its {shown(column)} is empty")
    return value


def _take_text(fields: dict[str, Any], choice: Choice, *names: str) -> str:
    for name in fields:
        if folded(name) in names and not choice.ignores(name):
            return _text(name, value) if (value := fields.pop(name)) not in (None, "") else ""
    return ""


def _take_system(fields: dict[str, Any], choice: Choice) -> list[dict[str, Any]]:
    text = _take_text(fields, choice, "system", "system_prompt")
    return [{"role": "system", "content": text}] if text else []


def _until_last_question(column: str, turns: list[Any]) -> tuple[list[dict[str, Any]], list[Any]]:
    """Return the messages to send, and the turns after them, which hold the recorded answer."""
    messages = [_message(column, turn) for turn in turns]
    asked = [at for at, message in enumerate(messages) if message.get("role") == "user"]
    if not asked:
        raise NothingAskedError(f"its {shown(column)} has no turn of the user's")
    return messages[: asked[-1] + 1], turns[asked[-1] + 1 :]


def _message(column: str, turn: Any) -> dict[str, Any]:
    match turn:
        case {"role": _}:
            return dict(turn)
        case {"from": str(speaker), "value": content} if speaker.casefold() in _ROLES:
            return {"role": _ROLES[speaker.casefold()], "content": content}
        case {"from": speaker, "value": _}:
            known = ", ".join(_ROLES)
            raise ValueError(
                f"{shown(column)} has a turn from {shown(speaker)}, not one of {known}"
            )
    raise ValueError(
        f'a turn of {shown(column)} must have "role" and "content", or "from" and "value", '
        f"got {shown(turn)}"
    )
