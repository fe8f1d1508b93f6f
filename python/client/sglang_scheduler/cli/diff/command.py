"""The `diff` command, which calls both workers and publishes the report."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import click

from sglang_scheduler import SchedulerClient, SchedulerError, TokenizerError, TokenLogprob
from sglang_scheduler.cli._numbers import finite
from sglang_scheduler.cli._prompts.file import FileOptions, with_file_options
from sglang_scheduler.cli._server_options import (
    REQUEST_ERRORS,
    ServerOptions,
    if_offered,
    with_server,
)
from sglang_scheduler.cli._terminal import ABORTED, one_line, print_json, was_aborted
from sglang_scheduler.cli.diff import html_page, printing
from sglang_scheduler.cli.diff.prompts import GivenPrompt, gather
from sglang_scheduler.cli.diff.verdict import (
    Comparison,
    Divergence,
    RatedToken,
    Report,
    WorkerIdentity,
    first_difference,
)
from sglang_scheduler.text import Tokenizer


class _DiffError(click.ClickException):
    """A failure that kept the workers from being compared."""

    exit_code = 2  # The status 1 means "different", as it does for diff(1).


@contextlib.contextmanager
def _blaming(*subject: str) -> Iterator[None]:
    """Turn any failure into one line that begins with its subject."""
    try:
        yield
    except (*REQUEST_ERRORS, OSError, _DiffError) as error:
        raise _DiffError(one_line(": ".join([*subject, str(error)]))) from error
    except KeyboardInterrupt:
        raise _DiffError("interrupted") from None


@dataclass(frozen=True, slots=True)
class _Side:
    """One of the two workers. Each of its errors names it."""

    identity: WorkerIdentity
    client: SchedulerClient
    timeout_s: float

    def generate(self, prompt: list[int], max_new_tokens: int) -> list[TokenLogprob]:
        with _blaming(f"{self.identity.label} at {self.identity.target}"):
            result = self.client.generate(
                prompt,
                max_new_tokens=max_new_tokens,
                temperature=0,
                logprobs=True,
                timeout_s=self.timeout_s,
            )
            if was_aborted(result.completions):
                raise SchedulerError(ABORTED)
            if not result.completions[0].logprobs:  # Two empty answers would agree.
                raise SchedulerError("the server generated no tokens")
            return result.completions[0].logprobs

    def score(self, context: list[int], ids: list[int]) -> list[float]:
        if not ids:
            return []
        with _blaming(f"{self.identity.label} at {self.identity.target}, scoring"):
            tokens = self.client.score(context, ids, timeout_s=self.timeout_s).tokens
            return [each.logprob for each in tokens if each.logprob is not None]


@click.command()
@click.argument("target", metavar="A")
@click.argument("other", metavar="B")
@click.option("--prompt", "texts", multiple=True, help="Send this text. May be repeated.")
@click.option(
    "--prompts",
    "file",
    type=click.File("rb"),
    help="Send the prompts of this file: lines of text, JSON Lines, a JSON array, CSV or TSV.",
)
@with_file_options
@click.option("--max-new-tokens", type=click.IntRange(1), default=32, help="In each answer.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=1e-3,
    callback=finite,
    help="The largest logprob gap that counts as the same.",
)
@click.option(
    "--timeout-s",
    type=click.FloatRange(0, min_open=True),
    default=300,
    callback=finite,
    help="The deadline of each request.",
)
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write a page with the tokens coloured by gap.",
)
@click.option("--json", "as_json", is_flag=True, help="Print every token's figures, as JSON.")
@with_server
def diff(
    server: ServerOptions,
    other: str,
    texts: tuple[str, ...],
    file: IO[bytes] | None,
    reading: FileOptions,
    max_new_tokens: int,
    tolerance: float,
    timeout_s: float,
    page: Path | None,
    as_json: bool,
) -> None:
    """Judge the worker at B against the reference at A, on the same greedy requests.

    Each is HOST:PORT, and the connection options apply to both. Without --prompt or --prompts,
    built-in prompts are sent. The exit status is 0 if they agree, 1 if not, and 2 after a failure.
    """
    with _blaming(), contextlib.ExitStack() as stack:
        _check_page(page, file)
        given = gather(texts, file, reading)
        a, b = (
            _Side(*_connect(label, each, stack), timeout_s)
            for label, each in (("A", server), ("B", replace(server, target=other)))
        )
        tokenizer = _tokenizer(a, b)
        prompts = [_encode(each, tokenizer) for each in given]
        if not as_json:
            for side in (a, b):
                click.echo(f"{side.identity.label}: {printing.describe(side.identity)}")
        comparisons = []
        for each, (text, ids) in zip(given, prompts, strict=True):
            with _blaming(each.name):
                limit = each.max_new_tokens or max_new_tokens
                comparisons.append(_compare(a, b, each.name, text, ids, limit, tolerance))
            if not as_json:
                printing.print_comparison(comparisons[-1], tokenizer)
        report = Report(a=a.identity, b=b.identity, tolerance=tolerance, comparisons=comparisons)
        _publish(report, tokenizer, page, as_json)
    if report.differs:
        raise SystemExit(1)


# The argument A takes the place of the shared --target.
diff.params = [each for each in diff.params if "--target" not in each.opts]


def _check_page(page: Path | None, file: IO[bytes] | None) -> None:
    """Refuse a bad --html path before the comparison, which may take long."""
    if page is None:
        return
    if not page.parent.is_dir():
        raise ValueError(f"--html: there is no folder {page.parent}")
    source = Path(str(getattr(file, "name", "")))
    if page.exists() and source.is_file() and page.samefile(source):
        raise ValueError("--html is the prompts file")


def _connect(
    label: str, server: ServerOptions, stack: contextlib.ExitStack
) -> tuple[WorkerIdentity, SchedulerClient]:
    with _blaming(f"{label} at {server.target}"):
        client = stack.enter_context(server.connect())
        info = if_offered(client.model_info)
        model = info.model_path if info else None
        protocol = client.protocol()
    return WorkerIdentity(label=label, target=server.target, protocol=protocol, model=model), client


def _tokenizer(a: _Side, b: _Side) -> Tokenizer:
    try:
        return a.client.tokenizer()
    except TokenizerError:
        with contextlib.suppress(TokenizerError):
            return b.client.tokenizer()
        raise


def _encode(given: GivenPrompt, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    with _blaming(given.name):
        if isinstance(given.prompt, str):
            text, ids = given.prompt, tokenizer._encode_prompt(given.prompt)
        elif isinstance(given.prompt, list):
            text, ids = tokenizer.decode(given.prompt, skip_special_tokens=False), given.prompt
        else:
            text = given.prompt.render(tokenizer)
            ids = tokenizer.encode(text, add_special_tokens=False)
        if not ids:
            raise ValueError("it has no tokens")
    return text, ids


def _compare(
    a: _Side, b: _Side, name: str, text: str, prompt: list[int], limit: int, tolerance: float
) -> Comparison:
    own_a, own_b = a.generate(prompt, limit), b.generate(prompt, limit)
    ids_a, ids_b = ([each.token_id for each in own] for own in (own_a, own_b))
    at = first_difference(ids_a, ids_b)
    shared = ids_a[:at]
    # Once the outputs part, B's own logprobs are of another text, so B scores A's tokens.
    on_b = [each.logprob for each in own_b[: len(shared)]]
    on_b += b.score(prompt + shared, ids_a[len(shared) :])
    tokens = [
        RatedToken(x.token_id, x.logprob, value) for x, value in zip(own_a, on_b, strict=True)
    ]
    divergence = None
    if at is not None:
        choice_b = None
        if at < len(own_b):
            (on_a,) = a.score(prompt + shared, [ids_b[at]])
            choice_b = RatedToken(ids_b[at], on_a, own_b[at].logprob)
        divergence = Divergence(at, tokens[at] if at < len(tokens) else None, choice_b)
    return Comparison(
        name=name,
        prompt=text,
        prompt_ids=prompt,
        tokens=tokens,
        output_b=ids_b,
        divergence=divergence,
        tolerance=tolerance,
    )


def _publish(report: Report, tokenizer: Tokenizer, page: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(printing.to_dict(report))
    else:
        click.secho(printing.totals(report), bold=True)
    if page:
        # The page is written as bytes, since changed line ends would break its style's hash.
        page.write_bytes(html_page.render(report, tokenizer).encode())
