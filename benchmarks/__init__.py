"""Speed and memory, each beside a peer. docs/internals/performance.md has the method."""

import os

# Every server here is on loopback, for which gRPC's bare channels would still obey https_proxy.
os.environ["no_grpc_proxy"] = "127.0.0.1,localhost"  # noqa: SIM112
