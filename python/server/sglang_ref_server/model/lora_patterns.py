"""Refuses an adapter whose regexes are too slow to match inside the server.

A caller's regex can take years, and Python neither interrupts a match nor lets another thread run
beside it. So a short-lived process tries them first.
"""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Mapping
from typing import Any

from ..backend import InputError
from ..cancellation import on_cancel

_MOST_SECONDS = 1  # This is the processor's time for one pattern on all layers.
# Each key's patterns are matched in this form by `lora_settings`, which also reports bad ones.
_FORMS = {
    "rank_pattern": r"^(.*\.)?(%s)$",
    "alpha_pattern": r"^(.*\.)?(%s)$",
    "layers_pattern": r"(?:^|\.)%s\.(?P<number>\d+)\.",
    "target_modules": "%s",
    "exclude_modules": "%s",
}
_PROGRAM = """
import json, re, signal, sys
seconds, is_whole, patterns, layers = json.load(sys.stdin)
for pattern in patterns:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        compiled = re.compile(pattern)
    except Exception:
        continue
    for layer in layers:
        (compiled.fullmatch if is_whole else compiled.search)(layer)
"""


def check_patterns(settings: Mapping[str, Any], layers: Collection[str]) -> None:
    for key, form in _FORMS.items():
        given, is_whole = settings.get(key), key.endswith("_modules")
        if isinstance(given, str):
            given = [given]
        elif is_whole or not isinstance(given, list | dict):  # A list of modules has plain names.
            continue
        patterns = [form % (each,) for each in given if not re.fullmatch(r"[\w.-]*", str(each))]
        if patterns and not _is_quick([_MOST_SECONDS, is_whole, patterns, [*layers]]):
            problem = f"{key} has a pattern that takes over {_MOST_SECONDS} s to match"
            raise InputError(f"adapter_config.json: {problem}")


def _is_quick(task: object) -> bool:
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process,
        on_cancel(process.kill),
    ):
        process.communicate(json.dumps(task).encode())
    return process.returncode >= 0
