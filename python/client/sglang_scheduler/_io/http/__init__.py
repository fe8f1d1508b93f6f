"""HTTP beneath the connections, in the shape of a gRPC channel. Only an HTTP target loads it."""
