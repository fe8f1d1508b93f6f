"""Which codec speaks each protocol."""

from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.dialects import VLLM_SERVICE, Dialect


def codec_for(dialect: Dialect) -> Codec:
    """Only now are the stubs imported."""
    if dialect.service == VLLM_SERVICE:
        from sglang_scheduler._wire.smg.vllm import VllmCodec

        return VllmCodec(dialect)
    from sglang_scheduler._wire.smg.sglang import SglangCodec

    return SglangCodec(dialect)
