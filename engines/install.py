"""Puts a release under build/engines, and a model in the hub's cache."""

import fcntl
import hashlib
import inspect
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from .launch import program
from .processes import PYTHON_VERSION, UV, EngineError, run
from .releases import Release

FOLDER = Path(__file__).parents[1] / "build" / "engines"
REQUIREMENTS = Path(__file__).parent / "requirements"

_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


def install(release: Release) -> Path:
    """Return the release's folder, installing it unless that was finished from the same recipe."""
    home = FOLDER / release.name
    finished, recipe = home / "finished", _recipe(release)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{release.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if finished.exists() and finished.read_text() == recipe:
            return home
        print(f"Installing {release.name} in {home}", file=sys.stderr)
        finished.unlink(missing_ok=True)
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        log, pins = home / "install.log", REQUIREMENTS / f"{release.name}.txt"
        run(*UV, "venv", "--no-project", "--python", PYTHON_VERSION, home / "venv", log=log)
        python = program(home, "python")
        run(*UV, "pip", "install", "--python", python, "--no-deps", "-r", pins, log=log)
        if release.build:
            release.build(home)
        finished.write_text(recipe)
    return home


def _recipe(release: Release) -> str:
    text = _pins(f"{release.name}.txt")
    if release.build:
        text += Path(inspect.getfile(release.build)).read_text()
    return hashlib.sha256(text.encode()).hexdigest()


def _pins(name: str) -> str:
    lines = (REQUIREMENTS / name).read_text().splitlines(keepends=True)
    return "".join(_pins(line[3:].strip()) if line.startswith("-r ") else line for line in lines)


def fetch_model(model: str) -> Path:
    """Return a model's folder. The engines run offline, so they cannot fetch it themselves."""
    if Path(model).is_dir():
        return Path(model).absolute()
    try:
        # A cached snapshot may hold only the tokenizer. Without a network, this still returns it.
        return Path(snapshot_download(model, allow_patterns=_MODEL_FILES))
    except (OSError, ValueError) as error:
        raise EngineError(f"the model {model} is no folder, and the hub says: {error}") from None
