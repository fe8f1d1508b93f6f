"""Reads text as people save it and pipe it."""

import contextlib
import io
import json
import sys
from collections.abc import Iterator
from typing import IO

# Joined files have a BOM midway, and some Windows tools end a file with Ctrl-Z.
PADDING = "\ufeff\x1a \t\n\u00a0"


def read_stdin() -> str:
    """Read all of standard input, without the line end that `echo` and editors add."""
    data = sys.stdin.buffer.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise ValueError(f"standard input is not UTF-8 or UTF-16: {error}") from error
    return text.replace("\r\n", "\n").removesuffix("\n")


@contextlib.contextmanager
def decoded(file: IO[bytes], encoding: str | None = None) -> Iterator[IO[str]]:
    """Give the file's text from its start. A byte that is not UTF-8 becomes a lone surrogate."""
    file.seek(0)
    encoding = encoding or json.detect_encoding(file.read(4))
    file.seek(0)
    stream = io.TextIOWrapper(file, encoding, "surrogateescape")
    try:
        yield stream
    except UnicodeError as error:
        raise ValueError(f"the input starts as {encoding}, but is not: {error}") from error
    finally:
        if not stream.closed:
            stream.detach()  # Otherwise the wrapper would close the file.


def numbered_lines(file: IO[bytes], encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, from the file's start, numbered as in an editor."""
    with decoded(file, encoding) as stream:
        for number, line in enumerate(stream, start=1):
            if text := line.strip(PADDING):
                yield number, text
