"""Constraints, compiled by llguidance. Every kind is first translated to its Lark dialect."""

from .compiler import Compiler, Kind
from .lark import GrammarError

__all__ = ["Compiler", "GrammarError", "Kind"]
