"""Constraints, compiled by llguidance. Every kind is first translated to its Lark dialect.

Start at `compiler.py`. A child process imports this package too, so this file stays light.
"""

from .lark import GrammarError
from .source import CHOICE_SEPARATOR, CLOSED, Kind

__all__ = ["CHOICE_SEPARATOR", "CLOSED", "GrammarError", "Kind"]
