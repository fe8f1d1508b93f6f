"""The few operations that the model is written in. A device needs one implementation of them."""

from .interface import Attention, Embedding, Expert, Experts, KvCache, KvShape, Linear, Ops

__all__ = ["Attention", "Embedding", "Expert", "Experts", "KvCache", "KvShape", "Linear", "Ops"]
