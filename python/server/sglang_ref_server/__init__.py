"""A reference server for SGLang's scheduler gRPC protocol. Run it as `sglang-ref-server`."""
