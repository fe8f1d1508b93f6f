"""The codec of vLLM's own services, `vllm.Inference` and `vllm.Control`."""

from .servicer import services

__all__ = ["services"]
