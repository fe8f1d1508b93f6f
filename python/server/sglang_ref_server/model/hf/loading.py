"""Loads a checkpoint with transformers' own classes: never its code, and never a pickle."""

import contextlib
import copy
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.models.auto import modeling_auto

from sglang_scheduler.text._sentence_settings import MODEL_CONFIG, TRANSFORMER_CONFIGS

from ...checkpoint.files import CONFIG, GENERATION_CONFIG, read_json, scratch_folder
from ...config import StartupError
from .folders import in_plain_utf8
from .weights import from_checkpoint

Task = Literal["generate", "vision", "classify", "encode"]

_CLASSES: dict[Task, str] = {
    "generate": "AutoModelForCausalLM",
    "vision": "AutoModelForImageTextToText",
    "classify": "AutoModelForSequenceClassification",
    "encode": "AutoModel",
}
_LOCAL = {"local_files_only": True, "trust_remote_code": False}

transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers raises every kind.
        reason = f"{type(error).__name__}: {str(error)[:400]}"
        raise StartupError(f"transformers cannot {action}: {reason}") from None


def read_config(folder: Path) -> tuple[Any, Task]:
    values = read_json(folder / CONFIG)
    kind, classes = values.get("model_type"), values.get("architectures") or []
    name = f"model_type {kind!r:.80} and architectures {classes!r:.80}"
    if not (isinstance(classes, list) and str(kind) in transformers.CONFIG_MAPPING):
        advice = "; a checkpoint's own code is never run" if "auto_map" in values else ""
        raise StartupError(f"unsupported architecture: config.json has {name}{advice}")
    with explained("read config.json"):
        config = transformers.AutoConfig.from_pretrained(in_plain_utf8(folder), **_LOCAL)
    task = _task(config, str(classes[0]) if classes else None)
    if task is None:
        raise StartupError(f"unsupported architecture: config.json has {name}")
    return config, task


def _task(config: Any, class_name: str | None) -> Task | None:
    kind = config.model_type
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if config.is_encoder_decoder:
        return None
    if class_name and class_name.endswith("ForSequenceClassification"):
        return "classify"
    wrapper = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    if wrapper and (class_name in (wrapper, None) or not causal):
        return "vision"
    if causal and (class_name == causal or (class_name is None and not is_encoder)):
        return "generate"
    is_bare = class_name is None or class_name.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
    return "encode" if is_bare and (causal or is_encoder) else None


def two_way_key(folder: Path) -> str | None:
    """Return the key, if any, by which config.json lets a decoder's tokens see later ones."""
    values = read_json(folder / CONFIG)
    for section in (values, values.get("text_config")):
        if isinstance(section, dict):
            if section.get("is_causal") is False:
                return "is_causal"
            if section.get("use_bidirectional_attention") in (True, "all"):
                return "use_bidirectional_attention"
    return None


def is_bidirectional(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def max_positions(config: Any) -> int:
    text = config.get_text_config()
    known = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    positions = next(filter(None, known), 2048)  # Models with ALiBi state none.
    rope = getattr(text, "rope_parameters", None) or {}
    # Past its original length, longrope would rotate a whole batch differently.
    if rope.get("rope_type") == "longrope":
        positions = rope.get("original_max_position_embeddings", positions)
    # Past this window Doge drops tokens by scores that tie, and a pass's length decides a tie.
    return int(min(positions, getattr(text, "keep_window_size", positions)))


def load_model(
    folder: Path, config: Any, task: Task, device: torch.device, weight_type: torch.dtype | None
) -> Any:
    def load(attention: str) -> Any:
        # The attention is always stated, or config.json could name a kernel for transformers to
        # download.
        options = {"attn_implementation": attention, "output_loading_info": True}
        options["ignore_mismatched_sizes"] = True  # Its own refusal would name no tensor.
        loader = from_checkpoint(getattr(transformers, _CLASSES[task]), folder, config)
        return loader(dtype=weight_type or torch.float32, **options, **_LOCAL)

    for part in (config, config.get_text_config()):
        part._experts_implementation = None  # This setting too could name a kernel to download.
    # SDPA would ignore a cap on the attention logits.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with explained(f"load {folder}"):
        try:
            model, report = load("eager" if capped else "sdpa")
        except ValueError:  # Not every architecture has SDPA.
            model, report = load("eager")
    # transformers fills what is missing with random numbers.
    missing = [name for name in report["missing_keys"] if not name.startswith("pooler.")]
    if missing:
        raise StartupError(f"the checkpoint lacks {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        name, found, wanted = min(mismatched)
        raise StartupError(f"{name} has shape {tuple(found)}, but the model's is {tuple(wanted)}")
    model = model.float() if device.type == "cpu" else model.to(device)
    return model.eval().requires_grad_(False)


def build_blank(config: Any, task: Task, weight_type: torch.dtype) -> Any:
    """Build the model on the meta device, where tensors have shapes and take no memory."""
    config, loader = copy.deepcopy(config), getattr(transformers, _CLASSES[task])
    for part in (config, config.get_text_config()):
        part._experts_implementation = None  # This setting could name a kernel to download.
    with explained("build the model"), torch.device("meta"):
        model = loader.from_config(
            config, dtype=weight_type, attn_implementation="eager", trust_remote_code=False
        )
    return model.eval().requires_grad_(False)


def load_tokenizer(folder: Path) -> Any:
    with explained(f"load the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(in_plain_utf8(folder), **_LOCAL)


def load_processor(folder: Path, class_name: str, **options: Any) -> Any:
    with explained(f"load the image processor in {folder}"):
        loader = getattr(transformers, class_name)
        return loader.from_pretrained(in_plain_utf8(folder), **options, **_LOCAL)


def convert_tokenizer(folder: Path) -> Path:
    """Write the tokenizer.json that an older checkpoint lacks, and return its folder."""
    converted = scratch_folder()
    load_tokenizer(folder).save_pretrained(converted)
    for name in (CONFIG, GENERATION_CONFIG, MODEL_CONFIG, *TRANSFORMER_CONFIGS):
        if (folder / name).exists():
            shutil.copyfile(folder / name, converted / name)
    return converted
