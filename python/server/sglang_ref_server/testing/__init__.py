"""Real servers for tests, which misbehave on request. Start one with `Server()`."""

from sglang_scheduler import Call, Rule

from ._process import StartError
from ._server import Server, Worker

__all__ = ["Call", "Rule", "Server", "StartError", "Worker"]
