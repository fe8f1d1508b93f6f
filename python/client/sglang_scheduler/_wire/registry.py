"""Which codec speaks to each service, and which control steers each engine.

A codec is imported only when a server needs it, because its stubs take a while to load.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.dialects import (
    RC0,
    SGLANG_HTTP,
    SGLANG_HTTP_SERVICE,
    SGLANG_NATIVE,
    SGLANG_NATIVE_SERVICE,
    SGLANG_SERVICE,
    VLLM_NATIVE,
    VLLM_NATIVE_SERVICE,
    VLLM_SERVICE,
    Dialect,
)

if TYPE_CHECKING:
    from sglang_scheduler._wire.control import Control


def codec_for(dialect: Dialect) -> Codec:
    return CODECS[dialect.service](dialect)


def _sglang(dialect: Dialect) -> Codec:
    if dialect is RC0:  # It has the service's name, but other messages.
        from sglang_scheduler._wire.smg.sglang_rc0 import Rc0Codec

        return Rc0Codec(dialect)
    from sglang_scheduler._wire.smg.sglang import SglangCodec

    return SglangCodec(dialect)


def _vllm(dialect: Dialect) -> Codec:
    from sglang_scheduler._wire.smg.vllm import VllmCodec

    return VllmCodec(dialect)


def _sglang_native(dialect: Dialect) -> Codec:
    from sglang_scheduler._wire.native.sglang import SglangCodec

    return SglangCodec(dialect)


def _vllm_native(dialect: Dialect) -> Codec:
    from sglang_scheduler._wire.native.vllm import VllmCodec

    return VllmCodec(dialect)


def _sglang_http(dialect: Dialect) -> Codec:
    from sglang_scheduler._wire.http.sglang import HttpCodec

    return HttpCodec(dialect)


CODECS: Mapping[str, Callable[[Dialect], Codec]] = {
    SGLANG_SERVICE: _sglang,
    VLLM_SERVICE: _vllm,
    SGLANG_NATIVE_SERVICE: _sglang_native,
    VLLM_NATIVE_SERVICE: _vllm_native,
    SGLANG_HTTP_SERVICE: _sglang_http,
}


def _http_control() -> Control:
    from sglang_scheduler._wire.http.control import HttpControl

    return HttpControl()


def _sglang_native_control() -> Control:
    from sglang_scheduler._wire.native.sglang_control import NativeControl

    return NativeControl()


def _vllm_native_control() -> Control:
    from sglang_scheduler._wire.native.vllm_control import VllmControl

    return VllmControl()


CONTROLS: Mapping[str, Callable[[], Control]] = {
    SGLANG_HTTP.name: _http_control,
    SGLANG_NATIVE.name: _sglang_native_control,
    VLLM_NATIVE.name: _vllm_native_control,
}
