"""Compares the public surface with its snapshot. As a program, adds new facts to the snapshot."""

import argparse
import sys
from pathlib import Path

from tests.release.api import flag_facts, go_facts, proto_facts, python_facts

FOLDER = Path(__file__).parent
SURFACES = {
    "flags": flag_facts.facts,
    "go": go_facts.facts,
    "protos": proto_facts.facts,
    "python": python_facts.facts,
}
BREAK = "This is a breaking change. These facts no longer hold:"
ADDITION = "The public surface has grown. If that is meant, run `make api-snapshot`:"


def recorded(path):
    return set(path.read_text(encoding="utf-8").splitlines()) if path.exists() else set()


def complaint(before, now):
    """Empty if nothing has changed."""
    lost = [f"- {fact}" for fact in sorted(before - now)]
    gained = [f"+ {fact}" for fact in sorted(now - before)]
    if lost:
        return "\n".join([BREAK, *lost, *gained])
    return "\n".join([ADDITION, *gained]) if gained else ""


def main(arguments=None, folder=FOLDER, surfaces=SURFACES):
    parser = argparse.ArgumentParser(description="Add new facts to the snapshot.")
    parser.add_argument("--force", action="store_true", help="also drop facts, accepting a break")
    force = parser.parse_args(arguments).force
    current = {folder / f"{name}.txt": set(facts()) for name, facts in surfaces.items()}
    broken = [path for path, now in current.items() if recorded(path) - now]
    if broken and not force:
        report = [complaint(recorded(path), current[path]) for path in broken]
        sys.exit("\n".join([*report, "Nothing was written. ARGS=--force accepts the break."]))
    for path, now in current.items():
        path.write_text("".join(f"{fact}\n" for fact in sorted(now)), encoding="utf-8")


if __name__ == "__main__":
    main()
