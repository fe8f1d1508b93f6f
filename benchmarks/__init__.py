"""Speed and memory, each beside a peer. docs/internals/performance.md has the method."""
