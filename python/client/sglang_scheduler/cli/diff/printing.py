"""`diff`'s findings as lines for a terminal, and as JSON."""

import dataclasses
import math
from typing import Any

import click

from sglang_scheduler.cli._terminal import one_line
from sglang_scheduler.cli.diff.verdict import (
    Comparison,
    RatedToken,
    Report,
    WorkerIdentity,
    mean_gap,
)
from sglang_scheduler.text import Tokenizer

FORMAT_VERSION = 1
_COLOURS = {"same": "green", "near-tie": "cyan", "drifts": "yellow", "diverges": "red"}
_PROMPT_CHARACTERS = 36


def describe(identity: WorkerIdentity) -> str:
    facts = ", ".join(filter(None, (identity.protocol, identity.model)))
    return one_line(f"{identity.target} ({facts})")


def gaps(comparison: Comparison) -> str:
    return f"max gap {comparison.max_gap:.2g}, mean {mean_gap([comparison]):.2g}"


def totals(report: Report) -> str:
    counts = ", ".join(f"{verdict}: {count}" for verdict, count in report.counts.items() if count)
    differing = sum(each.differs for each in report.comparisons)
    return (
        f"{differing} of {len(report.comparisons)} prompts differ ({counts}). "
        f"Max gap {report.max_gap:.2g}, mean {mean_gap(report.comparisons):.2g}, over "
        f"{report.token_count} tokens; the tolerance is {report.tolerance:g}."
    )


def print_comparison(comparison: Comparison, tokenizer: Tokenizer) -> None:
    """Print one prompt's verdict. Text goes through `repr`, so it cannot drive the terminal."""
    verdict = click.style(f"{comparison.verdict:8}", fg=_COLOURS[comparison.verdict])
    start = comparison.prompt[:_PROMPT_CHARACTERS]
    more = "..." * (start != comparison.prompt)
    click.echo(f"{verdict}  {comparison.name}: {gaps(comparison)}  {start!r}{more}")
    if split := comparison.divergence:
        for label, choice in (("A", split.a), ("B", split.b)):
            click.echo(f"{'':10}at token {split.position}, {label} {_choice(choice, tokenizer)}")


def _choice(token: RatedToken | None, tokenizer: Tokenizer) -> str:
    if token is None:
        return "has ended"
    return (
        f"chose {tokenizer.token_text(token.token_id)!r} (id {token.token_id}): "
        f"{token.logprob_a:.4f} on A, {token.logprob_b:.4f} on B"
    )


def to_dict(report: Report) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "a": _identity(report.a),
        "b": _identity(report.b),
        "tolerance": report.tolerance,
        "same": not report.differs,
        "max_gap": _finite(report.max_gap),
        "mean_gap": _finite(mean_gap(report.comparisons)),
        "prompts": [_comparison(each) for each in report.comparisons],
    }


def _identity(identity: WorkerIdentity) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(identity).items() if key != "label"}


def _comparison(each: Comparison) -> dict[str, Any]:
    split = each.divergence
    return {
        "name": each.name,
        "prompt": each.prompt,
        "prompt_ids": each.prompt_ids,
        "verdict": each.verdict,
        "max_gap": _finite(each.max_gap),
        "mean_gap": _finite(mean_gap([each])),
        "divergence": split
        and {"position": split.position, "a": _token(split.a), "b": _token(split.b)},
        "tokens": [_token(token) for token in each.tokens],
        "output_b": each.output_b,
    }


def _token(token: RatedToken | None) -> dict[str, Any] | None:
    if token is None:
        return None
    values = {"logprob_a": token.logprob_a, "logprob_b": token.logprob_b, "gap": token.gap}
    return {"token_id": token.token_id} | {key: _finite(value) for key, value in values.items()}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
