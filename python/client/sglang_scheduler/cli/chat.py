"""`chat`: a conversation, a line at a time."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

import click

from sglang_scheduler import Completion, Delta, SchedulerClient
from sglang_scheduler.cli._sampling import from_json, with_parsers, with_sampling
from sglang_scheduler.cli._server_options import (
    REQUEST_ERRORS,
    ServerOptions,
    if_offered,
    with_server,
)
from sglang_scheduler.cli._terminal import ABORTED, note, safe, was_aborted


@click.command()
@click.option("--system", help="The system message.")
@with_server
@with_sampling
@with_parsers
def chat(server: ServerOptions, system: str | None, options: dict[str, Any]) -> None:
    """Chat, a line for each turn. /clear starts again, and /exit or Ctrl-D ends."""
    if options.get("n", 1) != 1:
        raise click.UsageError("a chat has one answer to each turn, so n must be 1")
    interactive = sys.stdin.isatty()
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    history = opening
    with server.connect() as client:
        # Asking now reveals a missing server before anything is typed.
        model = if_offered(client.model_info)
        name = model.model_path if model else server.target
        if interactive:
            note(f"{name}. /clear starts again, Ctrl-C stops an answer, Ctrl-D ends.")
        for line in _turns(interactive):
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, _answer(client, asked, from_json(options)).to_message()]
            except (KeyboardInterrupt, *REQUEST_ERRORS) as error:
                if not interactive:
                    raise
                click.echo()
                note(f"{str(error) or 'Stopped'}. That turn is forgotten.")


def _turns(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing and history.
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").lstrip("\ufeff").strip()) != "/exit":
            if line:
                yield line


def _answer(
    client: SchedulerClient, messages: list[dict[str, Any]], options: dict[str, Any]
) -> Completion:
    with client.stream_chat(messages, **options) as events:
        for event in events:
            if isinstance(event, Delta):
                if event.reasoning:
                    click.secho(safe(event.reasoning), dim=True, nl=False, err=True)
                click.echo(safe(event.text or ""), nl=False)
        (reply,) = events.result().completions
    click.echo()
    for call in reply.tool_calls:
        click.echo(f"{safe(call.name)}({json.dumps(call.arguments)})")
    if was_aborted([reply]):
        raise ValueError(ABORTED)
    if reply.finish_reason == "length":
        note("The answer was cut off at --max-new-tokens, or at the end of the context.")
    return reply
