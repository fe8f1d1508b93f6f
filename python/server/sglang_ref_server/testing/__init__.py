"""Real servers for tests, which misbehave on request. docs/guides/testing.md is the manual."""

from sglang_scheduler import Call, Rule

from ._process import StartError
from ._server import Server, Worker

__all__ = ["Call", "Rule", "Server", "StartError", "Worker"]
