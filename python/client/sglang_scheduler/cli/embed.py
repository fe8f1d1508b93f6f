"""`embed`: a vector for each text."""

import click

from sglang_scheduler.cli._input import read_stdin
from sglang_scheduler.cli._server_options import ServerOptions, with_server
from sglang_scheduler.cli._terminal import print_json

_TEXTS_AT_ONCE = 256  # At most this many vectors wait in memory to be printed.


@click.command()
@click.argument("texts", nargs=-1)
@click.option("--dimensions", type=click.IntRange(1), help="Cut each vector, and keep its norm.")
@click.option("--json", "as_json", is_flag=True, help="Print objects, with the text in each.")
@with_server
def embed(
    server: ServerOptions, texts: tuple[str, ...], dimensions: int | None, as_json: bool
) -> None:
    """Print a JSON array for each of TEXTS, or for each line of standard input."""
    inputs = list(texts) or read_stdin().rstrip("\n").split("\n")
    if "" in inputs:  # Skipping it would pair every later text with the wrong vector.
        raise click.UsageError(f"{'text' if texts else 'line'} {inputs.index('') + 1} is empty")
    with server.connect() as client:
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            some = inputs[start : start + _TEXTS_AT_ONCE]
            for text, vector in zip(some, client.embed(some, dimensions=dimensions), strict=True):
                print_json({"text": text, "embedding": vector} if as_json else vector)
