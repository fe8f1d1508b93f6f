"""Takes credentials out of text that a program wrote: settings, URLs and error messages."""

import json
import re
from collections.abc import Iterable, Iterator

REDACTED = "<redacted>"
_NAMES = (
    r"passw(?:or)?d|passphrase|secret|credential|authorization|cookie"
    r"|(?:api|access|account|admin|auth|private|subscription|watermark)[-_]?key"
    # Most names with "token" in them are about the model's tokens.
    r"|(?:api|access|auth|bearer|hf|hub|refresh|sas|security|session)[-_]?token(?![a-z])"
)
_SECRET_NAME = re.compile(rf"{_NAMES}|^token$|^x-.*-(?:key|token)(?:-bin)?$", re.IGNORECASE)
_QUOTED = r""""(?:[^"\\]|\\.)+"|'(?:[^'\\]|\\.)+'"""
_VALUE = "|".join(
    (
        rf"b?(?:{_QUOTED})",
        rf"\w{{1,32}}\((?:{_QUOTED})\)",  # This is a repr, such as Secret('a').
        r"\[[^\[\]]*\]",
        r'\\+"[^"]*"',  # This is JSON that stands within a string.
        r"""(?:(?:bearer|basic|token) )?[^\s"',;)}]+""",
    )
)
_AFTER_FLAG = r"""(?: |["'], ?)"""  # A command line is a text, or a list of them.
# A flag may take several keys. In a sentence that names the flag, short words are spared.
_MORE_VALUES = r"""(?: (?!-)[^\s"',;)}]{8,}|, ?["'](?!-)[^\s"']+["'])*"""
_IS_SET = r"(?!(?:none|null|true|false)\b)"
# In each pattern, the first group stays and the rest is the secret.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/?#]+(?=@)",
        r"""(://(?:(?!://)[^\s?"])*\?)[^\s"']*[^\s"'.,:;)]""",
        # An HTTP library's error may show a URL without its scheme and host.
        r"""([?&](?:[\w-]{0,32}signature|sig|token|key)=)[^\s&"']+""",
        r"""(\bcookie: )[^\s"';]+(?:; [^\s"';]+)*""",
        rf"""((?:{_NAMES})[\w-]{{0,32}}\\*["']?(?: ?[=:] ?)){_IS_SET}(?:{_VALUE})""",
        rf"((?<![\w-])--[\w-]{{0,32}}(?:{_NAMES})[\w-]{{0,32}}{_AFTER_FLAG})"
        rf"(?:{_VALUE}){_MORE_VALUES}",
        r"(\bbearer )[\w.~+/-]{8,}=*",
    )
]
_HINTS = (
    b"://",
    b"key",
    b"token",
    b"pass",
    b"secret",
    b"credential",
    b"auth",
    b"cookie",
    b"bearer",
    b"sig",
)
_FLAG, _SHORT_FLAG = re.compile(r"--[\w-]+"), re.compile(r"-[a-z]{1,3}")
_LONGEST_NAME = 256


def may_hold_secret(data: bytes) -> bool:
    """This is many times quicker than the patterns, and rules out nearly every message."""
    lowered = data.lower()
    return any(hint in lowered for hint in _HINTS)


def is_secret_name(name: str) -> bool:
    return len(name) <= _LONGEST_NAME and bool(_SECRET_NAME.search(name))


def owning_flags(items: Iterable[object]) -> Iterator[str]:
    """Read a list as a command line, and yield the flag whose value each item is, or else ""."""
    flag = ""
    for item in items:
        if isinstance(item, str) and (item.startswith("--") or _SHORT_FLAG.fullmatch(item)):
            flag = item if _FLAG.fullmatch(item) else ""
            yield ""
        else:
            yield flag


def redacted_text(text: str) -> str:
    if text.startswith("data:") or not any(mark in text.rstrip("=") for mark in ":= "):
        return text  # An image in base64 is long, and has each hint somewhere.
    if text.startswith(("{", "[")):
        try:
            value = json.loads(text)
            return text if (clean := _redacted_json(value)) == value else json.dumps(clean)
        except (ValueError, RecursionError):
            pass
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def _redacted_json(value: object, name: str = "") -> object:
    if value and value is not True and is_secret_name(name):
        return REDACTED
    if isinstance(value, dict):
        return {key: _redacted_json(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_redacted_json, value, owning_flags(value)))
    return redacted_text(value) if isinstance(value, str) else value
