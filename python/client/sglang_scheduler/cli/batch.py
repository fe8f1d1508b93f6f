"""`batch`: a file of prompts in, JSON Lines out."""

import asyncio
import contextlib
import hashlib
import json
import os
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click

from sglang_scheduler import AsyncSchedulerClient, ChatOptions, GenerateOptions
from sglang_scheduler._checks import shown
from sglang_scheduler.cli._batch_output import BatchOutput
from sglang_scheduler.cli._concurrency import for_each
from sglang_scheduler.cli._prompts.file import (
    FileOptions,
    PromptFile,
    open_prompts,
    with_file_options,
)
from sglang_scheduler.cli._prompts.rows import Row
from sglang_scheduler.cli._sampling import from_json, with_parsers, with_sampling
from sglang_scheduler.cli._server_options import (
    REQUEST_ERRORS,
    ServerOptions,
    if_offered,
    is_unreachable,
    reach,
    with_server,
)
from sglang_scheduler.cli._terminal import ABORTED, note, one_line, was_aborted

_CHAT_ONLY = ChatOptions.__optional_keys__ - GenerateOptions.__optional_keys__
# These options cannot alter an answer, so a rerun may change them.
_NOT_IN_KEY = ("timeout_s", "metadata", "priority")
_ERASE_BAR = "\r\x1b[K"


@dataclass(frozen=True, slots=True)
class _Work:
    """All that decides an answer, apart from its row."""

    options: dict[str, Any]
    model_path: str
    weight_version: str
    """This is the version when the run began, and is empty if the protocol reports none."""
    tokenizer: str

    def other_versions(self, made_by: Sequence[str]) -> list[str]:
        """Return the versions that made a result, unless that is just the run's own."""
        versions = list(dict.fromkeys(made_by)) if self.weight_version else []
        return [] if versions == [self.weight_version] else versions

    def key(self, row: Row, made_by: Sequence[str] = ()) -> int:
        """Return a row's fingerprint, or 0 for a bad row. Spacing and encoding change no key."""
        if row.error:
            return 0
        versions = self.other_versions(made_by) or [self.weight_version]
        item = self.options | row.request
        asked = [(name, item[name]) for name in sorted(item) if name not in _NOT_IN_KEY]
        # The columns count too, or a rerun would keep a record with outdated ones.
        columns = [sorted(row.columns.items())] if row.columns else []
        try:
            text = json.dumps([[self.model_path, *versions, self.tokenizer], asked, *columns])
        except (ValueError, RecursionError):  # A bad row is reported in its turn.
            return 0
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where the results go. A rerun does only what it lacks.",
)
@click.option("--concurrency", type=click.IntRange(1), default=32, help="Requests in flight.")
@click.option("--overwrite", is_flag=True, help="Discard what the output holds.")
@with_file_options
@with_server
@with_sampling
@with_parsers
def batch(
    server: ServerOptions,
    file: IO[bytes],
    output: Path,
    concurrency: int,
    overwrite: bool,
    reading: FileOptions,
    options: dict[str, Any],
) -> None:
    """Answer each prompt of FILE, which is JSON Lines, a JSON array, CSV, TSV or plain text.

    A row has "prompt" or "messages", or is in the format of OpenAI's batches, ShareGPT or Alpaca.
    Its own options win over those given here, and its other columns are copied to the output.
    The exit status is 1 if any row failed.
    """
    _check_output(file, output)
    # The input is read twice, and may be edited meanwhile.
    with open_prompts(file, reading, copied=True) as prompts:
        work = _work(server, options)
        keys, total = _fingerprints(prompts, work)
        prompts.note_unsent("Not sent, but copied to the output")
        with contextlib.closing(BatchOutput(output, keys)) as results:
            kept = results.resume(overwrite=overwrite)
            due = (row for row in prompts.rows() if not results.is_done(row.number))
            with contextlib.closing(due):
                failed = asyncio.run(_run(server, due, total - kept, work, results, concurrency))
            results.put_in_order()
    click.echo(f"{total - kept - failed} answered, {kept} done before, {failed} failed", err=True)
    if failed:
        raise SystemExit(1)


