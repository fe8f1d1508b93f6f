"""The codec of our own `Admin` service."""

from .servicer import service

__all__ = ["service"]
