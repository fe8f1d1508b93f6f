"""A file of prompts: its options, which format it has, and its rows."""

import contextlib
import functools
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import IO, Any

import click

from sglang_scheduler._checks import shown
from sglang_scheduler.cli._input import PADDING, decoded, numbered_lines
from sglang_scheduler.cli._prompts import json_text, table
from sglang_scheduler.cli._prompts.names import Choice, folded
from sglang_scheduler.cli._prompts.not_text import checked, refuse_binary
from sglang_scheduler.cli._prompts.rows import NothingAskedError, Row, read_row
from sglang_scheduler.cli._server_options import Command
from sglang_scheduler.cli._terminal import note

_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "table"),
    "txt": "text",
}
_HEAD = 1 << 16  # The format shows within this many characters.
_ARRAY = re.compile(r'\[\s*[{"\]]')
_MOST_NAMES = 12


@dataclass(frozen=True, slots=True)
class FileOptions:
    """What the user said about how to read the file."""

    choice: Choice
    format: str | None = None
    encoding: str | None = None


def _encoding(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), given or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{given!r} is not the name of a text encoding") from None
    return given


_OPTIONS = (
    click.option("--prompt-field", metavar="NAME", help="The file's column that has the prompt."),
    click.option(
        "--ignore-column",
        multiple=True,
        metavar="NAME",
        help="A column that is only data, though it is named like an option. May be repeated.",
    ),
    click.option(
        "--format",
        "file_format",
        type=click.Choice(["jsonl", "json", "csv", "tsv", "txt"]),
        help="The file's format. By default its name and its first line show it.",
    ),
    click.option(
        "--encoding", metavar="NAME", callback=_encoding, help="The file's, unless UTF-8 or UTF-16."
    ),
)


def with_file_options(command: Command) -> Command:
    """Add the options to a command that has the parameter `file`, and pass them as `reading`."""

    @functools.wraps(command)
    def run(*arguments: Any, **values: Any) -> None:
        ignored = frozenset(map(folded, values.pop("ignore_column")))
        choice = Choice(values.pop("prompt_field"), ignored)
        reading = FileOptions(choice, values.pop("file_format"), values.pop("encoding"))
        if values["file"] is None and reading != FileOptions(Choice()):
            raise click.UsageError(
                "--prompt-field, --ignore-column, --format and --encoding need --prompts"
            )
        command(*arguments, reading=reading, **values)

    wrapped: Command = run
    for option in reversed(_OPTIONS):
        wrapped = option(wrapped)
    return wrapped


@contextlib.contextmanager
def open_prompts(
    file: IO[bytes], reading: FileOptions, *, copied: bool = False, prefers_text: bool = False
) -> Iterator["PromptFile"]:
    """With `copied`, later edits of the file change nothing. A pipe is always copied.

    With `prefers_text`, a file whose name shows no format is plain text even if its lines are JSON.
    So is a table of one column that has neither a header nor quotes.
    """
    suffix = PurePath(str(getattr(file, "name", ""))).suffix[1:].lower()
    with contextlib.ExitStack() as stack:
        if copied or not file.seekable() or file.tell():
            source, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, file)
        yield PromptFile(file, suffix, reading, prefers_text=prefers_text)


