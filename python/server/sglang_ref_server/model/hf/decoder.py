"""The two halves of a transformers causal model: the layers, and the head that makes logits."""

import inspect
from typing import Any

import torch
from torch import Tensor

_CACHE_NAMES = ("cache", "cache_params")  # Most of transformers' older models say past_key_values.


class Decoder:
    """Calls a model's layers and its head apart, so that logits are made only where wanted."""

    def __init__(self, model: Any) -> None:
        self.model, self.layers = model, model.get_decoder()
        if isinstance(self.layers, torch.nn.Linear):  # Some call their head the decoder.
            self.layers = model.base_model
        if hasattr(self.layers, "lm_head"):  # A wrapper may hold a whole causal model.
            self.layers = self.layers.model
        self.device: torch.device = model.device
        self.vocab_size, self.hidden_size = model.get_input_embeddings().weight.shape
        arguments = inspect.signature(self.layers.forward).parameters
        self._cache_argument = next(filter(arguments.__contains__, _CACHE_NAMES), "past_key_values")
        self._output_type: Any = None
        self._plain_head: Any = None

    def run(self, cache: Any, inputs: dict[str, Any]) -> Tensor:
        """Extend the cache, and return the final hidden states, [spans, tokens, hidden]."""
        output = self.layers(use_cache=True, **inputs | {self._cache_argument: cache})
        self._output_type = type(output)
        hidden: Tensor = output[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = (self._plain_head or self._own_head)(hidden)
        return logits.float().contiguous()  # A head may cut its padding off, and leave gaps.

    def find_plain_head(self, hidden: Tensor) -> None:
        """From now on call the output layer directly, if the model does nothing around it.

        No values are compared, since a bias that changes nothing now may do so after an update.
        """
        if type(head := self.model.get_output_embeddings()) is not torch.nn.Linear:
            return
        seen: list[tuple[Tensor, list[object]]] = []  # A kept tensor's address is not used again.
        hook = head.register_forward_hook(
            lambda _, inputs, output: seen.append((output, [*map(_identity, (*inputs, output))]))
        )
        with hook, torch.inference_mode(False), torch.no_grad():  # Only there do versions count.
            before = _identity(hidden := hidden.clone())
            after = _identity(self._own_head(hidden))
        if [identities for _, identities in seen] == [[before, after]]:
            self._plain_head = head

    def _own_head(self, hidden: Tensor) -> Tensor:
        """Run the model's own head on stub layers, since heads scale or cap in many ways."""
        output = self._output_type(last_hidden_state=hidden[None])
        self.layers.forward = lambda *_, **__: output
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=self.device)
            logits: Tensor = self.model(input_ids=ids, use_cache=False).logits[0]
        finally:
            del self.layers.forward
        return logits


def _identity(tensor: Tensor) -> object:
    """Two views of a batch of one have the same identity, unless it was changed in between."""
    return tensor.data_ptr(), tensor.shape[-2:], tensor.stride()[-2:], tensor._version
