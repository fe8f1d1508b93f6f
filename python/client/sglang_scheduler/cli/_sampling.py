"""The options that shape a request. An option that is left out keeps the client's default."""

import functools
import json
from pathlib import Path
from typing import Any

import click

from sglang_scheduler import ChatOptions
from sglang_scheduler.cli._server_options import Command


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
