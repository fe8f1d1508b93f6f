"""The codec of `vllm.grpc.engine.VllmEngine`."""

from .servicer import service

__all__ = ["service"]
