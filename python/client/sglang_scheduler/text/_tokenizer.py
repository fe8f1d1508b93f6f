"""A Hugging Face tokenizer.json, on either API of the `tokenizers` library."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import _escaping, _files, _turns
from sglang_scheduler.text._decoding import IncrementalDecoder, Spelling
from sglang_scheduler.text._sentence_settings import read_sentence_settings
from sglang_scheduler.text._settings import TokenizerSettings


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
        self._spec = _files.parse_json(files, _files.TOKENIZER)
        self._spec.update(padding=None, truncation=None)
        try:
            ids = _model_vocabulary(self._spec["model"]["vocab"])
            own = self._spec.get("added_tokens") or []
            all_ids = [*ids.values(), *{token["content"]: token["id"] for token in own}.values()]
            if odd := [i for i in all_ids if type(i) is not int]:
                raise ValueError(f"token ids must be integers, got {odd[0]!r}")
            next_id = max(all_ids) + 1
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{_files.TOKENIZER} has no valid vocabulary ({error!r})") from error

        settings = TokenizerSettings(files)
        settings.adjust_steps(self._spec)
        self._sentence = read_sentence_settings(partial(_files.parse_json, files))
        if self._sentence.lower_case:
            steps = filter(None, [{"type": "Lowercase"}, self._spec.get("normalizer")])
            self._spec["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
        added = self._spec["added_tokens"] = settings.added_tokens(own, ids, next_id)
        added_ids = {token["content"]: token["id"] for token in added}
        self.special_token_ids = frozenset(t["id"] for t in added if t.get("special"))
        self._added_ids = frozenset(added_ids.values())
        self._tokens = {i: token for vocab in (ids, added_ids) for token, i in vocab.items()}
        self.vocab_size = max(self._tokens) + 1
        self._bytes: dict[int, bytes] = {}

        self._named_tokens = settings.named_tokens
        self._templates = settings.chat_templates()
        self._response_template = settings.response_template
        self._splits_special_tokens = settings.splits_special_tokens
        self.eos_token_id, self.bos_token_id, self.pad_token_id = (
            None if token is None else added_ids.get(token, ids.get(token))
            for token in map(self._named_tokens.get, ("eos_token", "bos_token", "pad_token"))
        )

    def __getstate__(self) -> dict[str, Any]:
        """The library's encoder may not be picklable, so a copy builds its own."""
        return {name: value for name, value in vars(self).items() if not name.endswith("_encoder")}

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Tokenizer:
        """Load a folder, a tokenizer.json file or a hub name, from the hub's cache if there."""
        return cls._read(repr(os.fspath(source)), lambda: _files.read_source(source))

    @classmethod
    def from_archive(cls, archive: bytes) -> Tokenizer:
        """Load the ZIP archive that GetTokenizer sends, without touching the disk."""
        if not isinstance(archive, bytes | bytearray):
            raise TypeError(f"archive must be bytes, got {type(archive).__name__}")
        return cls._read("the server's archive", lambda: _files.read_archive(archive))

    @classmethod
    def _read(cls, source: str, read: Callable[[], Mapping[str, bytes]]) -> Tokenizer:
        try:
            return cls(source, read())
        except (OSError, ValueError) as error:
            raise TokenizerError(f"cannot load a tokenizer from {source}: {error}") from error

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of all of `text`, never padded or truncated."""
        str.encode(text)  # This names a wrong type or a lone surrogate better than the library.
        encoder = self._escaped_encoder if _escaping.MARK in text else self._encoder
        return list(encoder.encode(text, add_special_tokens=add_special_tokens).ids)

    def escape(self, text: str) -> str:
        """Mark the special tokens in untrusted text, so that `encode` spells them out.

        A special token of one character has no other spelling, and becomes U+FFFD.
        """
        str.encode(text)
        return self._escaper.escape(text)

    def _encode_prompt(self, text: str) -> list[int]:
        """Return the ids of a text prompt, which gets no BOS beside one of its own."""
        ids = self.encode(text)
        return ids[1:] if self._would_repeat_bos(text) and ids[1:2] == ids[:1] else ids

    def _would_repeat_bos(self, text: str) -> bool:
        bos = self._named_tokens.get("bos_token")
        return bool(bos and text.startswith(bos) and self.encode("a")[:1] == [self.bos_token_id])

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Return two texts as one sequence, and each token's segment."""
        str.encode(first + second)
        encoder = self._escaped_encoder if _escaping.MARK in first + second else self._encoder
        is_old = hasattr(encoder, "no_padding")  # From 1.0 on, a pair is one argument.
        encoding = encoder.encode(first, second) if is_old else encoder.encode((first, second))
        return list(encoding.ids), list(encoding.type_ids)

    def _encode_input(self, text: str) -> list[int]:
        """Return the ids of a text to embed or classify, as sentence-transformers makes them."""
        settings = self._sentence
        self._refuse_input_settings(*settings.unsupported)
        if settings.message_format is None:
            return self.encode(settings.prompt + text)
        turns = [("system", settings.prompt)] * bool(settings.prompt) + [("user", text)]
        is_flat = settings.message_format == "flat"
        messages = [
            {"role": role, "content": content if is_flat else [{"type": "text", "text": content}]}
            for role, content in turns
        ]
        variables = {"add_generation_prompt": False, **settings.template_variables}
        prompt = self.render_chat(messages, variables=variables)
        return self.encode(prompt, add_special_tokens=False)

    def _encode_input_pair(self, query: str, document: str) -> tuple[list[int], list[int]]:
        """Return the ids and segments of a pair to score, as sentence-transformers makes them."""
        settings = self._sentence
        as_chat = ["modality_config.message"] * bool(settings.message_format)
        self._refuse_input_settings(*settings.unsupported, *as_chat)
        return self.encode_pair(settings.prompt + query, document)

    def _refuse_input_settings(self, *keys: str) -> None:
        if keys:
            cause = f"sentence-transformers' {', '.join(keys):.200} is not supported; send ids"
            raise self._cannot("encode this model's inputs", cause)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, object] | None = None,
        chat_template: str | None = None,
        continue_final_message: bool | str = False,
    ) -> str:
        """Return the prompt for the assistant's next turn. Encode it without special tokens.

        The last two keywords are those of `ChatOptions`.
        """
        messages = [_turns.with_reasoning(m) if isinstance(m, Mapping) else m for m in messages]
        source = self._template_source(chat_template, has_tools=bool(tools))
        values = {"add_generation_prompt": not continue_final_message, "documents": None}
        render = partial(
            self._render, source, {**values, **self._named_tokens, **(variables or {})}
        )
        if not continue_final_message:
            return render(tools, messages)
        if (variables or {}).get("add_generation_prompt"):
            raise ValueError("continue_final_message cannot be combined with add_generation_prompt")
        field = continue_final_message if isinstance(continue_final_message, str) else "content"
        return _turns.render_open(partial(render, tools), messages, field)

    def _template_source(self, chat_template: str | None, *, has_tools: bool) -> str:
        """Return the Jinja text that a chat is rendered with."""
        if chat_template is None:
            source = (has_tools and self._templates.get("tool_use")) or self._templates.get(
                "default"
            )
        elif chat_template in self._templates or "{" in chat_template:
            source = self._templates.get(chat_template, chat_template)
        else:  # As a template, a mistyped name or a path would become the whole prompt.
            names = ", ".join(name for name, each in self._templates.items() if each) or "none"
            raise ValueError(
                f"chat_template must be Jinja text or the name of one of the model's templates "
                f"({names}), got {chat_template!r:.80}"
            )
        if not isinstance(source, str):
            raise self._cannot("chat", "it has no chat template")
        return source

    def _render(
        self, source: str, values: Mapping[str, object], tools: object, messages: object
    ) -> str:
        from sglang_scheduler.text._budget import LimitError
        from sglang_scheduler.text._sandbox import render
        from sglang_scheduler.text._template import compile_template

        try:
            template = compile_template(source)
        except Exception as error:
            if source not in self._templates.values():
                raise ValueError(f"chat_template is invalid: {error}") from error
            raise self._cannot("chat", f"its template is invalid: {error}") from error
        try:
            return render(template, {**values, "messages": messages, "tools": tools})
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
    def _escaper(self) -> _escaping.Escaper:
        return _escaping.Escaper(self._spec)

    @cached_property
    def _encoder(self) -> Any:
        return self._build(self._spec)

    @cached_property
    def _escaped_encoder(self) -> Any:
        return self._build(_escaping.dropping_marks(self._spec))

    def _build(self, spec: Mapping[str, Any]) -> Any:
        import tokenizers

        try:
            encoder: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            if self._splits_special_tokens:
                if not hasattr(encoder, "encode_special_tokens"):
                    raise ValueError("this release of tokenizers lacks split_special_tokens")
                encoder.encode_special_tokens = True
            # From 1.0 on, only a compiled tokenizer encodes.
            return encoder.compile() if hasattr(encoder, "compile") else encoder
        except Exception as error:  # Before 1.0 it raises plain Exception.
            # The position is in our copy of the JSON, and would mislead about the user's file.
            cause = str(error).partition(" at line 1 column ")[0]
            raise self._cannot("encode", f"{_files.TOKENIZER} is invalid: {cause}") from error

    def _cannot(self, action: str, cause: Exception | str) -> TokenizerError:
        return TokenizerError(f"the tokenizer from {self._source} cannot {action}: {cause}")


def _model_vocabulary(vocab: Any) -> dict[str, int]:
    if isinstance(vocab, dict):
        return vocab
    return {token: i for i, (token, _score) in enumerate(vocab)}  # Unigram keeps a list.
