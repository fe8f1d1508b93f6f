"""A check that click's ranges lack: they let NaN and an open-ended infinity through."""

import math

import click


def finite(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value
