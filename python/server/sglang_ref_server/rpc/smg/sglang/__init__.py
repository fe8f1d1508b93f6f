"""The codec of `sglang.grpc.scheduler.SglangScheduler`."""

from .servicer import service

__all__ = ["service"]
