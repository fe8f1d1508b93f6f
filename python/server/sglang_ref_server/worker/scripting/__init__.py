"""What stands between the engine and a caller under test: the script, and the journal."""

from .interceptor import Interceptor
from .journal import CallInfo
from .rules import Script

__all__ = ["CallInfo", "Interceptor", "Script"]
