"""The docs' table of families."""

import re
import textwrap

import transformers

from tests.support.paths import ROOT
from tests.survey.trial import NOT_SHRUNK, REFUSED, SERVED, WRONG

PATH = ROOT / "docs/reference/families.md"
_HEAD = """\
# Model families

`make survey` writes this page. It builds a tiny random model of each causal architecture in
transformers {version}, serves it, and compares the answers with transformers' single pass. They
must have the same greedy tokens, and logprobs within 1e-3, in a batch, in chunks and from a warm
cache. Each name is the `model_type` of a `config.json`. [Models](../guides/models.md) has more.

| Listed | Shrunk | Served | Refused | Wrong |
|---|---|---|---|---|
| {listed} | {shrunk} | {served} ({share:.0%}) | {refused} | {wrong} |

A real checkpoint may have settings that the tiny one lacks, so the server
[probes each model](../guides/models.md#the-start-up-probe) when it starts.
"""
_NOT_SHRUNK = "These are untested: the survey cannot make a tiny one that transformers itself runs."


def named(outcomes, verdict):
    return sorted(kind for kind, outcome in outcomes.items() if outcome.verdict == verdict)


def render(outcomes):
    served, refused, wrong = (named(outcomes, each) for each in (SERVED, REFUSED, WRONG))
    shrunk = len(served + refused + wrong)
    counts = {"served": len(served), "refused": len(refused), "wrong": len(wrong)}
    counts |= {"listed": len(outcomes), "shrunk": shrunk, "share": len(served) / shrunk}
    own = [kind for kind in served if outcomes[kind].note == "own"]
    parts = [
        _HEAD.format(version=transformers.__version__, **counts),
        "## Served\n",
        _list("On our own forward pass:", own),
        _list("Through transformers:", [kind for kind in served if kind not in own]),
    ]
    for verdict, lead in ((REFUSED, ""), (WRONG, ""), (NOT_SHRUNK, f"{_NOT_SHRUNK}\n\n")):
        if rows := [_row(kind, outcomes[kind].note) for kind in named(outcomes, verdict)]:
            table = "\n".join(["| Family | Reason |", "|---|---|", *rows])
            parts.append(f"## {verdict.capitalize()}\n\n{lead}{table}\n")
    return "\n".join(parts)


def listed(text):
    """The verdict that a page gives each kind."""
    return {
        kind: section.partition("\n")[0].lower()
        for section in text.split("\n## ")[1:]
        for kind in re.findall(r"`([\w-]+)`(?:[,.]| \|)", section)
    }


def _list(lead, kinds):
    names = ", ".join(f"`{kind}`" for kind in kinds)
    return textwrap.fill(f"{lead} {names}.", 105, break_on_hyphens=False) + "\n"


def _row(kind, reason):
    plain = re.sub(r"[`|<>*\[\]]", "", reason)
    return f"| `{kind}` | {textwrap.shorten(plain, 200, placeholder=' …')} |"
