"""What stands between the engine and a caller under test: the script, and the journal."""

from .journal import Arrival
from .script import Script
from .stage import Stage

__all__ = ["Arrival", "Script", "Stage"]
