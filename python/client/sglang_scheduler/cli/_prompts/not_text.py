"""Says what is wrong with a file, or a line, that is not text."""

import re

_UNDECODED = re.compile("[\udc80-\udcff]")  # surrogateescape turns a bad byte into one of these.

_EXPORT = "Export it as JSON Lines or CSV"
_SAVE = 'Save it as "CSV UTF-8"'
_UNPACK = "Unpack it first"
_NO_PROMPTS = "Give JSON Lines, a JSON array, CSV, TSV or plain text"
_SIGNATURES = (
    (
        rb"PK\x03\x04.*(Content_Types|_rels/|xl/|docProps/|opendocument|Index/)",
        "a spreadsheet or a document in its program's own format",
        _SAVE,
    ),
    (rb"\xd0\xcf\x11\xe0", "a spreadsheet or a document in Office's old format", _SAVE),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "compressed with gzip", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\xfd7zXZ", "compressed with xz", _UNPACK),
    (rb"BZh\d", "compressed with bzip2", _UNPACK),
    (rb"PAR1", "a Parquet file", _EXPORT),
    (rb"ARROW1|\xff\xff\xff\xff", "an Arrow file", _EXPORT),
    (rb"SQLite format", "an SQLite database", _EXPORT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|II\*\x00|MM\x00\*", "an image", _NO_PROMPTS),
    (rb"%PDF", "a PDF document", _NO_PROMPTS),
)


def refuse_binary(head: bytes) -> None:
    """Raise if a file begins as one of the kinds that people mistake for a prompt file."""
    # A prompt may begin with "PAR1" too. The last character may have been cut in two.
    if b"\0" in head or _UNDECODED.search(head.decode(errors="surrogateescape")[:-3]):
        for signature, kind, advice in _SIGNATURES:
            if re.match(signature, head, re.DOTALL):
                raise ValueError(f"the prompts file is {kind}. {advice}")


def checked(text: str) -> str:
    if "\0" in text:  # The file is binary, or is UTF-16 that went unrecognised.
        raise ValueError("it holds a NUL byte; save the file as UTF-8 text")
    if _UNDECODED.search(text):
        raise ValueError(
            "it is not UTF-8; save the file as UTF-8, or name its encoding, as in "
            "--encoding cp1252 for Excel's CSV in Western Europe and America"
        )
    return text
