"""The codec of `sglang.grpc.scheduler.SglangScheduler`."""

from .servicer import services

__all__ = ["services"]
