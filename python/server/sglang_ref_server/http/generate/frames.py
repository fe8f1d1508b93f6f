"""One sample's replies as JSON."""

import time
from collections import defaultdict
from typing import Any

from ...engine.events import Update
from ...worker.generation.framing import Reply
from ...worker.worker import Worker
from ..encoding import Encoded, GrowingList, encode
from .logprobs import LogprobWriter
from .meta_info import meta_info, routed_experts
from .requests import Generation


class FrameWriter:
    """Writes the frames of one sample, or its only reply. One thread uses it at a time.

    Frames repeat what earlier ones held, so it keeps every list encoded, and touches each token
    once. Incremental frames repeat only the prompt's logprobs and the hidden states.
    """

    def __init__(self, generation: Generation, worker: Worker, received_at: float) -> None:
        self._generation, self._worker, self._received_at = generation, worker, received_at
        self._deployment = worker.deployment
        self._last_update: Update | None = None
        self._logprobs: LogprobWriter | None = None
        self._text, self._ids = "", GrowingList()
        self._lists: defaultdict[str, GrowingList] = defaultdict(GrowingList)
        self._states: GrowingList | None = None
        self._fixed: dict[str, Any] = {}  # These keys of `meta_info` are the same in every frame.
        self._prompt_ids: Encoded | None = None

    def frame(self, reply: Reply, index: int | None) -> bytes:
        meta = meta_info(reply, self._worker, self._received_at)
        if self._last_update is None:
            self._begin(reply)
            meta["response_sent_to_client_ts"] = time.time()
        if reply.update is not self._last_update:  # A rule may repeat one.
            self._add(reply)
        self._last_update = reply.update
        if self._logprobs is not None:
            meta |= self._fixed
            meta |= {key: items.encoded() for key, items in self._lists.items()}
            meta["output_token_logprobs_length"] = reply.completion_tokens
        if self._states is not None:
            meta["hidden_states"] = self._states.encoded()
        frame: dict[str, Any] = {"text": self._text, "output_ids": self._ids.encoded()}
        frame["meta_info"] = meta | routed_experts(reply)
        if self._deployment.config.skip_tokenizer_init:
            del frame["text"]
        if self._prompt_ids is not None:
            frame["prompt_token_ids"] = self._prompt_ids
        if index is not None:
            frame["index"] = index
        return encode(frame)

    def _begin(self, reply: Reply) -> None:
        request = reply.update.request
        if self._generation.repeats_prompt:
            self._prompt_ids = Encoded(encode(request.prompt))
        if request.hidden_states:
            self._states = GrowingList()
        if request.logprobs is not None:
            form, tokenizer = self._generation.logprobs, self._deployment.tokenizer
            self._logprobs = LogprobWriter(request.logprobs, form, tokenizer)
            keys = self._logprobs.of_prompt(reply)
            self._fixed = {key: Encoded(encode(value)) for key, value in keys.items()}

    def _add(self, reply: Reply) -> None:
        if self._deployment.config.incremental_streaming_output:
            self._text, self._ids = "", GrowingList()
            self._lists.clear()
        self._text += reply.text
        self._ids.extend([token.token_id for token in reply.tokens])
        if self._logprobs is not None:
            for key, value in self._logprobs.of_output(reply).items():
                if isinstance(value, list):
                    self._lists[key].extend(value)
                else:  # It describes flat arrays, which are never streamed.
                    self._fixed[key] = value
        if self._states is not None:
            self._states.extend(self._hidden_states(reply.update))

    def _hidden_states(self, update: Update) -> list[Any]:
        """The first item is a list of the prompt's states, and each other is a single state."""
        width = self._deployment.capabilities.hidden_size
        states: list[Any] = [
            Encoded(encode(run[at : at + width].tolist()))
            for run in update.vectors
            for at in range(0, len(run), width)
        ]
        if self._last_update is None and states:
            length = len(update.request.prompt)
            return [states[:length], *states[length:]]
        return states
