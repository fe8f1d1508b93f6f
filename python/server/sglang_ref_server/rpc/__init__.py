"""The gRPC side: a listener, the bridge to the engine, and one codec per protocol."""
