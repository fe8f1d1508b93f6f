"""What stands between the engine and a caller under test: the script, and the journal."""

from .interceptor import Stage
from .journal import Arrival
from .rules import Script

__all__ = ["Arrival", "Script", "Stage"]