class PromptFile:
    """A file that can be read any number of times, though only once at a time.

    A fault in one row is that row's `error`. One that spoils the whole file raises ValueError.
    """

    def __init__(
        self, file: IO[bytes], suffix: str, reading: FileOptions, *, prefers_text: bool
    ) -> None:
        self._file, self._choice, self._encoding = file, reading.choice, reading.encoding
        self._unsent: dict[str, None] = {}
        file.seek(0)
        refuse_binary(file.read(_HEAD))
        with decoded(file, self._encoding) as stream:
            self._head = stream.read(_HEAD).lstrip(PADDING)
        self._format = _FORMATS.get(reading.format or "") or self._guess(suffix, prefers_text)
        if self._format == "text" and self._choice.prompt_field:
            raise ValueError("the prompts file is plain text, so it has no --prompt-field")

    def rows(self) -> Generator[Row, None, None]:
        is_empty = True
        for unit, number, parse in self._records():
            row = read_row(number, f"{unit} {number}", parse, self._choice)
            if len(self._unsent) <= _MOST_NAMES:
                self._unsent |= dict.fromkeys(row.columns)
            is_empty = False
            yield row
        if is_empty:
            raise ValueError("the prompts file has no lines with a prompt")

    def sound_rows(self, most: int | None = None) -> list[Row]:
        """Return the first rows, or raise at a bad one. One that asks nothing is left out."""
        rows: list[Row] = []
        first_skipped, skipped = None, 0
        for row in self.rows():
            if isinstance(row.error, NothingAskedError):
                first_skipped, skipped = first_skipped or row.blamed(row.error), skipped + 1
                continue
            if row.error:
                raise row.blamed(row.error)
            rows.append(row)
            if len(rows) == most:
                break
        if first_skipped and not rows:
            raise first_skipped
        if first_skipped:
            note(f"Left out: {skipped} like {first_skipped}.")
        return rows

    def note_unsent(self, opening: str) -> None:
        """Name the columns that the rows so far had beside their requests."""
        if names := list(map(shown, self._unsent)):
            more = ", ..." * (len(names) > _MOST_NAMES)
            note(f"{opening}: {', '.join(names[:_MOST_NAMES])}{more}")

    def _records(self) -> Iterator[tuple[str, int, Callable[[], dict[str, Any]]]]:
        """Yield what each record is called, its number, and a function that gives its fields."""
        if self._format == "table":
            with decoded(self._file, self._encoding) as stream:
                yield from (("row", *each) for each in table.records(stream, self._choice))
        elif self._format == "json" and self._spans_lines():
            field = self._choice.prompt_field or "prompt"
            with decoded(self._file, self._encoding) as stream:
                for number, text in enumerate(json_text.items(stream), start=1):
                    yield "item", number, partial(json_text.parse_item, text, field)
        else:
            parse = json_text.parse_line if self._format == "json" else _plain_line
            for number, line in numbered_lines(self._file, self._encoding):
                yield "line", number, partial(parse, line)

    def _spans_lines(self) -> bool:
        """Whether JSON is an array or indented objects, and not a value on each line."""
        first, _, rest = self._head.partition("\n")
        if not _ARRAY.match(self._head):
            return first.strip(PADDING) == "{"
        with contextlib.suppress(ValueError):
            json_text.parse(first.strip(PADDING))
            return not rest.lstrip(PADDING).startswith("{")  # Only the first line may be wrong.
        return True

    def _guess(self, suffix: str, prefers_text: bool) -> str:
        named = _FORMATS.get(suffix)
        if named == "json" or not self._head:
            return "json"
        first = self._head.partition("\n")[0]
        separator, names = table.split_header(first, self._choice)
        has_header = bool(table.SEPARATOR_LINE.match(first) or self._choice.prompt_column(names))
        is_json = bool(re.match(r'\{\s*"', self._head) or _ARRAY.match(self._head))
        # In a text file, "Read this, text" is a prompt.
        is_sentence = f"{separator} " in first and named != "table"
        if prefers_text and named != "table" and not self._choice.prompt_field:
            if has_header and len(names) > 1 and not (is_sentence or is_json):
                return "table"
            named = "text"
        elif is_json:
            return "json"
        elif has_header and (self._choice.prompt_field or not (is_sentence and named)):
            return "table"
        elif self._has_request_line():
            return "json"
        elif prefers_text and not self._choice.prompt_field:
            named = "text" if table.is_bare_list(self._head, self._choice) else named
        is_doubtful = is_json or has_header or "\t" in first or _FORMATS.get(suffix) == "table"
        if named == "text" and is_doubtful:
            note("Each line is taken as plain text. If that is wrong, name the --format.")
        if named:
            return named
        try:
            checked(first)
        except ValueError as error:
            raise ValueError(f"line 1 of the prompts file: {error}") from None
        raise ValueError(
            f"the prompts file is not JSON, and its first line is no header with a prompt's "
            f"column: {shown(first)}. Use --prompt-field, or --format txt for a prompt a line"
        )

    def _has_request_line(self) -> bool:
        """Whether this is JSON Lines, whatever its name, with something else on its first line."""
        for _, line in numbered_lines(self._file, self._encoding):
            if line.startswith("{"):
                with contextlib.suppress(ValueError):
                    if self._choice.prompt_column(json_text.parse_line(line)):
                        return True
        return False


def _plain_line(line: str) -> dict[str, Any]:
    return {"prompt": checked(line)}
