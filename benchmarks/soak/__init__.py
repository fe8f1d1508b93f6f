"""Two servers under long, hostile traffic. docs/internals/reliability.md lists its checks."""
