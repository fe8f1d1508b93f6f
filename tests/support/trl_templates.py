"""Public chat templates, read from the trl wheel. A test that uses them is marked `interop`."""

import json
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

from sglang_ref_server.checkpoint.tiny import tokenizer
from tests.support.installing import UV, run

PIN = "trl==1.20.0"
_MARKER = re.compile(r"<\|[\w:]+\|>|<｜[^<>｜]+｜>")


@cache
def _read_wheel():
    with tempfile.TemporaryDirectory() as folder:
        flags = "--quiet", "--no-deps", "--python", sys.executable, "--target", folder
        run(UV, "pip", "install", *flags, PIN)
        paths = sorted(Path(folder, "trl", "chat_templates").glob("*.jinja"))
        return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def templates(*, training=False):
    """Each template's source by name, and if asked trl's variants, whose names end in _training."""
    sources = _read_wheel().items()
    return {name: text for name, text in sources if training or not name.endswith("_training")}


def write_folder(name, folder, *, special_tokens=None, **settings):
    """Writes tiny's byte tokenizer with that template, and returns `folder`.

    The wheel has no vocabularies. So `special_tokens` are by default the template's words that look
    like <|these|>. `settings` go into tokenizer_config.json, where BOS is <s> and EOS is </s>.
    """
    source = _read_wheel()[name]
    if special_tokens is None:
        special_tokens = sorted(set(_MARKER.findall(source)))
    files = tokenizer.files()
    config = json.loads(files["tokenizer_config.json"]) | {
        "chat_template": source,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "additional_special_tokens": list(special_tokens),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in (files | {"tokenizer_config.json": json.dumps(config | settings)}).items():
        (folder / file).write_text(text, encoding="utf-8")
    return folder
