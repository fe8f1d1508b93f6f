"""Reads CSV and TSV as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from sglang_scheduler._checks import shown
from sglang_scheduler.cli._input import PADDING
from sglang_scheduler.cli._prompts import json_text
from sglang_scheduler.cli._prompts.names import (
    CHAT_COLUMNS,
    IF_ONLY_DATA,
    Choice,
    folded,
    option_types,
    refuse_near_miss,
)
from sglang_scheduler.cli._prompts.not_text import checked

SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
_CELL_MARK = re.compile(r'^"|\t|[,;](?! )', re.MULTILINE)  # In prose, a space follows a comma.
_SEPARATORS = ",;\t"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is part of the text.
_LONGEST_CELL = 2**31 - 1  # The module's own limit is 131,072 characters, less than some prompts.
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def split_header(line: str, choice: Choice) -> tuple[str, list[str]]:
    """Return a header's separator and its names. A split that shows the prompt's column wins."""

    def split(separator: str) -> tuple[str, list[str]]:
        rows = csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True)
        return separator, [name.strip(PADDING) for name in next(rows)]

    def merit(found: tuple[str, list[str]]) -> tuple[bool, int]:
        return choice.prompt_column(found[1]) is not None, len(found[1])

    csv.field_size_limit(_LONGEST_CELL)
    return max(map(split, _NO_SEPARATOR + _SEPARATORS), key=merit)


def is_bare_list(head: str, choice: Choice) -> bool:
    """Whether these lines have no header, no quoted cell, and no second column."""
    lines = head.splitlines()
    has_header = any(choice.prompt_column([line.strip(PADDING)]) for line in lines)
    return not (has_header or _CELL_MARK.search(head))


def records(stream: IO[str], choice: Choice) -> Iterator[tuple[int, Callable[[], dict[str, Any]]]]:
    """Yield each row's number, as a spreadsheet shows it, and a function that gives its fields."""
    header: _Header | None = None
    for number, cells in _rows(stream, choice):
        if not any(cell.strip(PADDING) for cell in cells):
            continue
        if header is None:
            header = _Header(cells, choice)
        elif cells != header.cells:  # Joined files repeat their header.
            yield number, partial(header.fields, cells)


def _rows(stream: IO[str], choice: Choice) -> Iterator[tuple[int, list[str]]]:
    lines = (checked(line).removeprefix("\ufeff") for line in stream)
    number = 1
    try:
        separator, head = "", []
        for line in lines:
            if not separator and (stated := SEPARATOR_LINE.match(line)):
                separator = stated[1]
                continue
            head.append(line)
            if line.strip(PADDING + _SEPARATORS):
                break
        else:
            return
        separator = separator or split_header(head[-1], choice)[0]
        # Only a header that was typed as "a, b" shows that such spaces are no part of the cells.
        is_spaced = f"{separator} " in re.sub('"[^"]*"', "_", head[-1])
        text = itertools.chain(head, lines)
        for cells in csv.reader(text, delimiter=separator, skipinitialspace=is_spaced, strict=True):
            yield number, cells
            number += 1
    except UnicodeError:
        raise
    except csv.Error as error:
        # After a stray quote nothing shows where the next row begins.
        raise ValueError(
            f"row {number} of the prompts file: a quote is out of place ({error}). A cell that "
            "begins with a quote must end with one, and double those within"
        ) from None
    except ValueError as error:
        raise ValueError(f"row {number} of the prompts file: {error}") from None


class _Header:
    """The names of a table's columns. A fault in them is the whole file's, not each row's."""

    def __init__(self, cells: list[str], choice: Choice) -> None:
        self.cells = cells
        names = [cell.strip(PADDING) for cell in cells]
        if (prompt := choice.prompt_column(names)) is None:
            raise ValueError(
                f"the first row of the prompts file {choice.no_prompt(filter(None, names))}. "
                "If that row is a title, delete it. If the file has no header, use --format txt"
            )
        self._names: list[str] = []
        self._readers: dict[str, Callable[[str], Any]] = {}
        others = choice.beside(prompt)
        try:
            for name in names:
                self._names.append(self._admit(name, others, is_prompt=name == prompt))
        except ValueError as error:
            raise ValueError(f"the header of the prompts file: {error}") from None

    def _admit(self, name: str, choice: Choice, *, is_prompt: bool) -> str:
        """Return the name of a column's field, and note how to read its cells."""
        known = folded(name)
        if not name or choice.ignores(name):
            pass
        elif known in CHAT_COLUMNS and (
            is_prompt or (known == "messages" and not choice.prompt_field)
        ):
            name = known
            self._readers[name] = partial(_turns, name)
        elif is_prompt or known in ("id", "prompt"):
            name = known if known in ("id", "prompt") else name
            self._readers[name] = str
        elif known in option_types():
            name = known
            self._readers[name] = partial(_option, name)
        else:
            refuse_near_miss(name)
        if name and name in self._names:
            raise ValueError(f"it has the column {shown(name)} twice")
        return name

    def fields(self, cells: list[str]) -> dict[str, Any]:
        if any(cell.strip(PADDING) for cell in cells[len(self._names) :]):
            raise ValueError(
                f"it has {len(cells)} cells, but the header has {len(self._names)}. "
                "Put quotes around a cell that holds the separator"
            )
        fields: dict[str, Any] = {}
        pairs = zip(self._names, itertools.chain(cells, itertools.repeat("")), strict=False)
        for place, (name, cell) in enumerate(pairs, start=1):
            if not name:  # pandas leaves its index without a name.
                fields |= {f"column {place}": cell} if cell.strip(PADDING) else {}
            elif name not in self._readers:
                fields[name] = cell
            elif cell.strip(PADDING) or (name == "stop" and "\n" in cell):
                fields[name] = self._readers[name](cell)
            elif name != "id" and name not in option_types():
                fields[name] = None
        return fields


def _option(name: str, cell: str) -> Any:
    try:
        return _typed(name, cell)
    except ValueError as error:
        raise ValueError(f"{error} {IF_ONLY_DATA}") from None


def _typed(name: str, cell: str) -> Any:
    """Read a cell as the type that its option takes."""
    types, word = option_types()[name], cell.strip(PADDING)
    if bool in types and word.casefold() in _TRUTH:
        return _TRUTH[word.casefold()]
    if int in types or float in types:
        return _number(name, word, is_whole=int in types)
    if (name, word[:1]) == ("tool_choice", "{") or (name == "stop" and word[:2] in ('["', "['")):
        return _json(name, word)
    if str in types:
        return cell
    if bool in types:
        raise ValueError(f"{name} must be true or false, got {shown(word)}")
    return _json(name, word)


def _number(name: str, word: str, *, is_whole: bool) -> float:
    if not _NUMBER.fullmatch(word):
        raise ValueError(f"{name} must be a number, got {shown(word)}")
    if _MAYBE_THOUSANDS.fullmatch(word) and (is_whole or "," in word):
        raise ValueError(
            f"{name} is {word}, which may have a decimal mark or a thousands mark. "
            "Write it without thousands marks, and with other than three decimals"
        )
    return float(word.replace(",", "."))


def _turns(name: str, cell: str) -> Any:
    return _json(name, cell) if cell.lstrip().startswith("[") else cell


def _json(name: str, cell: str) -> Any:
    try:
        return json_text.parse(cell)
    except ValueError as error:
        raise ValueError(f"the cell for {name} must hold JSON: {error}") from None
