"""Rewrites a JSON Schema as a plain one for llguidance, whose every value fits the original.

`reading.py` makes terms of it, `shapes.py` multiplies those out into cases, and `writing.py` writes
the cases that have a value. `preparing.py` runs the three.
"""

from . import engines
from .preparing import prepare
from .references import subschemas
from .terms import SchemaError
from .work import TooMuchWork, accounted, spend

__all__ = ["SchemaError", "TooMuchWork", "accounted", "engines", "prepare", "spend", "subschemas"]
