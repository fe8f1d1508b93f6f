"""The options that shape a request. An option that is left out keeps the client's default."""

import functools
import json
from pathlib import Path
from typing import Any

import click

from sglang_scheduler import ChatOptions
from sglang_scheduler.cli._server_options import Command
from sglang_scheduler.text._replies.table import check_parser


def _schema(_: click.Context, __: click.Parameter, given: str | None) -> Any:
    if given is None:
        return None
    try:
        return json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise click.BadParameter(str(error)) from error


def _keywords(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    keywords = {}
    for each in given:
        name, equals, text = each.partition("=")
        name = name.replace("-", "_")
        if not equals or name not in ChatOptions.__optional_keys__:
            raise click.BadParameter(f"{each!r} is not NAME=VALUE with a keyword of the client")
        try:
            keywords[name] = json.loads(text)
        except (ValueError, RecursionError):
            keywords[name] = text
    return keywords


_FLAGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": int, "help": "The most tokens to generate.  [default: 128]"},
    "temperature": {"type": float, "help": "0 is greedy.  [default: 1]"},
    "top_p": {"type": float, "help": "Keep the likeliest tokens that add up to this."},
    "top_k": {"type": int, "help": "Keep this many of the likeliest tokens."},
    "seed": {"type": int, "help": "Make sampling repeatable."},
    "stop": {"multiple": True, "help": "End at this string. May be repeated."},
    "regex": {"help": "The whole output matches this."},
    "json_schema": {"callback": _schema, "metavar": "JSON|FILE", "help": "The output fits this."},
}


_PARSERS = {"tool_parser": "tool calls", "reasoning_parser": "reasoning"}


def _parser(_: click.Context, parameter: click.Parameter, given: str | None) -> str | None:
    try:
        return check_parser(str(parameter.name), given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def from_json(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the keys of `logit_bias` into token ids, since JSON's keys are always text."""
    if not isinstance(bias := options.get("logit_bias"), dict):
        return options
    ids = {int(key) if key.isdecimal() else key: value for key, value in bias.items()}
    return options | {"logit_bias": ids}


def with_sampling(command: Command) -> Command:
    """Add the options, and pass those that were given as `options`, in JSON's types."""

    @functools.wraps(command)
    def run(*arguments: Any, option: dict[str, Any], **values: Any) -> None:
        flags = {name: values.pop(name) for name in _FLAGS}
        given = {name: value for name, value in flags.items() if value not in (None, ())}
        command(*arguments, options=given | option, **values)

    wrapped: Command = click.option(
        "--option",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_keywords,
        help="Any other keyword of the Python client, as JSON or plain text. May be repeated.",
    )(run)
    for name, settings in reversed(_FLAGS.items()):
        wrapped = click.option(f"--{name.replace('_', '-')}", **settings)(wrapped)
    return wrapped


def with_parsers(command: Command) -> Command:
    """Add the options that name a chat's formats to those of `with_sampling`, which goes above."""

    @functools.wraps(command)
    def run(*arguments: Any, options: dict[str, Any], **values: Any) -> None:
        given = {name: value for name in _PARSERS if (value := values.pop(name))}
        command(*arguments, options=given | options, **values)

    wrapped: Command = run
    for name, what in reversed(_PARSERS.items()):
        text = f"SGLang's name for the format of the model's {what}.  [default: detected]"
        flag = f"--{name.replace('_', '-')}"
        wrapped = click.option(flag, metavar="NAME", callback=_parser, help=text)(wrapped)
    return wrapped
