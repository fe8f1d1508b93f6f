"""The facts about a server's model that decide whether an input is safe to send."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from grpc import StatusCode

from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._input.request import Request
from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler._wire.status import NOT_REACHED, means_no_such_rpc
from sglang_scheduler.errors import ContextLengthError, ProtocolError, ServerError, UnsupportedError
from sglang_scheduler.info import ModelInfo
from sglang_scheduler.text import _files, _hub
from sglang_scheduler.types import Prompt

_CONFIG = "config.json"
_MAX_CONFIG_BYTES = 16 << 20
# A model with several parts keeps its language model's settings under one of these keys.
_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_OUTPUT_ROOM = 7  # SGLang's longest prompt is this much shorter than its context.


class OutsideVocabularyError(ServerError, ValueError):
    """It is both kinds of error, so a caller need not know whether we or the server check ids."""


@dataclass(frozen=True, slots=True)
class ServedModel:
    """Checks inputs against what is known of a model. What is None is not checked."""

    vocab_size: int | None = None
    info: ModelInfo | None = None
    is_settled: bool = True
    """It is false after a failure that may pass, so that the next input asks the server again."""

    @property
    def longest_prompt(self) -> int:
        """It is 0 if the server does not tell."""
        return self.info.max_req_input_len if self.info else 0

    def check_generation(self, dialect: Dialect, request: Request, prompt: Prompt) -> None:
        if self.longest_prompt:  # Every engine tells it. A mock may leave is_generation unset too.
            self._check_task(dialect, "generate", generates=True)
        # A model's placeholder for an image may lie beyond its vocabulary.
        if not (request.images or "mm_inputs" in (request.request_fields or ())):
            self._check_ids("prompt", () if isinstance(prompt, str) else prompt)
        self._check_ids("logit_bias", request.logit_bias or ())
        self._check_ids("stop_token_ids", request.stop_token_ids)
        self._check_ids("token_ids_logprob", request.token_ids_logprob)
        if self.vocab_size and request.top_logprobs > self.vocab_size:
            raise self._outside(f"top_logprobs is {request.top_logprobs}")

    def check_embedding(self, dialect: Dialect, prompt: Prompt) -> None:
        self._check_task(dialect, "embed", generates=False)
        ids = () if isinstance(prompt, str) else prompt
        self._check_ids("inputs", ids)
        limit = self.longest_prompt + _OUTPUT_ROOM
        if dialect.is_unguarded and self.longest_prompt and len(ids) > limit:
            message = f"the input has {len(ids)} tokens, but the limit is {limit}"
            raise ContextLengthError(StatusCode.INVALID_ARGUMENT, message, len(ids), limit)

    def _check_task(self, dialect: Dialect, method: str, *, generates: bool) -> None:
        info = self.info
        if dialect.is_unguarded and info and info.model_path and info.is_generation != generates:
            kind = "a generating" if info.is_generation else "an embedding"
            raise dialect.refusal(f"{method} on {info.model_path}, which is {kind} model")

    def _check_ids(self, name: str, ids: Collection[int]) -> None:
        if self.vocab_size and ids and (highest := max(ids)) >= self.vocab_size:
            raise self._outside(f"{name} has the token id {highest}")

    def _outside(self, fault: str) -> OutsideVocabularyError:
        message = f"{fault}, but the model's vocabulary has {self.vocab_size} tokens"
        return OutsideVocabularyError(StatusCode.INVALID_ARGUMENT, message)


def learn(codec: Codec, stated_size: int | None, known: ServedModel | None) -> Routine[ServedModel]:
    """Ask the server. Its config.json is not sought again while it describes the same model."""
    try:
        info: ModelInfo = yield codec.model_info()
    except (ServerError, ProtocolError, UnsupportedError) as error:
        _raise_if_out_of_reach(error)
        if means_no_such_rpc(error):
            return ServedModel(stated_size)
        return replace(known or ServedModel(stated_size), is_settled=False)
    if size := stated_size or info.vocab_size:
        return ServedModel(size, info)
    if known is not None and known.info == info:
        return ServedModel(known.vocab_size, info)
    size = _size_in((yield partial(_config_on_this_machine, info)))
    # The archive holds the tokenizer's folder, which may be that of another model.
    if size is None and info.model_path and info.tokenizer_path in ("", info.model_path):
        try:
            size = yield partial(_size_in_archive, (yield codec.tokenizer_archive()), info)
        except (ServerError, ProtocolError, UnsupportedError) as error:
            _raise_if_out_of_reach(error)
    return ServedModel(size, info)


def _raise_if_out_of_reach(error: Exception) -> None:
    if isinstance(error, ServerError) and error.code in NOT_REACHED:
        raise error


def labels_on_this_machine(info: ModelInfo) -> dict[int, str]:
    """Return nothing if the model's config is not here."""
    if not (config := _config_on_this_machine(info)):
        return {}
    named = config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"})  # transformers omits its default.
    try:
        return {int(index): str(label) for index, label in named.items()}
    except (AttributeError, ValueError):
        return {}


def _config_on_this_machine(info: ModelInfo) -> Mapping[str, Any]:
    """Look in the model's folder or the hub's cache. The hub itself is never asked."""
    name = info.model_path
    try:
        folder = Path(name) if os.path.isabs(name) else name and _hub.cached(name, "main")
        if not folder or not (folder / _CONFIG).is_file():
            return {}
        with (folder / _CONFIG).open("rb") as file:
            return _config_in({_CONFIG: file.read(_MAX_CONFIG_BYTES)}, info)
    except (OSError, ValueError):
        return {}


def _size_in_archive(archive: bytes, info: ModelInfo) -> int | None:
    try:
        return _size_in(_config_in(_files.read_archive(archive, [_CONFIG]), info))
    except ValueError:
        return None


def _config_in(files: Mapping[str, bytes], info: ModelInfo) -> Mapping[str, Any]:
    config: Mapping[str, Any] = _files.parse_json(files, _CONFIG)
    if info.model_type and config.get("model_type") != info.model_type:
        return {}  # The server's path names another model on this machine.
    return config


def _size_in(config: Mapping[str, Any]) -> int | None:
    for part in _TEXT_PARTS:
        if isinstance(config.get(part), dict):
            config = config[part]
    size = config.get("vocab_size")
    return size if type(size) is int and size > 0 else None
