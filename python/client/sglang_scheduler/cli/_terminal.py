"""Printing text that a model or a server wrote, without letting it drive the terminal."""

import json
import re

import click

from sglang_scheduler import Completion

# C0 and C1 controls, but for tab and newline. One at a time, so a split sequence is caught too.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def safe(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def one_line(text: object) -> str:
    return " ".join(safe(str(text)).split())


def print_json(value: object) -> None:
    """One line of ASCII, in which JSON's own escapes hide the controls."""
    click.echo(json.dumps(value, allow_nan=False))


def note(text: str) -> None:
    click.secho(one_line(text), dim=True, err=True)


def was_aborted(completions: list[Completion]) -> bool:
    """Older SGLang servers also report a refusal this way."""
    return any(completion.finish_reason == "abort" for completion in completions)


ABORTED = "the server aborted the request"
