"""Translates a GGUF file's vocabulary into a tokenizer.json and the settings that go with it."""

from collections.abc import Mapping
from typing import Any

from .metadata import Metadata
from .splits import SPLITS

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file often names only one token that ends a reply. These do too, if its template writes them.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SPACE = "\u2581"
_MAX_PIECE_CHARS = 128  # The work of finding a piece's merges grows with the square of this.


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    keys = Metadata(metadata, "tokenizer.ggml")
    keys.expect("model", "gpt2", "llama")
    keys.expect("remove_extra_whitespaces", False)
    tokens = keys.each("tokens", str)
    kinds = [_NORMAL] * len(tokens)
    if "token_type" in keys:
        kinds = keys.each("token_type", int, len(tokens))
    vocab: dict[str, int] = {}
    # Unused tokens at the end only pad the vocabulary to the size of the embedding.
    used = max((id_ + 1 for id_, kind in enumerate(kinds) if kind != _UNUSED), default=0)
    for id_, token in enumerate(tokens[:used]):
        vocab.setdefault(token, id_)
    named = {
        f"{role}_token": tokens[found]
        for role, key in _ROLES.items()
        if (found := _token_id(keys, key, len(tokens))) is not None
    }
    if keys.get("model", str) == "gpt2":
        parts = _byte_level(keys, vocab, kinds)
        adds_bos = SPLITS[keys.get("pre", str)].adds_bos
    else:
        parts, adds_bos = _sentencepiece(keys, vocab, kinds), True
    ends = [
        named.get(f"{role}_token") if keys.get(f"add_{role}_token", bool, default) else None
        for role, default in (("bos", adds_bos), ("eos", False))
    ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": id_, "content": token, "special": kinds[id_] != _USER_DEFINED, **flags}
        for token, id_ in vocab.items()
        if token and kinds[id_] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    parts |= {"added_tokens": added, "post_processor": _post_processor(vocab, *ends)}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named, **_templates(metadata)}
    return {"tokenizer.json": {"version": "1.0", **parts}, "tokenizer_config.json": settings}


def generation_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys, sampling = Metadata(metadata, "tokenizer.ggml"), Metadata(metadata, "general.sampling")
    tokens = keys.each("tokens", str) if "tokens" in keys else []
    template = Metadata(metadata, "tokenizer").get("chat_template", str, "")
    ends = [_token_id(keys, role, len(tokens)) for role in ("eos", "eot", "eom")]
    ends += [tokens.index(token) for token in _TURN_ENDS if token in template and token in tokens]
    settings: dict[str, Any] = {
        "bos_token_id": _token_id(keys, "bos", len(tokens)),
        "pad_token_id": _token_id(keys, "padding", len(tokens)),
        "eos_token_id": [id_ for id_ in dict.fromkeys(ends) if id_ is not None],
    }
    # A float32 has about seven digits, and the rest would only be noise.
    for key in filter(sampling.__contains__, _SAMPLING):
        settings[_SAMPLING[key]] = float(f"{sampling.get(key, float):.7g}")
    if "top_k" in sampling:
        settings["top_k"] = sampling.get("top_k", int)
    return settings


def _token_id(keys: Metadata, role: str, count: int) -> int | None:
    id_ = keys.get(f"{role}_token_id", int, -1)
    return id_ if 0 <= id_ < count else None  # Some files write -1 as an unsigned number.


def _byte_level(keys: Metadata, vocab: dict[str, int], kinds: list[int]) -> dict[str, Any]:
    if (split := SPLITS.get(keys.get("pre", str, ""))) is None:
        raise keys.error("pre", f"must be one of {', '.join(SPLITS)}")
    keys.expect("add_space_prefix", False)
    needs_merges = sum(kind == _NORMAL for kind in kinds) > 256  # Single bytes need none.
    listed = keys.each("merges", str) if needs_merges or "merges" in keys else []
    merges = [merge.split(" ") for merge in listed]
    for pair in merges:
        if len(pair) != 2 or not (pair[0] in vocab and pair[1] in vocab and "".join(pair) in vocab):
            raise keys.error("merges", f"has {' '.join(pair)!r:.80}, which joins no two tokens")
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    steps.append(to_bytes | {"use_regex": False})
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": model | {"ignore_merges": split.keeps_known_words},
        "decoder": steps[-1],
    }


def _sentencepiece(keys: Metadata, vocab: dict[str, int], kinds: list[int]) -> dict[str, Any]:
    """SentencePiece joins the pair that makes the best-scored piece, so scores rank the merges."""
    scores = keys.each("scores", float, len(kinds))
    pieces = [token for token, id_ in vocab.items() if kinds[id_] == _NORMAL]
    if max(map(len, pieces), default=0) > _MAX_PIECE_CHARS:
        raise keys.error("tokens", f"has a piece of more than {_MAX_PIECE_CHARS} characters")
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(pieces, key=lambda piece: -scores[vocab[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    normalizers: list[dict[str, Any]] = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if keys.get("add_space_prefix", bool, True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next((token for token, id_ in vocab.items() if kinds[id_] == _UNKNOWN), None)
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model | {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _post_processor(vocab: dict[str, int], bos: str | None, eos: str | None) -> dict[str, Any]:
    def around(name: str, type_id: int) -> list[dict[str, Any]]:
        parts = (("SpecialToken", bos), ("Sequence", name), ("SpecialToken", eos))
        return [
            {kind: {"id": id_, "type_id": type_id}}
            for kind, id_ in parts
            if kind == "Sequence" or id_ in vocab
        ]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {
            token: {"id": token, "ids": [vocab[token]], "tokens": [token]}
            for token in (bos, eos)
            if token is not None and token in vocab
        },
    }


def _templates(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys, others = Metadata(metadata, "tokenizer"), Metadata(metadata, "tokenizer.chat_template")
    templates = {name: others.get(name, str) for name in sorted(others.unread)}
    if "chat_template" in keys:
        templates["default"] = keys.get("chat_template", str)
    if list(templates) == ["default"]:
        return {"chat_template": templates["default"]}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    return {"chat_template": listed} if listed else {}
