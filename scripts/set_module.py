"""Moves the Go modules to a fork's own path. `make set-module MODULE=host/path` runs this.

MODULE is the path of the repository, so the main module becomes MODULE/bindings/golang. The move is
made in a copy, and the checkout is written only once all of it has worked.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Go finds a module in the folder that the end of its path names.
FOLDER = "bindings/golang"
HOST = re.compile(r"[a-z0-9][a-z0-9-]*(\.[a-z0-9][a-z0-9-]*)+")
ELEMENT = re.compile(r"[\w~]([\w.~-]*[\w~-])?", re.ASCII)
# Go gives these a meaning of their own, which would keep other projects from importing the code.
RESERVED = ("internal", "vendor")


class MoveError(Exception):
    """The move cannot be made, and nothing has changed."""


def module_path(repository: str) -> str:
    """Returns the main module's path. A repository that ends in its folder already is that path."""
    host, *elements = repository.split("/")
    if not HOST.fullmatch(host):
        raise MoveError(
            "MODULE must start with a lower-case host name and have no scheme, user or port, "
            f"as in MODULE=git.example.org/team/fork; got {repository!r}"
        )
    for element in elements:
        if element in RESERVED or not ELEMENT.fullmatch(element):
            raise MoveError(f"MODULE cannot have {element!r} between its slashes: {repository!r}")
    return f"{repository.removesuffix(f'/{FOLDER}')}/{FOLDER}"


def run(folder: Path, *command: str | Path, **variables: str) -> str:
    try:
        done = subprocess.run(
            command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
        )
    except OSError as error:
        raise MoveError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise MoveError(f"{Path(command[0]).name} failed:\n{done.stderr.strip()}")
    return done.stdout


def source_files() -> list[Path]:
    """Lists the files that git does not ignore, whether or not they are committed."""
    listing = run(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = sorted({Path(name) for name in listing.split("\0") if name})
    return [name for name in names if (ROOT / name).is_file() and not (ROOT / name).is_symlink()]


def move(stage: Path, names: list[Path], old: str, new: str) -> None:
    """Rewrites the copy of the repository in `stage`."""
    mention = re.compile(rb"(?<![\w.-])" + re.escape(old.encode()) + rb"(?![\w-])")
    for name in names:
        path = stage / name
        content = path.read_bytes()
        # A binary file may store the path's length too, so only its generator can change it.
        if b"\0" in content or not mention.search(content):
            continue
        path.write_bytes(mention.sub(new.encode(), content))
        # Imports and requirements are sorted by path, so their order may change.
        if name.suffix == ".go":
            run(stage, "gofmt", "-w", name)
        elif name.name == "go.mod":
            run(stage, "go", "mod", "edit", "-fmt", name)
    cache = Path(os.environ.get("COMPILE_CACHE") or ROOT / "build" / "generators").absolute()
    run(stage, stage / "compile.sh", COMPILE_CACHE=str(cache))


def write(contents: dict[Path, bytes]) -> None:
    """Writes all the files, or puts back those that it has written."""
    before: dict[Path, bytes] = {}
    try:
        for path, content in contents.items():
            before[path] = path.read_bytes()
            path.write_bytes(content)
    except BaseException:
        for path, content in before.items():
            if path.read_bytes() != content:
                path.write_bytes(content)
        raise


def set_module(repository: str) -> str:
    """Returns what to tell the user."""
    new = module_path(repository)
    old = json.loads(run(ROOT / FOLDER, "go", "mod", "edit", "-json"))["Module"]["Path"]
    if new == old:
        return f"The module is {new} already."
    names = source_files()
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        # Go has further rules for a path, such as the names that Windows reserves.
        run(stage, "go", "mod", "init", new)
        (stage / "go.mod").unlink()
        for name in names:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, stage / name)
        move(stage, names, old, new)
        moved = {ROOT / name: (stage / name).read_bytes() for name in names}
    changed = {path: content for path, content in moved.items() if content != path.read_bytes()}
    write(changed)
    return f"Moved {old} to {new} in {len(changed)} files."


if __name__ == "__main__":
    try:
        print(set_module(os.environ.get("MODULE", "")))
    except (MoveError, OSError) as error:
        sys.exit(f"set-module: {error}\nNothing was changed.")
