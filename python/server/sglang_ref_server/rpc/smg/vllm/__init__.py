"""The codec of `vllm.grpc.engine.VllmEngine`."""

from .servicer import services

__all__ = ["services"]
