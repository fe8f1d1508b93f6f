"""A Hugging Face tokenizer.json, on either API of the `tokenizers` library."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import _files
from sglang_scheduler.text._decoding import IncrementalDecoder, Spelling

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "image", "boi", "eoi")


class Tokenizer:
    """Turns text into token ids and back. Make one with `load` or `from_archive`.

    Threads may share it. The encoder is built on first use, so one that only decodes loads fast.
    """

    vocab_size: int
    """One more than the highest id. A model's vocabulary is often padded beyond it."""
    special_token_ids: frozenset[int]
    """The ids that `skip_special_tokens` leaves out."""
    eos_token_id: int | None
    bos_token_id: int | None
    pad_token_id: int | None

    def __init__(self, source: str, files: Mapping[str, bytes]) -> None:
        if _files.TOKENIZER not in files:
            raise ValueError(f"it has no {_files.TOKENIZER}")
        self._source = source
        self._spec = _parse_json(files, _files.TOKENIZER)
        self._spec.update(padding=None, truncation=None)
        try:
            ids = _model_vocabulary(self._spec["model"]["vocab"])
            added = self._spec.get("added_tokens") or []
            added_ids = {token["content"]: token["id"] for token in added}
            self.special_token_ids = frozenset(t["id"] for t in added if t.get("special"))
            self._added_ids = frozenset(added_ids.values())
            self._tokens = {i: token for vocab in (ids, added_ids) for token, i in vocab.items()}
            if odd := [i for i in self._tokens if type(i) is not int]:
                raise ValueError(f"token ids must be integers, got {odd[0]!r}")
            self.vocab_size = max(self._tokens) + 1
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{_files.TOKENIZER} has no valid vocabulary ({error!r})") from error
        self._bytes: dict[int, bytes] = {}

        configs = [_parse_json(files, name) for name in (_files.CONFIG, _files.SPECIAL_TOKENS)]
        named = {f"{role}_token": _named_token(configs, role) for role in _ROLES}
        self._named_tokens = {name: token for name, token in named.items() if token is not None}
        self._templates = _chat_templates(files, configs[0])
        self.eos_token_id, self.bos_token_id, self.pad_token_id = (
            None if token is None else added_ids.get(token, ids.get(token))
            for token in (_named_token(configs, role) for role in ("eos", "bos", "pad"))
        )

    def __getstate__(self) -> dict[str, Any]:
        """The library's encoder may not be picklable, so a copy builds its own."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Tokenizer:
        """Load a folder, a tokenizer.json file or a hub name, from the hub's cache if there."""
        return cls._read(repr(os.fspath(source)), lambda: _files.read_source(source))

    @classmethod
    def from_archive(cls, archive: bytes) -> Tokenizer:
        """Load the ZIP archive that GetTokenizer sends, without touching the disk."""
        return cls._read("the server's archive", lambda: _files.read_archive(archive))

    @classmethod
    def _read(cls, source: str, read: Callable[[], Mapping[str, bytes]]) -> Tokenizer:
        try:
            return cls(source, read())
        except (OSError, ValueError) as error:
            raise TokenizerError(f"cannot load a tokenizer from {source}: {error}") from error

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of all of `text`, never padded or truncated."""
        text.encode()  # This names a lone surrogate, which the library reports as a wrong type.
        return list(self._encoder.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Return two texts as one sequence, and each token's segment."""
        (first + second).encode()
        encoder = self._encoder
        is_old = hasattr(encoder, "no_padding")  # From 1.0 on, a pair is one argument.
        encoding = encoder.encode(first, second) if is_old else encoder.encode((first, second))
        return list(encoding.ids), list(encoding.type_ids)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """Return the prompt for the assistant's next turn. Encode it without special tokens."""
        from sglang_scheduler.text._budget import LimitError
        from sglang_scheduler.text._sandbox import render
        from sglang_scheduler.text._template import compile_template

        source = (tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not isinstance(source, str):
            raise self._cannot("chat", "it has no chat template")
        try:
            template = compile_template(source)
        except Exception as error:
            raise self._cannot("chat", f"its template is invalid: {error}") from error
        values = {"add_generation_prompt": True, "documents": None, **self._named_tokens}
        try:
            return render(
                template, {**values, **(variables or {}), "messages": messages, "tools": tools}
            )
        except LimitError as error:
            raise self._cannot("chat", f"its template {error}") from None
        except Exception as error:  # A template can raise whatever Python can.
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Decode a whole text. Use `decoder` for a continuation, whose leading space matters."""
        skipped = self.special_token_ids if skip_special_tokens else ()
        data = b"".join(self.token_bytes(i) for i in map(int, ids) if i not in skipped)
        return data.removeprefix(self._spelling.padding).decode(errors="replace")

    def decoder(
        self, *, skip_special_tokens: bool = True, after: Sequence[int] = ()
    ) -> IncrementalDecoder:
        """Start decoding a continuation, a token at a time.

        `after` is the prompt's ids. A character that they begin comes whole with its last token.
        """
        _ = self._spelling  # An unknown decoder fails here, not in the middle of a stream.
        skipped = self.special_token_ids if skip_special_tokens else ()
        return IncrementalDecoder(self.token_bytes, skipped, after=after)

    def token_text(self, token_id: int) -> str:
        """Return one token as text. Part of a character shows as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token adds to a text: none for an id the tokenizer lacks."""
        data = self._bytes.get(token_id)
        if data is None:
            if (token := self._tokens.get(token_id)) is None:
                return b""
            data = self._spelling.spell(token, added=token_id in self._added_ids)
            self._bytes[token_id] = data
        return data

    @cached_property
    def _spelling(self) -> Spelling:
        try:
            return Spelling(self._spec.get("decoder"))
        except ValueError as error:
            raise self._cannot("decode", error) from error

    @cached_property
    def _encoder(self) -> Any:
        import tokenizers

        try:
            encoder: Any = tokenizers.Tokenizer.from_str(json.dumps(self._spec))
            # From 1.0 on, only a compiled tokenizer encodes.
            return encoder.compile() if hasattr(encoder, "compile") else encoder
        except Exception as error:  # Before 1.0 it raises plain Exception.
            # The position is in our copy of the JSON, and would mislead about the user's file.
            cause = str(error).partition(" at line 1 column ")[0]
            raise self._cannot("encode", f"{_files.TOKENIZER} is invalid: {cause}") from error

    def _cannot(self, action: str, cause: Exception | str) -> TokenizerError:
        return TokenizerError(f"the tokenizer from {self._source} cannot {action}: {cause}")


def _parse_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """An absent file reads as empty. Given bytes, `json` copes with a BOM and with UTF-16."""
    try:
        value = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object, not {type(value).__name__}")
    return value


def _chat_templates(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    if _files.TEMPLATE in files:
        return {"default": files[_files.TEMPLATE].decode("utf-8-sig", errors="replace")}
    found = config.get("chat_template") or _parse_json(files, _files.TEMPLATE_JSON).get(
        "chat_template"
    )
    if isinstance(found, list):
        return {
            str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)
        }
    return found if isinstance(found, dict) else {"default": found}


def _model_vocabulary(vocab: Any) -> dict[str, int]:
    if isinstance(vocab, dict):
        return vocab
    return {token: i for i, (token, _score) in enumerate(vocab)}  # Unigram keeps a list.


def _named_token(configs: Iterable[Mapping[str, Any]], role: str) -> str | None:
    for config in configs:
        match config.get(f"{role}_token"):
            case str(token) | {"content": str(token)}:
                return token
    return None
