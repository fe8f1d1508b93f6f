"""What a sentence-transformers folder says about making ids of a text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

MODEL_CONFIG = "config_sentence_transformers.json"
# The first of these that says anything counts. All but the first are names from old releases.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# These options of the tokenizer change no id, or set the length that the server keeps to.
_HARMLESS = ("padding", "padding_side", "pad_to_multiple_of", "trust_remote_code", "truncation")
_LENGTHS = ("max_length", "model_max_length")
_BUILT_IN = ("query", "document")  # These prompts are empty unless the folder fills them.

# It returns the object in the JSON file of that name, or an empty one if there is no such file.
ReadJson = Callable[[str], Mapping[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class SentenceSettings:
    lower_case: bool
    prompt: str
    """The default prompt, which goes before each text."""
    message_format: str | None
    """If this is set, a text is rendered as a chat message, "flat" or "structured"."""
    template_variables: Mapping[str, Any]
    max_length: object
    """The length at which an input is cut, unchecked, or None to leave it to the tokenizer."""
    unsupported: tuple[str, ...]
    """The keys that would change the ids in a way that we do not follow."""


def transformer_config(read: ReadJson) -> tuple[str, Mapping[str, Any]]:
    """Return the name and the content of the Transformer module's config."""
    found = ((name, config) for name in TRANSFORMER_CONFIGS if (config := read(name)))
    return next(found, (TRANSFORMER_CONFIGS[0], {}))


def section(config: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """Return the object under the first of `keys` that has one, or an empty one."""
    return next((config[key] for key in keys if isinstance(config.get(key), dict)), {})


def read_sentence_settings(read: ReadJson) -> SentenceSettings:
    model, (_, config) = read(MODEL_CONFIG), transformer_config(read)
    prompt: Any = ""
    if (name := model.get("default_prompt_name")) is not None:
        prompt = section(model, "prompts").get(str(name), "" if name in _BUILT_IN else None)
        if not isinstance(prompt, str):
            raise ValueError(f"{MODEL_CONFIG}: default_prompt_name {name!r:.80} names no prompt")
    processing = section(config, "processing_kwargs")
    options = {
        **section(config, "tokenizer_args", "processor_kwargs"),
        **section(processing, "common"),
        **section(processing, "text"),
    }
    unsupported = [key for key in options if key not in (*_HARMLESS, *_LENGTHS)]
    unsupported += [key for key in ["tokenizer_name_or_path"] if config.get(key)]
    message = section(section(config, "modality_config"), "message")
    lengths = (*map(options.get, _LENGTHS), config.get("max_seq_length"))
    return SentenceSettings(
        lower_case=bool(config.get("do_lower_case")),
        prompt=prompt,
        message_format=str(message.get("format", "flat")) if message else None,
        template_variables=section(processing, "chat_template"),
        max_length=next((length for length in lengths if length is not None), None),
        unsupported=tuple(unsupported),
    )
