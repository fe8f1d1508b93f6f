"""A check that click's ranges lack: they let NaN and an open-ended infinity through."""

import math

import click


def finite(_: click.Context, __: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value
