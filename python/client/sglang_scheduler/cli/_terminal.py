"""Prints text that a model or a server wrote, without letting it drive the terminal."""

import json
import re

import click

from sglang_scheduler import Completion

# This matches the C0 and C1 controls, except tab and newline. It takes one character at a time, so
# that an escape sequence which is split between two chunks is caught too.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def safe(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def one_line(text: object) -> str:
    return " ".join(safe(str(text)).split())


def print_json(value: object) -> None:
    """Print one line of ASCII, in which JSON's own escapes hide the controls."""
    click.echo(json.dumps(value, allow_nan=False))


def note(text: str) -> None:
    click.secho(one_line(text), dim=True, err=True)


def was_aborted(completions: list[Completion]) -> bool:
    """Whether a sample was aborted. Older SGLang servers also report a refusal this way."""
    return any(completion.finish_reason == "abort" for completion in completions)


ABORTED = "the server aborted the request"