def _check_output(file: IO[bytes], output: Path) -> None:
    if str(output) == "-" or (output.exists() and not output.is_file()):
        raise click.UsageError("--output must be a regular file, for a rerun to read")
    with contextlib.suppress(OSError):  # The output is new, or the input is no file.
        if os.path.samestat(os.fstat(file.fileno()), output.stat()):
            raise click.UsageError("--output is the input file")


def _work(server: ServerOptions, options: dict[str, Any]) -> _Work:
    with server.connect() as client:
        # An empty batch checks the shared options, so that one bad flag does not fail every row.
        shared = {name: value for name, value in options.items() if name not in _CHAT_ONLY}
        client.generate_many([], **from_json(shared))
        info = if_offered(client.model_info)
    model = (info.model_path, info.weight_version) if info else ("", "")
    return _Work(options, *model, server.settings["tokenizer"] or "")


def _fingerprints(prompts: PromptFile, work: _Work) -> tuple["array[int]", int]:
    """Make a key for each row's number, and count the rows. Raise if none can be read."""
    keys, total, unreadable, first_fault = array("Q"), 0, 0, ""
    nulled: dict[str, str] = {}
    for row in prompts.rows():
        total += 1
        keys.extend([0] * (row.number + 1 - len(keys)))
        keys[row.number] = work.key(row)
        if row.error:
            unreadable += 1
            first_fault = first_fault or str(row.blamed(row.error))
        for name in ("max_new_tokens", *work.options):
            if name in row.request and row.request[name] is None:
                nulled.setdefault(name, row.name)
    if unreadable == total:
        raise ValueError(first_fault + ". No other can be read either" * (total > 1))
    for name, where in nulled.items():  # pandas writes such nulls for gaps, where none was meant.
        effect = "means no limit" if name == "max_new_tokens" else "sets aside the command's"
        note(f"A null {name}, as in {where}, {effect}.")
    return keys, total


async def _run(
    server: ServerOptions,
    rows: Iterator[Row],
    count: int,
    work: _Work,
    results: BatchOutput,
    concurrency: int,
) -> int:
    """Answer the rows, and return how many failed."""
    failed = by_other_weights = 0

    async def handle(row: Row) -> None:
        nonlocal failed, by_other_weights
        fields = await _answer(client, row, work.options)
        made_by = fields["result"]["weight_versions"] if "result" in fields else []
        by_other_weights += bool(work.other_versions(made_by))
        results.add(row.number, work.key(row, made_by), fields)
        if "error" in fields:
            failed += 1
            erase = _ERASE_BAR if sys.stderr.isatty() else ""
            click.echo(f"{erase}{row.name}: {one_line(fields['error'])}", err=True)
        bar.update(1)

    async with server.connect_async() as client:
        with click.progressbar(length=count, show_pos=True, file=sys.stderr) as bar:
            await for_each(rows, handle, min(concurrency, count))
    if by_other_weights:
        note(
            f"The weights changed during the run: {by_other_weights} of the results are not from "
            f"version {work.weight_version!r} alone. Each names its versions."
        )
    return failed


async def _answer(
    client: AsyncSchedulerClient, row: Row, options: dict[str, Any]
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    try:
        item = dict(row.request)
        if (name := item.pop("id", None)) is not None:
            if not isinstance(name, str | int):
                raise TypeError(f"id must be a string or an integer, got {shown(name)}")
            fields["id"] = name
        if row.error:
            raise row.error
        fields |= {"columns": row.columns} if row.columns else {}
        if "prompt" in item:
            result = await client.generate(item.pop("prompt"), **from_json(options | item))
        else:
            result = await client.chat(item.pop("messages"), **from_json(options | item))
        if was_aborted(result.completions):
            return fields | {"error": ABORTED}
        return fields | {"result": result.to_dict()}
    except REQUEST_ERRORS as error:
        if is_unreachable(error):
            # A full server gives the same status. If it is truly gone, this ends the run.
            await reach(client)
        return fields | {"error": str(error)}
