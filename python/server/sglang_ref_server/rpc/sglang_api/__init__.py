"""The codec of `sglang.api.v1.SglangService`, which SGLang serves from 1.0 on."""

from .servicer import services

__all__ = ["services"]
