"""The codec of our own `Admin` service."""

from .servicer import services

__all__ = ["services"]
