"""`generate`: continue one text."""

import json
import math
import sys
from collections.abc import Iterable
from typing import Any

import click

from sglang_scheduler import Completion, Delta, GenerateResult, TokenLogprob
from sglang_scheduler.cli._input import read_stdin
from sglang_scheduler.cli._sampling import from_json, with_sampling
from sglang_scheduler.cli._server_options import ServerOptions, with_server
from sglang_scheduler.cli._terminal import ABORTED, note, print_json, safe, was_aborted
from sglang_scheduler.text import Tokenizer

# Each colour is paired with the least probability that gets it.
_COLOURS = (("green", 0.5), ("yellow", 0.1), ("red", 0.0))


@click.command()
@click.argument("prompt", default="-")
@click.option("-n", type=int, default=1, help="Samples to draw.")
@click.option(
    "--logprobs", is_flag=True, help="Colour tokens by probability; in a pipe, list them."
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole result, as JSON.")
@with_server
@with_sampling
def generate(
    server: ServerOptions,
    prompt: str,
    n: int,
    logprobs: bool,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    """Continue PROMPT, or standard input. One sample is printed as it comes."""
    prompt = read_stdin() if prompt == "-" else prompt
    options = {"n": n} | from_json(options) | ({"logprobs": True} if logprobs else {})
    with server.connect() as client:
        if as_json:
            result = client.generate(prompt, **options)
            print_json(result.to_dict())
        else:
            tokenizer = client.tokenizer() if logprobs else None
            if options["n"] == 1:
                with client.stream(prompt, **options) as events:
                    _show((each for each in events if isinstance(each, Delta)), tokenizer)
                    result = events.result()
            else:
                result = client.generate(prompt, **options)
                _show_each(result, tokenizer)
    if was_aborted(result.completions):
        raise click.ClickException(ABORTED)


def _show_each(result: GenerateResult, tokenizer: Tokenizer | None) -> None:
    for completion in result.completions:
        click.secho(f"--- sample {completion.index} ---", dim=True)
        _show([completion], tokenizer)


def _show(parts: Iterable[Delta | Completion], tokenizer: Tokenizer | None) -> None:
    """Print one sample: its text, or its tokens if there is a tokenizer."""
    entries = (entry for part in parts for entry in part.logprobs)
    if tokenizer is None:
        for part in parts:
            click.echo(safe(part.text or ""), nl=False)
        click.echo()
    elif sys.stdout.isatty():
        _paint(entries, tokenizer)
    else:
        for entry in entries:
            text = json.dumps(tokenizer.token_text(entry.token_id))
            click.echo(f"{entry.token_id}\t{entry.logprob:.4f}\t{text}")


def _paint(entries: Iterable[TokenLogprob], tokenizer: Tokenizer) -> None:
    decoder = tokenizer.decoder(skip_special_tokens=False)
    lowest = 0.0
    for entry in entries:
        # A character of several tokens takes the colour of the least likely one.
        lowest = min(lowest, entry.logprob)
        if text := decoder.push(entry.token_id):
            colour = next(name for name, least in _COLOURS if math.exp(lowest) >= least)
            click.secho(safe(text), fg=colour, nl=False)
            lowest = 0.0
    click.echo(safe(decoder.flush()))
    note(", ".join(f"{name} from {least:.0%}" for name, least in _COLOURS))
