"""Surveys every causal architecture of the installed transformers, and writes the docs' table."""

import argparse
import os

from tests.survey import page, trial

parser = argparse.ArgumentParser(prog="python -m tests.survey", description=__doc__)
parser.add_argument("kinds", nargs="*", help="try only these model types, and write no page")
parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
parser.add_argument("--trace", action="store_true", help="show where each failure arose")
arguments = parser.parse_args()

outcomes = {}
for kind, outcome in trial.survey(arguments.kinds or trial.KINDS, arguments.jobs):
    outcomes[kind] = outcome
    print(f"{kind}: {outcome.verdict}: {outcome.note}", flush=True)
    if arguments.trace:
        print(outcome.trace, end="", flush=True)
if not arguments.kinds:
    page.PATH.write_text(page.render(outcomes))
raise SystemExit(any(outcome.verdict == trial.WRONG for outcome in outcomes.values()))
