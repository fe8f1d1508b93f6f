"""`check`: does a server keep the protocol's promises?"""

import contextlib
import io
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sglang_scheduler._transport import Endpoint
from sglang_scheduler.cli._input import numbered_lines
from sglang_scheduler.cli._numbers import finite
from sglang_scheduler.cli._server_options import ServerOptions, with_server
from sglang_scheduler.cli._terminal import one_line, safe

if TYPE_CHECKING:
    from sglang_scheduler._conformance.runner import Result

_MARKS = {
    "passed": ("pass ", "green"),
    "failed": ("FAIL ", "red"),
    "skipped": ("skip ", "yellow"),
    "known": ("known", "yellow"),
}


@click.command()
@click.option("--only", multiple=True, metavar="PATTERN", help="A name, topic or glob to run.")
@click.option("--skip", multiple=True, metavar="PATTERN", help="A name, topic or glob to skip.")
@click.option("--list", "only_list", is_flag=True, help="Print the names, and call no server.")
@click.option(
    "--known-failures",
    type=click.Path(),
    metavar="FILE|RELEASE",
    help="The checks that must fail: a file with one a line, or a name such as sglang-0.5.23.",
)
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write JUnit XML.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=0.25,
    callback=finite,
    help="How far two logprobs of one token may differ. The default suits bfloat16.",
)
@click.option(
    "--timeout-s",
    type=click.FloatRange(min=0, max=86_400, min_open=True),
    default=60.0,
    callback=finite,
    help="Seconds for each call, and for each 64 tokens of a longer one.",
)
@click.option(
    "--max-prompt-tokens",
    type=click.IntRange(min=0),
    default=2048,
    help="Fill the context only if it is no longer than this.",
)
@click.option("--flush-cache", is_flag=True, help="Allow checks that empty the prefix cache.")
@click.option("--risky", is_flag=True, help="Send bad input even to engines that it may crash.")
@click.option("--slow", is_flag=True, help="Also check keepalive pings, which takes 50 s.")
@with_server
def check(
    server: ServerOptions,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    only_list: bool,
    known_failures: str | None,
    junit: Path | None,
    **settings: Any,
) -> None:
    """Run the conformance checks. The exit status is 1 if any fails."""
    if server.settings["vocab_size"]:
        raise click.UsageError("check takes no --vocab-size: it judges by what the server tells")
    # The checks are imported here, so that the other commands start without them.
    from sglang_scheduler._conformance import runner
    from sglang_scheduler._conformance.adapters.registry import ADAPTERS
    from sglang_scheduler._conformance.junit import junit_xml
    from sglang_scheduler._conformance.target import Settings, Target

    checks = runner.all_checks()
    try:
        names = {each.name for each in checks}
        known = set() if known_failures is None else _read_names(known_failures, names)
        checks = runner.select(checks, only, skip)
    except ValueError as error:
        raise click.UsageError(one_line(error)) from error
    if only_list:
        click.echo("\n".join(each.name for each in checks))
        return
    if junit:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(b"")  # A bad path fails now, and no older report outlives a failed run.

    chosen, results = Settings(**settings), []
    access = {name: server.settings[name] for name in ("tls", "metadata", "api_key")}
    endpoint = Endpoint(server.target, max_retries=0, **access)
    with server.connect() as client:
        protocol = client.protocol(timeout_s=chosen.timeout_s)
        target = Target(
            endpoint,
            ADAPTERS[protocol],
            chosen,
            lambda: client.tokenizer(timeout_s=chosen.timeout_s),
        )
        with contextlib.closing(target):
            target.reach()
            for each in checks:
                results.append(runner.run(each, target, known))
                _show(results[-1])
    if junit:
        junit.write_bytes(junit_xml(results, protocol))
    counts = Counter(result.outcome for result in results)
    click.echo(
        f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['known']} known to fail, "
        f"{counts['skipped']} skipped in {sum(each.duration_s for each in results):.1f} s "
        f"(protocol {protocol})"
    )
    if counts["failed"]:
        raise SystemExit(1)


def _read_list(source: str) -> bytes:
    from sglang_scheduler._conformance.known_failures import shipped_lists

    path = Path(source)
    if path.exists() and not path.is_dir():  # It may be a pipe.
        return path.read_bytes()
    if source not in (shipped := shipped_lists()):
        problem = f"{source!r} is neither a file nor a known release ({', '.join(shipped)})"
        raise click.BadParameter(one_line(problem), param_hint="'--known-failures'")
    return shipped[source]


def _read_names(source: str, names: Collection[str]) -> set[str]:
    found, unknown = set(), []
    for number, line in numbered_lines(io.BytesIO(_read_list(source))):
        if (name := line.partition("#")[0].strip()) in names:
            found.add(name)
        elif name:
            unknown.append(f"line {number}: no check is named {name[:80]!r}")
    if unknown:
        raise ValueError(f"{source}, {'; '.join(unknown[:10])}. --list shows the names")
    return found


def _show(result: "Result") -> None:
    mark, colour = _MARKS[result.outcome]
    line = f"{click.style(mark, fg=colour)} {result.name}"
    if result.outcome == "skipped":
        line += f": {one_line(result.message)}"
    elif result.outcome == "failed":
        line += "".join(f"\n      {safe(each)}" for each in result.message.split("\n"))
    click.echo(line)
