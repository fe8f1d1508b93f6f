"""Constraints, compiled by llguidance. Every kind is first translated to its Lark dialect.

Start at `compiler.py`. A child process imports this package too, so this file stays light.
"""

from .lark import GrammarError
from .source import ANY_JSON, CHOICE_SEPARATOR, CLOSED, Kind

__all__ = ["ANY_JSON", "CHOICE_SEPARATOR", "CLOSED", "GrammarError", "Kind"]
