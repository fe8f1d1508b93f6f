"""What the files beside tokenizer.json add to it, read as transformers reads them."""

from collections.abc import Iterator, Mapping
from typing import Any

from sglang_scheduler.text import _files

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_DECODER = "added_tokens_decoder"
_FLAGS = ("single_word", "lstrip", "rstrip")
# These classes take tokenizer.json as it is. The others rebuild parts of it from their settings.
_PLAIN_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_BERT_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}

Token = dict[str, Any]  # This is an entry of tokenizer.json's added_tokens.


class TokenizerSettings:
    """tokenizer_config.json and the older files that it replaced. It never changes once made."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._config = config = _files.parse_json(files, _files.CONFIG)
        if config.get("fast_tokenizer_files"):
            raise ValueError(f"{_files.CONFIG}: fast_tokenizer_files is not supported")
        older = _files.parse_json(files, _files.SPECIAL_TOKENS)
        # A config that lists its added tokens replaces the older file, which then only fills gaps
        # in the names.
        self._stated = config if _DECODER in config else config | older
        names = _named(older | self._stated)
        self.named_tokens: dict[str, str] = {key: token["content"] for key, token in names.items()}
        self.splits_special_tokens = bool(config.get("split_special_tokens"))
        self.response_template: object = config.get("response_template")

    def chat_templates(self) -> dict[str, Any]:
        """Return the templates by name. Those in files of their own outrank the config's."""
        found = self._config.get("chat_template")
        found = found or _files.parse_json(self._files, _files.TEMPLATE_JSON).get("chat_template")
        if isinstance(found, list):
            entries = (each for each in found if isinstance(each, dict))
            found = {str(each.get("name")): each.get("template") for each in entries}
        templates = found if isinstance(found, dict) else {"default": found}
        if _files.TEMPLATE in self._files:
            templates = {"default": _text(self._files[_files.TEMPLATE])}
        return templates | {
            name.partition("/")[2].removesuffix(".jinja"): _text(data)
            for name, data in self._files.items()
            if name.startswith(f"{_files.TEMPLATE_FOLDER}/")
        }

    def adjust_steps(self, spec: dict[str, Any]) -> None:
        """Apply the settings that outrank tokenizer.json's normalizer and pre-tokenizer."""
        config = self._config
        if config.get("tokenizer_class") in _PLAIN_CLASSES:
            return
        match spec.get("normalizer"):
            case {"type": "BertNormalizer"}:
                given = {ours: config[key] for key, ours in _BERT_KEYS.items() if key in config}
                spec["normalizer"].update(given)
        match spec.get("pre_tokenizer"), config.get("add_prefix_space"):
            case {"type": "ByteLevel"}, bool(adds):
                spec["pre_tokenizer"]["add_prefix_space"] = adds

    def added_tokens(
        self, own: list[Token], vocabulary: Mapping[str, int], next_id: int
    ) -> list[Token]:
        """Return tokenizer.json's `own` added tokens, with those that only other files have."""
        added = {token["content"]: token for token in own}
        named = _named(self._stated)
        specials = [*named.values(), *_unnamed(self._stated)]
        names = {token["content"] for token in named.values()}

        def add(token: Token) -> None:
            nonlocal next_id
            content = token["content"]
            # The id that a file states only orders the tokens. A new one gets the next free id.
            token_id = (
                added[content]["id"] if content in added else vocabulary.get(content, next_id)
            )
            next_id = max(next_id, token_id + 1)
            added[content] = token | {"id": token_id}

        for token in self._listed({token["content"] for token in specials}, set(added)):
            if not token.items() <= added.get(token["content"], {}).items():
                add(token | {"special": token["special"] or token["content"] in names})
        for token in specials:
            if token["content"] not in added:
                add(token)
        return list(added.values())

    def _listed(self, specials: set[str], known: set[str]) -> list[Token]:
        """Return the tokens of added_tokens_decoder, or else of added_tokens.json, by id."""
        is_current = _DECODER in self._config
        try:
            if is_current:
                listed = {int(i): _token(each, False) for i, each in self._config[_DECODER].items()}
            else:
                ids = _files.parse_json(self._files, _files.ADDED_TOKENS)
                listed = {int(ids[t]): _token(t, t in specials) for t in ids if t not in known}
        except (AttributeError, TypeError, ValueError) as error:
            where = f"{_files.CONFIG}: {_DECODER}" if is_current else _files.ADDED_TOKENS
            raise ValueError(f"{where} must pair tokens with ids ({error})") from error
        return [token for _, token in sorted(listed.items()) if token]


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace")


def _token(value: object, is_special: bool) -> Token | None:
    """Read a token that is given as its text or as an object. Anything else is no token."""
    given: Any = {"content": value} if isinstance(value, str) else value
    if not (isinstance(given, dict) and isinstance(given.get("content"), str) and given["content"]):
        return None
    is_special = is_special or bool(given.get("special"))
    return {
        "content": given["content"],
        **{flag: bool(given.get(flag)) for flag in _FLAGS},
        "normalized": bool(given.get("normalized", not is_special)),
        "special": is_special,
    }


def _named(config: Mapping[str, Any]) -> dict[str, Token]:
    """Return the tokens that have names, the usual roles first."""
    values = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        values |= extra
    keys = (*_ROLES, *sorted(values))
    return {key: token for key in keys if (token := _token(values.get(key), True))}


def _unnamed(config: Mapping[str, Any]) -> Iterator[Token]:
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    for value in listed if isinstance(listed, list) else ():
        if token := _token(value, True):
            yield token
